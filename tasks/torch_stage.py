"""A stage of your own: a U-Net with valid convolutions predicts affinities, on GPU workers.

    python tasks/torch_stage.py raw.ome.zarr weights.pt affinities.ome.zarr

The weights are a `state_dict` of the `UNet` below. Put your own network in its place, with its CONTEXT, STEP
and OFFSETS. The result is that of the network on the whole volume, padded with zeros.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from funlib.geometry import Coordinate
from torch import nn

import volproc as vp

OFFSETS = [(1, 0, 0), (0, 1, 0), (0, 0, 1), (3, 0, 0), (0, 3, 0), (0, 0, 3), (9, 0, 0), (0, 9, 0), (0, 0, 9)]
CONTEXT = 8  # the voxels that the network's output loses on each side
STEP = 2  # the network pools by this factor, so its blocks must begin and end at multiples of it


def convolutions(inputs, outputs):
    return nn.Sequential(nn.Conv3d(inputs, outputs, 3), nn.ReLU(), nn.Conv3d(outputs, outputs, 3), nn.ReLU())


class UNet(nn.Module):
    """Maps one channel from 0 to 1 to an affinity for each of OFFSETS."""

    def __init__(self, features=12):
        super().__init__()
        self.down = convolutions(1, features)
        self.bottom = nn.Sequential(
            nn.MaxPool3d(STEP), convolutions(features, 2 * features), nn.Upsample(scale_factor=STEP)
        )
        self.up = convolutions(3 * features, features)
        self.head = nn.Conv3d(features, len(OFFSETS), 1)

    def forward(self, raw):
        fine = self.down(raw)
        coarse = self.bottom(fine)
        both = torch.cat([fine[..., 4:-4, 4:-4, 4:-4], coarse], dim=1)
        return self.head(self.up(both)).sigmoid()


class PredictAffinities(vp.Stage):
    def __init__(self, raw, weights, out, *, block=64, needs="gpu"):
        if raw.axes.lstrip("t") != "zyx":
            raise vp.InputError(f"the network takes one channel in 3D, but {raw} has the axes {raw.axes}")
        if np.any(np.mod(block, STEP)):
            raise vp.InputError(f"block {block} must be a multiple of {STEP}, or the blocks would show")
        self.weights = str(Path(weights).resolve())
        affinities = raw.like(out, dtype="float32", channels=len(OFFSETS))
        # With the file among `files`, new weights make the output stale.
        super().__init__(
            inputs=[raw], outputs=[affinities], halo=CONTEXT, block=block, needs=needs, files=[weights]
        )

    def setup(self):
        device = "cuda" if self.needs == "gpu" else "cpu"
        network = UNet().to(device).eval()
        network.load_state_dict(torch.load(self.weights, map_location=device, weights_only=True))
        (raw,), (affinities,) = self.inputs, self.outputs
        brightest = np.iinfo(raw.dtype).max if raw.dtype.kind in "iu" else 1

        def predict(block):
            # The last block along an axis may be too short for the pooling, so it reads a little further.
            core = block.write_roi.snap_to_grid(Coordinate(STEP, STEP, STEP), "grow")
            voxels = block.read(raw, core.grow(CONTEXT, CONTEXT), pad="constant")
            batch = torch.from_numpy(voxels.astype(np.float32) / brightest)[None, None]
            with torch.no_grad():
                found = network(batch.to(device))[0].cpu().numpy()
            block.write(affinities, found[:, *map(slice, block.write_roi.shape)])

        yield predict


def argument_parser(description, output):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("raw")
    parser.add_argument("weights")
    parser.add_argument(output, type=Path)
    parser.add_argument("--block", type=int, default=64, help="of the network, in voxels")
    parser.add_argument("--needs", choices=["cpu", "gpu"], default="gpu", help="where the network runs")
    parser.add_argument("--workers", type=int, help="by default one for each core and GPU")
    return parser


if __name__ == "__main__":
    args = argument_parser(__doc__, "out").parse_args()
    stage = PredictAffinities(vp.open(args.raw), args.weights, args.out, block=args.block, needs=args.needs)
    vp.run(stage, workers=args.workers)

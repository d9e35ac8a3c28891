"""A stage of your own: a torch network that each worker loads once, with two outputs.

    python tasks/torch_stage.py raw.ome.zarr network.pt results/ --halo 8

The network is a TorchScript file that maps (1, channels, z, y, x) to one channel of logits.
"""

import argparse
from pathlib import Path

import numpy as np

import volproc as vp


class Predict(vp.Stage):
    def __init__(self, image, network, folder, *, halo, block, needs):
        self.network = str(Path(network).resolve())
        outputs = [
            image.like(folder / "probability.ome.zarr", dtype="float32", channels=1),
            image.like(folder / "foreground.ome.zarr", dtype="uint8", channels=1, labels=True),
        ]
        # With the file among `files`, new weights make the outputs stale.
        super().__init__(
            inputs=[image], outputs=outputs, halo=halo, block=block, needs=needs, files=[network]
        )

    def setup(self):
        import torch

        device = "cuda" if self.needs == "gpu" else "cpu"
        network = torch.jit.load(self.network, map_location=device).eval()
        (image,), (probability, foreground) = self.inputs, self.outputs

        def predict(block):
            voxels = block.read(image).astype(np.float32).reshape(1, -1, *block.read_roi.shape)
            with torch.no_grad():
                found = block.trim(network(torch.from_numpy(voxels).to(device)).sigmoid()[0, 0].cpu().numpy())
            block.write(probability, found)
            block.write(foreground, found > 0.5)

        yield predict


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("image")
    parser.add_argument("network")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--halo", type=int, required=True, help="how far the network looks, in voxels")
    parser.add_argument("--block", type=int)
    parser.add_argument("--needs", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--workers", type=int)
    args = parser.parse_args()

    options = {"halo": args.halo, "block": args.block, "needs": args.needs}
    stage = Predict(vp.open(args.image), args.network, args.folder, **options)
    objects = vp.segment(stage.outputs[0], args.folder / "objects.ome.zarr", model=vp.Threshold(0.5))
    vp.run(objects, workers=args.workers)

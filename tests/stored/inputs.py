"""The inputs of the stored runs. They are written without volproc, and pack into very little."""

import numpy as np
import tifffile
import zarr

from tests import tiles


def write_all(folder):
    (folder / "cutoff.txt").write_text("2.5\n")
    tifffile.imwrite(folder / "stack.tif", blobs((12, 64, 64)))
    tifffile.imwrite(folder / "labels.tif", np.uint32(blobs((96, 96)) // 60))
    tiles.make_tiles(folder / "tiles", grid=(2, 2), shape=(72, 72), overlap=0.4, stage_error=3, warp=1)

    (folder / "fields").mkdir()
    for seed, name in enumerate(["B03_s1", "B03_s2", "C04_s1"]):
        tifffile.imwrite(folder / "fields" / f"{name}.tif", blobs((48, 48), seed))

    channels = np.stack([blobs((96, 96), seed=1), blobs((96, 96))])
    write_image(folder / "channels.ome.zarr", channels, axes="cyx", chunks=(1, 96, 96))

    # These two must be large to have several blocks. Chunks of zeros take no file.
    sparse = np.zeros((6144, 6144), np.uint8)
    for start in range(0, 6144, 1024):
        sparse[start : start + 40, start : start + 40] = blobs((40, 40))
    write_image(folder / "sparse.ome.zarr", sparse, axes="yx", chunks=(512, 512))

    large_slices = zarr.create_array(
        folder / "large_slices.zarr", shape=(9, 2048, 2048), chunks=(1, 2048, 2048), dtype="float64"
    )
    for z, start in [(0, 0), (4, 1000), (8, 2000)]:
        large_slices[z, start : start + 40, start : start + 40] = blobs((40, 40))

    (folder / "models").mkdir()
    write_cellpose_weights(folder / "models" / "cyto3")


def blobs(shape, seed=0):
    """Separate bright cones, about 12 voxels wide, on a black background."""
    random = np.random.default_rng(seed)
    voxels = np.moveaxis(np.indices(shape), 0, -1)
    image = np.zeros(shape)
    for cell in np.ndindex(*(max(length // 19, 1) for length in shape)):
        centre = 19 * np.array(cell) + random.integers(8, 13, len(shape))
        distance = np.linalg.norm(voxels - centre, axis=-1)
        image = np.maximum(image, 200 - 22 * distance)
    return image.astype(np.uint8)


def write_image(path, data, axes, chunks):
    """Write one level of OME-Zarr 0.4."""
    group = zarr.open_group(path, mode="w", zarr_format=2)
    group.create_array("0", data=data, chunks=chunks, chunk_key_encoding={"name": "v2", "separator": "/"})
    described = [{"name": name, "type": "channel" if name == "c" else "space"} for name in axes]
    scale = {"type": "scale", "scale": [1.0 if name == "c" else 0.5 for name in axes]}
    level = {"path": "0", "coordinateTransformations": [scale]}
    group.attrs["multiscales"] = [{"version": "0.4", "axes": described, "datasets": [level]}]


def write_cellpose_weights(path):
    """Write weights for Cellpose 3 that call bright voxels a cell, and make them flow uphill.

    Nearly all weights are zero. One channel carries the image through the network's outermost level.
    """
    import torch
    from cellpose.resnet_torch import CPnet

    network = CPnet([2, 32, 64, 128, 256], 3, sz=3, diam_mean=12.0).requires_grad_(False)
    for layer in network.modules():
        if isinstance(layer, torch.nn.Conv2d | torch.nn.Linear):
            layer.weight.zero_()
            layer.bias.zero_()

    network.downsample.down[0].proj[1].weight[0, 0] = 1
    network.downsample.down[-1].proj[1].bias[0] = 1  # Cellpose divides by the length of this level's output

    # The slopes are raised by an offset, so that negative ones pass the ReLU before the last layer.
    offset, slope = 50, torch.tensor([-20.0, 0, 20])
    slopes = network.upsample.up[0].conv[1].conv[2]
    slopes.weight[0, 0, :, 1] = slope
    slopes.weight[1, 0, 1, :] = slope
    slopes.weight[2, 0, 1, 1] = 10
    slopes.bias[:2] = offset

    last = network.output[2]
    last.weight[:, :3, 0, 0] = torch.eye(3)
    last.bias[:] = torch.tensor([-offset, -offset, -3])

    # A tensor of zeros is stored as a single zero, which shrinks the file from 26 MB.
    zero = torch.zeros(())
    state = {
        name: zero.expand(tensor.shape) if tensor.ndim and not tensor.any() else tensor
        for name, tensor in network.state_dict().items()
    }
    torch.save(state, path)

"""A script that runs a daisy task, and an operation that waits for it."""

import daisy
import zarr

import volproc as vp

zarr.open_array("filled.zarr", mode="a", shape=(128, 128), chunks=(16, 16), dtype="uint8")


def fill(block):
    # A captured array would tie the recipe to one release of zarr.
    filled = zarr.open_array("filled.zarr", mode="r+")
    y, x = block.write_roi.begin
    filled[y : y + 16, x : x + 16] = 1 + y // 16 + x // 16


block_roi = daisy.Roi((0, 0), (16, 16))
task = daisy.Task(
    "fill", daisy.Roi((0, 0), (128, 128)), block_roi, block_roi, fill, read_write_conflict=False
)
vp.run(vp.convert(vp.open("filled.zarr", after=vp.from_daisy(task, "record")), "copy.ome.zarr"), workers=0)

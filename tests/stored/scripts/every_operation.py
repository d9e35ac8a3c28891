"""A graph that uses every operation, computed by a worker process."""

from pathlib import Path

import numpy as np
from scipy import ndimage

import volproc as vp


def brighten_by(amount):
    return lambda block: block + amount


def bright_spots(block):
    return ndimage.label(block > 90)[0]


class Contrast(vp.Stage):
    def __init__(self, source, size):
        self.size = size
        self.smooth = self.blur
        outputs = [source.like("detail.ome.zarr", dtype="float32"), source.like("above.zarr", dtype="uint8")]
        super().__init__(inputs=[source], outputs=outputs, block=32, halo=size, files=["cutoff.txt"])

    def blur(self, image):
        return ndimage.uniform_filter(image, self.size)

    def setup(self):
        cutoff = float(Path("cutoff.txt").read_text())

        def process(block):
            image = block.read(self.inputs[0]).astype("float32")
            detail = block.trim(image - self.smooth(image))
            block.write(self.outputs[0], detail)
            block.write(self.outputs[1], detail > cutoff)

        yield process


tiles = vp.open_tiles("tiles")
layout = vp.register(tiles, "layout.json", elastic=True)
fused = vp.fuse(tiles, "fused.ome.zarr", layout=layout)
nuclei = vp.segment(fused, "nuclei.ome.zarr", model=vp.Watershed(diameter=8), block=64)

slices = vp.open("stack.tif", voxel_size=(2, 1, 1), unit="um")
raw = vp.convert(slices, "raw.ome.zarr")
left_half = np.array([[[True, False]]])
bright = vp.map_blocks(raw, "bright.ome.zarr", fn=brighten_by(5), block=32, mask=left_half)
contrast = Contrast(raw, size=3)

cells = vp.segment(raw, "raw.ome.zarr/labels/cells", model=vp.Threshold(), block=32, min_size=4)
median = (ndimage.median_filter, {"size": 3})
spots = vp.segment(bright, "spots.ome.zarr", model=bright_spots, preprocess=[median], halo=8, block=32)

elsewhere = vp.map_blocks(slices, "elsewhere.ome.zarr", fn=np.sqrt, dtype="float64", block=32)
vp.run(elsewhere, workers=0, workdir="work")

vp.run(
    nuclei,
    *contrast.outputs,
    vp.pyramid(raw, factors=[(1, 2, 2)]),
    vp.pyramid(bright, "levels.n5", factors=[(1, 2, 2), 2], method="max"),
    vp.convert(raw, "sharded.ome.zarr", storage=vp.Storage(chunks=16, shards=32, codec="zstd")),
    vp.resample(raw, "coarse.ome.zarr", voxel_size=3, storage=vp.Storage(format="ome-zarr-0.4")),
    vp.resample(spots, "matched.ome.zarr", like=vp.open(slices, roi=np.s_[2:10, 8:40, 8:40])),
    vp.measure(cells, "cells.parquet", intensity=raw),
    vp.measure(spots, "spots.csv"),
    workers=1,
)

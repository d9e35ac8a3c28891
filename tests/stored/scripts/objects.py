"""A script with what follows a segmentation, and with points, padding and affinities."""

import numpy as np

import volproc as vp


def brightest(mask, image):
    return {"brightest": image[mask].max()}


def tips(block):
    return dict(zip("zyx", np.nonzero(block == 200), strict=True))


def affinities(padded):
    is_bright = padded > 90
    core = is_bright[1:-1, 1:-1, 1:-1]
    neighbours = [is_bright[2:, 1:-1, 1:-1], is_bright[1:-1, 2:, 1:-1], is_bright[1:-1, 1:-1, 2:]]
    return (core & neighbours).astype("float32")


raw = vp.open("stack.tif", voxel_size=0.5, unit="um")
cells = vp.segment(raw, "cells.ome.zarr", model=vp.Threshold(120), block=32)
edges = vp.map_blocks(raw, "edges.zarr", fn=affinities, halo=1, pad="edge", channels=3, dtype="float32")
model = vp.MutexWatershed([(1, 0, 0), (0, 1, 0), (0, 0, 1)])
regions = vp.segment(edges, "regions.ome.zarr", model=model, block=16)
features = ["shape", "median", brightest]
table = vp.measure(cells, "cells.parquet", intensity=raw, features=features, parents=regions, block=16)
left = vp.select(cells, "left.ome.zarr", table=table, where="start_x < 32", block=16)
points = vp.detect(raw, "tips.csv", fn=tips, block=16)
vp.run(
    vp.mesh(left, "meshes", block=16),
    vp.convert(left, "left.ome.tif", block=(1, 256, 256)),
    points,
    workers=0,
)

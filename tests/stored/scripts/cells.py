"""A short script: segment, measure, and add levels to the labels."""

import volproc as vp

raw = vp.open("channels.ome.zarr", channel=1)
halve = [lambda block: block // 2]
cells = vp.segment(raw, "cells.ome.zarr", model=vp.Watershed(diameter=10), preprocess=halve, block=32)
table = vp.measure(cells, "cells.csv", intensity=raw)
vp.run(vp.pyramid(cells, factors=[2]), table, workers=0)

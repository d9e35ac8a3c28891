"""Cellpose 3 as the model of a segmentation."""

import volproc as vp

model = vp.Cellpose("models/cyto3", gpu=False, flow_threshold=0)
cells = vp.segment(vp.open("channels.ome.zarr", channel=1), "cells.ome.zarr", model=model, block=32)
vp.run(cells, workers=0)

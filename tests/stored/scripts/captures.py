"""Functions that capture volproc's own objects.

A recipe describes a captured object by the name of its class and by its attributes. Renaming either would
make these outputs stale. Each object has an output of its own, so that a failure names it.
"""

import numpy as np

import volproc as vp
from volproc import Threshold

raw = vp.open("channels.ome.zarr", channel=1)
tiles = vp.open_tiles("tiles")
layout = vp.register(tiles, "layout.json", elastic=False)
labels = vp.segment(raw, "labels.ome.zarr", model=vp.Threshold(90))
table = vp.measure(labels, "table.csv")
vp.run(layout, table, workers=0)


def calling(model):
    return lambda block: model(block)


def masking_with(volume):
    return lambda block, crop: block * (volume[crop] > 0)


def adding(number_from, captured):
    return lambda block: block + np.uint8(number_from(captured))


def building_a_model(block):
    return Threshold(90)(block) + vp.Threshold(120)(block)


class Labeller:
    def __init__(self):
        self.model = vp.Watershed(diameter=10, threshold=90)

    def __call__(self, block):
        return self.model(block)


storage = vp.Storage(format="zarr", chunks=(16, 16), shards=32, codec="gzip")
tiles_on_a_grid = vp.open_tiles("tiles", grid=(2, 2))
functions = {
    "threshold": calling(vp.Threshold(90, connectivity=2)),
    "automatic_threshold": calling(vp.Threshold()),
    "watershed": calling(vp.Watershed(diameter=10, threshold=90)),
    "automatic_watershed": calling(vp.Watershed(diameter=10)),
    "model_as_function": vp.Threshold(90),
    "model_in_attribute": Labeller(),
    "model_class": building_a_model,
    "input_volume": masking_with(vp.open("channels.ome.zarr", channel=0)),
    "computed_volume": masking_with(labels),
    "storage": adding(lambda storage: storage.shards, storage),
    "tiles": adding(len, tiles),
    "tiles_on_a_grid": adding(len, tiles_on_a_grid),
    "computed_layout": adding(lambda layout: len(layout.positions), layout),
    "stored_layout": adding(lambda layout: len(layout.positions), vp.Layout("layout.json")),
    "table": adding(lambda table: len(table.read()), table),
}
results = [vp.map_blocks(raw, f"{name}.zarr", fn=function) for name, function in functions.items()]
vp.run(*results, workers=0)

"""Functions that capture `vp.Cellpose`, with several sets of options.

The weights are also found under the name cyto3, because CELLPOSE_LOCAL_MODELS_PATH names their folder.
"""

import volproc as vp

WEIGHTS = "models/cyto3"


def calling(model):
    return lambda block: model(block)


models = {
    "defaults": vp.Cellpose(WEIGHTS),
    "by_name": vp.Cellpose("cyto3", diameter=30, flow_threshold=0),
    "percentiles": vp.Cellpose(WEIGHTS, diameter=12, gpu=False, normalize=(2, 99.5), min_size=5),
    "fixed_range": vp.Cellpose(WEIGHTS, normalize={"lowhigh": (0, 200)}, channels=[1, 0], batch_size=2),
    "unscaled": vp.Cellpose(WEIGHTS, normalize=False, invert=True, cellprob_threshold=-1),
}
raw = vp.open("channels.ome.zarr", channel=1)
results = [vp.map_blocks(raw, f"{name}.zarr", fn=calling(model)) for name, model in models.items()]
vp.run(*results, workers=0)

"""Models: what turns the voxels of one block into labels.

`base.Model` is the interface, and its docstring shows how to add a model. A run uses a model in this order:

1. `for_source`, `halo`, `check` and `merge_rules`, when `segment` checks its arguments.
2. `preflight` and `recipe`, on the driver.
3. `statistics`, if the model needs to know the intensities of the whole volume (`statistics.py`).
4. `load`, once in each worker. It yields the function that labels each block.

The built-in models are `threshold.Threshold`, `watershed.Watershed` and `cellpose.model.Cellpose`.
`function.FunctionModel` makes a model of a user's function. `vp.FollowFlows` is in `segment.flows`, and
`vp.MutexWatershed` in `segment.mutex`.

The names of the built-in models' classes and instance attributes are a stored format. If a user's function
captures a model, they are part of that function's recipe, so renaming one would make outputs stale.
"""

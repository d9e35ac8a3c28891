"""`vp.resample`: put a volume onto another grid.

1. `target_grid.TargetGrid` checks how the user described the new grid, and works out its geometry.
2. `target_grid.GridMapping` picks the level of the source to read, and finds where the target lies in it.
3. `stage.ResampleStage` computes each block of the target with `algorithms.resampling`.

`operation.Resample` ties these together. What pyramids need too is in `ops.resampling_methods`.
"""

"""`vp.pyramid`: the coarser levels of a volume, written to a new image or added to the volume in place.

1. `options.PyramidOptions` checks the arguments, and chooses the factors of each step to a coarser level.
2. `levels.steps_for` turns those factors into the shape, position and chunks of each level.
3. `passes.PyramidPasses` shares the levels out among as few passes over the data as memory allows.
4. `stage.LevelsStage` runs one pass, with `algorithms.resampling`.

Two operations take these steps: `operation.Pyramid` writes a new image, and `add_levels.AddLevels` adds
levels to an existing one, which `in_place` opens.

OME-Zarr requires the labels at `image/labels/NAME` to have as many levels as their image. `label_levels`
adds an `AddLevels` for such labels to a run, and `label_grids` replaces steps 1 and 2 for them.
"""

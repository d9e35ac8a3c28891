"""The numerical work: arrays go in and arrays come out.

Nothing here knows about files, daisy or a database, so each function can be tried on a small array.
The operations in `volproc.ops` call these functions on one block at a time.

- `segmentation/` finds objects in a block, and joins those of all blocks.
- `stitching/` registers and blends overlapping tiles.
- `resampling/` changes the voxel size.
- `labels` numbers the objects of a label array, and `measuring` measures them.
- `histogram` gathers the intensities of a volume block by block, for thresholds and percentiles.
- `boxes`, `casting` and `runs` are small tools that the others share.
"""

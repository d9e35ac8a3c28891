"""The lazy description of a computation. Nothing in this package computes a block or starts a run.

From the user's call down to the voxels:

1. `open` and the operations return a `Result`, most often a `Volume`. Its `Origin` is an input or an
   output, and each `View` on it picks a channel, a time point or a region.
2. An `Operation` makes results from other results. It owns a list of outputs, and lists its stages.
3. A `Stage` is one pass over a `Grid` of blocks. Its `setup` yields the function that computes a `Block`.
4. The package `recipe` describes all that decides a stage's result, so that a change can be noticed.
5. The package `lineage` follows the manifests of stored results, to find inputs that have been redone.

What a run has decided about each operation is kept in its `RunState`, and not on these objects.
"""

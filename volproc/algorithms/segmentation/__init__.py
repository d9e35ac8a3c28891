"""Segmenting a volume in blocks, such that an object which crosses a block's face stays one object.

`volproc.ops.segment` runs these steps as stages:

1. A model labels each block together with its halo. `watershed.watershed` is one such model.
2. `fragments.fragments` turns a block's labels into fragments: the objects as that block saw them.
3. `fragments.adjacencies` finds how the fragments of two neighbouring blocks overlap near their face.
4. `agglomeration.agglomerate` joins the fragments of all blocks into objects, and numbers them.

For affinities, `mutex` labels the blocks, finds the edges between fragments, and clusters them.

The other modules check and show the result:

- `seams` compares a blockwise segmentation with that of the whole volume.
- `auditing` looks for such errors in a volume that is too large to segment whole.
- `outlines` and `sections` draw pictures of labels over an image.
- `cells` generates volumes with known labels, for the demo, tests and benchmarks.
"""

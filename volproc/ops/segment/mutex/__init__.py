"""From affinities to objects, with `model.MutexWatershed`. It changes three stages of a segmentation:

1. `stage.MutexFragments` runs the mutex watershed on each block with its halo. It stores the fragments of the
   core, and the affinities that lead out of each.
2. In the stage `faces`, `rules.MutexRules.edges` looks up the fragments that these affinities lead to. The
   ledger gets the strongest affinity between each two fragments.
3. In the stage `agglomerate`, `rules.MutexRules.solve` runs the mutex watershed on that graph.

`algorithms.segmentation.mutex` explains why this comes so close to the result for the whole volume.
"""

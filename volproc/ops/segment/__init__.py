"""Instance segmentation in blocks. `operation.segment` checks the options and lines up these stages:

1. `predict.GatherStatistics` counts the intensities of the whole volume, if the model asks for that.
2. `predict.Predict` runs the model on each block with its halo. An object as one block saw it is a
   *fragment*. The fragments go into a `fragment_store.FragmentStore`.
3. `faces.Faces` finds the *edges* between the fragments of neighbouring blocks, also called face adjacencies.
4. `agglomerate.Agglomerate` solves the graph of all fragments and edges, and gives each fragment an object.
5. `relabel.Relabel` writes the ids of the objects.

The last three stages know only a fragment store and `merging.MergeRules`, which define the edges and the
solver. So any stage that fills a fragment store can replace step 2, and a model can bring rules of its own.
Cellpose does both in `flows/`, and the mutex watershed in `mutex/`. `routes.py` picks the stages that fill
the store.

`models/` has the models. `segmenter.Segmenter` applies mask, preprocessing and model to one block. It also
serves `preview/` and `audit.py`, which check a segmentation before and after its run.
"""

"""Finding points, such as spots or synapses, with a user's function.

1. `operation.DetectStage` calls the function on each block with its halo. `points.points_in_core` keeps those
   that belong to the block, and the ledger stores them as the block's record.
2. `operation.Detect.finish` joins the records into one table. For a collection, `DetectImages` does that.
"""

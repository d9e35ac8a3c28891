"""The driver's account of the outputs that it is making.

1. `Claims` locks the work folders, and opens a few at a time, each as a `FolderRun`.
2. For each operation, an `OutputRun` puts the decision into effect, and has a `StageRun` for each stage.
3. `InputDigests` has the workers read large inputs, so that a later run can tell a copy from an edit.
4. Before an output is marked complete, `lost_blocks` checks that the chunks of its blocks are still there.
5. If blocks have failed, `mending` notes which files of the inputs may still be replaced.

`renewing` updates the notes of outputs that are finished already.
"""

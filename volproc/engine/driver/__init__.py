"""The driver: the process in which the user called `run`.

1. `claiming` locks the outputs. For each operation, an `OutputRun` then puts the decision into effect, and
   has a `StageRun` for each stage.
2. `phases.next_phase` picks the stages that can run together now.
3. `phase_loop.drive` runs phase after phase, and gives up on stages that cannot finish.
4. A phase is run by the `Dispatcher`, or with `workers=0` by `serial.run_phase`. The dispatcher posts the
   phase on the board, and has a `JobSupervisor` for each class of worker keep the jobs running.
   Its `FaultReview` decides whether a worker that keeps failing is retired.
5. Before an output is marked complete, `lost_blocks` checks that the chunks of its blocks are still there.

`input_digests` has the workers read large inputs, so that a later run can tell a copy from an edit, and
`mending` notes which of their files only failed blocks have read. `Progress` shows the counts meanwhile.
"""

"""The driver: the process in which the user called `run`.

1. The package `outputs` claims the outputs, and keeps account of their stages.
2. `phases.next_phase` picks the stages that can run together now.
3. `phase_loop.drive` runs phase after phase, and gives up on stages that cannot finish.
4. A phase is run by the `Dispatcher`, or with `workers=0` by `serial.run_phase`. The dispatcher makes
   `tasks` of it, posts them on the board, and has a `JobSupervisor` for each class of worker keep the jobs
   running. Its `FaultReview` decides whether a worker that keeps failing is retired.
5. `outcome` makes the report.

`Progress` shows the counts meanwhile.
"""

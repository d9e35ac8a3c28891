"""Running the tasks that users have written for daisy. This is an operation, but it needs daisy's blocks.

1. `tasks.read_tasks` checks the tasks, and copies each into a `UserTask`, which can be pickled.
2. `UserTask.levels` divides a task's blocks into daisy's *levels*: sets of blocks that have no read-write
   conflict with each other.
3. `operation.DaisyTasks` has a stage for each level of each task. A stage waits for the one before it, so no
   block starts before those that it would wait for in daisy.

The tasks store their own results. The operation's only output is a `record.RunRecord`.
"""

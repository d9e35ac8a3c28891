"""Launchers, which start the workers of a run. Users pass one as `vp.run(workers=...)`.

The driver uses a launcher in four steps:

1. `Launcher.check` refuses the run early if no worker could be started.
2. `Launcher.start` starts one worker as a job.
3. `Launcher.poll` says which jobs are queued, running or ended. The driver replaces those that ended.
4. `Launcher.stop` ends the jobs that are left when the work is finished or interrupted.

There are two families of launchers:

- `processes.ProcessLauncher` starts child processes of the driver: `Local` and `Command`.
- `batch.Batch` submits jobs to a cluster's scheduler: `Slurm` and `LSF`.

`External` stands in for a launcher when the user starts the workers. `devices` finds this machine's GPUs.

To add a launcher, read the docstring of `base.Launcher`, and for a scheduler that of `batch.Batch`.
"""

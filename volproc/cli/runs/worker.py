"""`volproc worker`."""

from __future__ import annotations

import os
import socket
import sys
from pathlib import Path
from typing import Any, TextIO
from urllib.parse import unquote_to_bytes

import click

from volproc.cli.running import WORKDIR

# The variables by which libraries learn how many threads they may use.
_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "VOLPROC_THREADS",
)


@click.command()
@click.argument("out", metavar="OUT")
@click.option("--needs", type=click.Choice(["cpu", "gpu"]), help="The stages to serve.  [default: cpu]")
@click.option("--threads", type=click.IntRange(1), help="[default: the cores of its job, else 1]")
@click.option("--wait", type=float, default=600, show_default=True, help="Seconds to wait for the run.")
@click.option("--db", metavar="URL", help="The run's MongoDB, if this host knows it by another address.")
@WORKDIR
# The driver gives these two to the workers that it starts. OUT is then its work folder, quoted as in a URL.
@click.option("--run", hidden=True)
@click.option("--name", hidden=True)
def worker(
    out: str,
    needs: str | None,
    threads: int | None,
    wait: float,
    db: str | None,
    workdir: str | None,
    run: str | None,
    name: str | None,
) -> None:
    """Join the run that is making an output, until it ends."""
    # Libraries read these variables once, so they are set before any is imported.
    cores_of_job = os.environ.get("SLURM_CPUS_PER_TASK") or os.environ.get("LSB_DJOB_NUMPROC")
    count = threads or cores_of_job or os.environ.get("OMP_NUM_THREADS") or 1
    os.environ.update(dict.fromkeys(_THREAD_VARIABLES, str(count)), TOKIO_WORKER_THREADS="1")
    from volproc.engine.worker.process import Worker
    from volproc.engine.workfolder.folder import WorkFolder
    from volproc.engine.workfolder.joining import BoardWatcher, find_run
    from volproc.launch.devices import hide_gpus

    if run is not None:
        folder = WorkFolder(Path(os.fsdecode(unquote_to_bytes(out))))
    else:
        found = find_run(out, workdir, wait)
        if found is None:
            click.echo(f"nothing to do: {out} is finished", err=True)
            return
        folder, run = found
    launched = name is not None
    if needs == "cpu" and not launched:  # without the flag, the worker may be meant to use its GPU if it can
        hide_gpus()
    log_name = name or f"{socket.gethostname()}-{os.getpid()}"
    log = folder.logs / f"{log_name}.log"
    if not launched:  # a launcher sends the output of its workers to their logs by itself
        sys.stderr = _Tee(sys.stderr, log.open("a"))
    Worker(BoardWatcher(folder, run), needs or "cpu", db, str(log), launched=launched).work()


class _Tee:
    """Standard error, copied to the log that `volproc status` names."""

    def __init__(self, stream: TextIO, log: TextIO) -> None:
        self._stream = stream
        self._log = log

    def write(self, text: str) -> int:
        print(text, end="", file=self._log, flush=True)
        return self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

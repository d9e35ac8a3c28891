"""Timing whole processes, and environments for the tools that volproc is compared with."""

import contextlib
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

PEERS = Path(__file__).parent / ".peers"


@dataclass(frozen=True)
class Usage:
    wall: float  # seconds
    cpu: float  # seconds, of all processes
    memory: int  # the peak of the summed resident memory, in bytes
    output: str = ""  # what it printed on standard output


def measure(argv, **options):
    """Run a command, which must succeed, and measure it with all of its descendants."""
    before, peak = _cpu(), 0
    # These pin an old BLAS kernel on some machines.
    env = {key: value for key, value in os.environ.items() if not key.startswith("OPENBLAS_")}
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        start = time.perf_counter()
        process = psutil.Popen(list(map(str, argv)), stdout=out, stderr=err, **{"env": env, **options})
        family, found = [process], start
        while process.poll() is None:
            if time.perf_counter() - found > 0.2:  # finding children costs far more than reading their sizes
                with contextlib.suppress(psutil.Error):
                    family, found = [process, *process.children(recursive=True)], time.perf_counter()
            peak = max(peak, sum(map(_resident, family)))
            time.sleep(0.02)
        wall = time.perf_counter() - start
        out.seek(0)
        err.seek(0)
        if process.returncode:
            raise RuntimeError(f"{argv} ended with status {process.returncode}:\n{err.read()[-3000:]}")
        return Usage(wall, _cpu() - before, peak, out.read())


def medians(commands, out, rounds=3, **options):
    """Run the named commands in turn, several times, and return the median usage of each.

    They write into the folder `out`, which is emptied before each round.
    """
    usages = {name: [] for name in commands}
    for _ in range(rounds):
        shutil.rmtree(out, ignore_errors=True)
        for name, command in commands.items():
            usages[name].append(measure(command, **options))
    return {
        name: Usage(*map(statistics.median, zip(*((u.wall, u.cpu, u.memory) for u in each), strict=True)))
        for name, each in usages.items()
    }


def peer(name, *requirements):
    """The Python of an environment that holds `requirements`. It is made on first use."""
    folder = PEERS / name
    python, done = folder / "bin" / "python", folder / "requirements.txt"
    if not done.exists() or done.read_text() != "\n".join(requirements):
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *requirements], check=True)
        done.write_text("\n".join(requirements))
    return python


def show(title, results):
    """Print usages side by side, each with its wall time as a multiple of the first one's."""
    first = next(iter(results.values()))
    width = max(map(len, results))
    print(f"\n{title}\n{'':{width}}  {'wall s':>8} {'CPU s':>8} {'peak MB':>8} {'ratio':>6}")
    for name, usage in results.items():
        figures = (
            f"{usage.wall:8.2f} {usage.cpu:8.2f} {usage.memory / 1e6:8.0f} {usage.wall / first.wall:6.2f}"
        )
        print(f"{name:{width}}  {figures}", flush=True)


def _cpu():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _resident(process):
    try:
        return process.memory_info().rss
    except psutil.Error:
        return 0

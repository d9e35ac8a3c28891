"""Small jobs whose blocks leave a trace, and drivers in processes of their own."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
from scipy import ndimage

import volproc as vp

ROOT = Path(__file__).parents[1]
IMAGE = (ndimage.gaussian_filter(np.random.default_rng(0).random((32, 32, 32)), 1) * 255).astype(np.uint8)
THRESHOLD = 135
QUIET = {"workers": 0, "progress": False}


def components(image=IMAGE, threshold=THRESHOLD):
    """What a segmentation must give: scipy numbers objects in raster order too."""
    return ndimage.label(image > threshold)[0]


class Trace:
    """A block function that returns its input. Files in `folder` steer it, so its recipe stays the same.

    A file `ACTION-CORNER` or `ACTION-all` makes it raise, hang, die or dawdle; `once-` before it, one time.
    """

    def __init__(self, folder):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)

    def __call__(self, image, crop):
        corner, began = "_".join(str(part.start) for part in crop), time.time()
        self._note("begun", corner=corner)
        if self._told("raise", corner):
            raise ValueError(f"no good at {corner}")
        if self._told("memory", corner):
            np.ones(2**50, np.uint8)
        if self._told("die", corner):
            os.kill(os.getpid(), 9)
        if self._told("hang", corner):
            time.sleep(1000)
        if self._told("dawdle", corner):
            time.sleep(0.1)
        while self._told("wait", corner):
            time.sleep(0.02)
        self._note("ended", corner=corner, began=began)
        return image

    def tell(self, action, corner="all"):
        (self.folder / f"{action}-{corner}").touch()

    def untell(self, action, corner="all"):
        (self.folder / f"{action}-{corner}").unlink()

    def calls(self, kind="ended"):
        path = self.folder / kind
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []

    def corners(self, kind="ended"):
        return sorted(call["corner"] for call in self.calls(kind))

    def forget(self):
        for kind in ("begun", "ended"):
            (self.folder / kind).unlink(missing_ok=True)

    def _told(self, action, corner):
        with contextlib.suppress(FileNotFoundError):
            (self.folder / f"once-{action}-{corner}").unlink()
            return True
        return (self.folder / f"{action}-{corner}").exists() or (self.folder / f"{action}-all").exists()

    def _note(self, kind, **values):
        names = ("CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS", "SLURM_JOB_ID", "LSB_JOBID")
        values |= {"pid": os.getpid(), "time": time.time(), **{name: os.environ.get(name) for name in names}}
        with open(self.folder / kind, "a") as file:
            file.write(json.dumps(values) + "\n")


def copy(folder, block=16, name="copy", source=IMAGE, **options):
    """A lazy copy of the image, and the trace of its blocks."""
    trace = Trace(Path(folder, f"{name}-trace"))
    return vp.map_blocks(source, Path(folder, f"{name}.zarr"), fn=trace, block=block, **options), trace


def chain(folder, block=16):
    """A copy and its segmentation: five stages in three phases."""
    copied, trace = copy(folder, block)
    return vp.segment(copied, Path(folder, "cells.zarr"), model=vp.Threshold(THRESHOLD), block=block), trace


def volproc(*words, **options):
    command = [sys.executable, "-m", "volproc", *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, timeout=200, **options)


@contextlib.contextmanager
def started(*command, **options):
    """A process that is ended with all that it started, unless it has ended by then."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background shell would ignore it
    process = psutil.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True, **options)
    signal.signal(signal.SIGINT, before)
    try:
        yield process
    finally:
        for each in [*children(process), process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()
        process.wait()
        process.stderr.close()


def driver(code, prefix=(), **options):
    """Run `code` in a process of its own, with `vp` and `runs` imported."""
    start = f"import sys; sys.path.insert(0, {str(ROOT)!r}); import volproc as vp; from tests import runs"
    return started(*prefix, sys.executable, "-c", f"{start}\n{code}", **options)


def children(process, word=None):
    found = []
    with contextlib.suppress(psutil.Error):
        for child in process.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                found += [child] if word is None or word in child.cmdline() else []
    return found


def alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "what the test waits for did not happen"
        time.sleep(0.02)
    return value


def succeeds(process):
    errors = process.communicate(timeout=200)[1]
    assert process.returncode == 0, errors
    return errors


def done(out, db=None):
    """The finished blocks of an output's first stage."""
    from volproc.engine.status import status

    with contextlib.suppress(vp.InputError, IndexError):
        return status(out, db).stages[0].done
    return 0

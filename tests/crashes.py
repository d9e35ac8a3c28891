"""Stop a run at one file operation after another, and check that the same script then finishes.

    python -m tests.crashes FOLDER [--sample N] [--format FORMAT] [SCENARIO...]

The graph has nested labels, added levels, a stage of two outputs and a table. Another program's array,
labels and notes lie beside and inside its outputs. Each run is a fork of this process, which is quick. So
this process itself must never use tensorstore, which does not survive a fork.

With `--format plate`, the graph instead goes from two fields that share a threshold to their table.
"""

import argparse
import itertools
import json
import logging
import os
import random
import shutil
import sys
import traceback
from functools import partial
from pathlib import Path

import numpy as np
import pandas  # noqa: F401  (each fork would load it anew)
import pyarrow.csv  # noqa: F401
import tensorstore  # noqa: F401
from scipy import ndimage
from skimage.filters import threshold_otsu

import volproc as vp
from volproc.engine.workfolder.clean import clean

IMAGE = (ndimage.gaussian_filter(np.random.default_rng(0).random((16, 16)), 1) * 250).astype(np.uint8)
THRESHOLD = 60
FIELDS = {"B/03/0": IMAGE, "C/04/0": IMAGE.T + 9}
STOPPED = 77  # the exit status of a fork that was stopped
FOREIGN_FILES = {
    "notes.txt": "beside the outputs",
    "theirs/0.0": "a chunk of another program's array",
    "image/notes.txt": "inside an output",
    "image/labels/drawn/0.0": "a chunk of labels that someone drew",
}
for name in vp.__all__:
    getattr(vp, name)  # loads the module now, and not in each fork


class Extremes(vp.Stage):
    def setup(self):
        def process(block):
            voxels = block.read(self.inputs[0])
            block.write(self.outputs[0], block.trim(ndimage.minimum_filter(voxels, 3)))
            block.write(self.outputs[1], block.trim(ndimage.maximum_filter(voxels, 3)))

        yield process


def plate_results(folder, divisor):
    fields = vp.open_images({name: image // divisor for name, image in FIELDS.items()})
    cells = vp.segment(fields, folder / "plate.zarr", model=vp.Threshold())
    return [cells, vp.measure(cells, folder / "cells.csv")]


def check_plate(folder, divisor):
    threshold = threshold_otsu(np.stack(list(FIELDS.values())) // divisor)
    stored = vp.open_images(folder / "plate.zarr")
    sizes = []
    for name, image in FIELDS.items():
        labels = ndimage.label(image // divisor > threshold)[0]
        assert np.array_equal(stored[name].read(), labels), name
        sizes += np.bincount(labels.ravel())[1:].tolist()
    assert plate_results(folder, divisor)[-1].read()["voxels"].tolist() == sizes


def results(folder, format, divisor):
    if format == "plate":
        return plate_results(folder, divisor)
    store = folder / "data.zarr"
    storage = vp.Storage(format)
    image = vp.map_blocks(IMAGE, store / "image", fn=lambda x: x // divisor, block=(8, 16), storage=storage)
    cells = vp.segment(image, store / "image/labels/cells", model=vp.Threshold(THRESHOLD), block=(8, 16))
    outputs = [
        image.like(store / "low", storage=storage),
        image.like(store / "high", storage=vp.Storage("zarr")),
    ]
    extremes = Extremes(inputs=[image], outputs=outputs, halo=1, block=(8, 16))
    return [image, vp.pyramid(image, factors=[2]), cells, extremes, vp.measure(cells, folder / "cells.csv")]


def run(folder, format, divisor, **options):
    vp.run(results(folder, format, divisor), workers=0, progress=False, **options)


def clean_all(folder, format):
    volumes = ["data.zarr/image", "data.zarr/image/labels/cells", "data.zarr/high"]
    for output in [*(["plate.zarr"] if format == "plate" else volumes), "cells.csv"]:
        clean(folder / output)


def add_foreign_files(folder, inside_outputs):
    for name, text in FOREIGN_FILES.items():
        if name.startswith("image/") == inside_outputs:
            file = folder / "data.zarr" / name
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text)
            if file.name == "0.0":
                array = {
                    "zarr_format": 2,
                    "shape": [4, 4],
                    "chunks": [4, 4],
                    "dtype": "|u1",
                    "compressor": None,
                }
                file.with_name(".zarray").write_text(json.dumps(array))


def check(folder, format, divisor, foreign_before):
    """The results equal those of numpy and scipy, and the files of others are as they were."""
    assert foreign_files(folder) == foreign_before
    if format == "plate":
        check_plate(folder, divisor)
        return
    store = folder / "data.zarr"
    image = IMAGE // divisor
    labels, count = ndimage.label(image > THRESHOLD)
    expected = {
        "image": image,
        "image/labels/cells": labels,
        "low": ndimage.minimum_filter(image, 3),
        "high": ndimage.maximum_filter(image, 3),
    }
    for name, voxels in expected.items():
        assert np.array_equal(vp.open(store / name).read(), voxels), name
    halved = image.reshape(8, 2, 8, 2).mean(axis=(1, 3))
    assert np.abs(vp.open(store / "image", level=1).read() - halved).max() <= 0.5
    assert set(np.unique(vp.open(store / "image/labels/cells", level=1).read())) <= set(range(count + 1))
    assert len(vp.open(store / "image/labels/cells").boxes()) == count
    table = results(folder, format, divisor)[-1].read()
    assert table["voxels"].tolist() == np.bincount(labels.ravel())[1:].tolist()


def foreign_files(folder):
    files = [folder / "data.zarr" / name for name in FOREIGN_FILES]
    files += [file.with_name(".zarray") for file in files if file.name == "0.0"]
    return {file: file.read_bytes() for file in files if file.exists()}


# For each scenario: the action that is stopped, the action that follows, and the divisor of the results.
# All but the first begin with the finished results of the divisor 1.
SCENARIOS = {
    "fresh": (partial(run, divisor=2), partial(run, divisor=2), 2),
    "redo": (partial(run, divisor=2, on_change="redo"), partial(run, divisor=2, on_change="redo"), 2),
    "overwrite": (partial(run, divisor=2, overwrite=True), partial(run, divisor=2, overwrite=True), 2),
    "overwrite-then-not": (partial(run, divisor=1, overwrite=True), partial(run, divisor=1), 1),
    "clean": (clean_all, partial(run, divisor=1), 1),
}


def in_fork(action):
    """Call `action` in a fork, and return the exit status."""
    sys.stdout.flush()
    process = os.fork()
    if process:
        return os.waitstatus_to_exitcode(os.waitpid(process, 0)[1])
    try:
        action()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def on_each_file_operation(callback):
    """Call `callback` before each change of a file, and between a block's write and its row in the ledger."""

    def hook(event, arguments):
        if event == "open":
            path, _, flags = arguments
            # A block's peak memory is read after its voxels are written, and before it is recorded.
            if flags & (os.O_WRONLY | os.O_RDWR) or path == "/proc/self/status":
                callback()
        elif event == "os.mkdir":
            if not os.path.exists(arguments[0]):
                callback()
        elif event == "os.remove":
            is_relative = arguments[1] not in (None, -1)  # to a folder that is open, as in shutil.rmtree
            if is_relative or os.path.lexists(arguments[0]):
                callback()
        elif event in ("os.rename", "os.rmdir", "os.link"):
            callback()

    sys.addaudithook(hook)


def stop_at(number, action):
    operations = itertools.count()
    on_each_file_operation(lambda: next(operations) == number and os._exit(STOPPED))
    action()


def count_operations(action, file):
    operations = itertools.count()
    on_each_file_operation(lambda: next(operations))
    action()
    file.write_text(str(next(operations)))


def try_scenario(name, home, format, sample):
    """Return the number of stops that were tried, and those after which the check failed."""
    stopped, then, divisor = SCENARIOS[name]
    folder = home / "run"
    start = home / "start"

    def restore():
        shutil.rmtree(folder)
        shutil.copytree(start, folder)

    add_foreign_files(folder, inside_outputs=False)
    if name != "fresh":
        assert in_fork(partial(run, folder, format, 1)) == 0
        add_foreign_files(folder, inside_outputs=True)
    shutil.copytree(folder, start)
    foreign_before = foreign_files(folder)
    action = partial(stopped, folder, format)
    assert in_fork(partial(count_operations, action, home / "count")) == 0
    stops = range(int((home / "count").read_text()))
    if sample:
        stops = sorted(random.Random(name).sample(stops, sample))

    def finish_and_check():
        then(folder, format)
        check(folder, format, divisor, foreign_before)

    tried = 0
    failed = []
    for stop in stops:
        restore()
        status = in_fork(partial(stop_at, stop, action))
        tried += status == STOPPED  # the number of operations varies a little from run to run
        if status not in (STOPPED, 0) or in_fork(finish_and_check) != 0:
            failed.append(stop)
    return tried, failed


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="a new folder to work in")
    parser.add_argument("scenarios", nargs="*", default=list(SCENARIOS))
    parser.add_argument("--sample", type=int, help="try only this many stops of each scenario")
    parser.add_argument("--format", default="ome-zarr-0.5")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    status = 0
    for name in arguments.scenarios:
        tried, failed = try_scenario(
            name, arguments.folder.absolute() / name, arguments.format, arguments.sample
        )
        print(f"{name}: {tried} stops, failed at {failed}")
        status |= bool(failed)
    sys.exit(status)


if __name__ == "__main__":
    main()

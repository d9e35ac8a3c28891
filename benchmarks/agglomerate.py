"""Agglomerating 10 million fragments with 10 million adjacencies, on each ledger.

The ledger is filled with the records that predict and faces would leave. A process then runs the real
agglomerate stage on them, and another the real relabel stage on one block.
"""

import contextlib
import shutil
import sys
from pathlib import Path

import numpy as np
import psutil
import zarr

import volproc as vp
from benchmarks.harness import measure, show
from tests.services import Mongod
from volproc.algorithms.segmentation.fragments import compact
from volproc.graph.block import Block
from volproc.ledger import DONE, Database, Row
from volproc.ledger.records import encode

COUNTS, BLOCK, FRAGMENTS = (25, 25, 32), 128, 500  # blocks along each axis; fragments in each block
JOINED = FRAGMENTS // 2  # of a block's adjacencies; the others are slight overlaps


def main(scratch: Path, counts=COUNTS) -> None:
    zarr.create_array(
        scratch / "raw.zarr", shape=[BLOCK * n for n in counts], chunks=(BLOCK,) * 3, dtype="u1"
    )
    blocks, usages = int(np.prod(counts)), {}
    with contextlib.ExitStack() as stack:
        ledgers = {"SQLite": "sqlite"}
        if shutil.which("mongod"):
            ledgers["MongoDB"] = stack.enter_context(Mongod(scratch / "mongod")).url
        for name, db in ledgers.items():
            _fill(_stages(scratch, db)["predict"], blocks)
            usages[name] = measure([sys.executable, "-m", __name__, "agglomerate", scratch, db])
            if int(usages[name].output) != (expected := blocks * FRAGMENTS - (blocks - 1) * JOINED):
                raise RuntimeError(f"{usages[name].output.strip()} objects on {name}, and not {expected}")
    show(f"Agglomerating {blocks * FRAGMENTS:,} fragments, with as many adjacencies", usages)
    print(measure([sys.executable, "-m", __name__, "relabel", scratch, "sqlite"]).output, end="")


def _stages(scratch, db):
    result = vp.segment(scratch / "raw.zarr", scratch / "cells.zarr", model=np.copy, halo=16, block=BLOCK)
    stages = {stage.name: stage for stage in result.operation.stages()}
    ledger = Database(db).open("benchmark", scratch)
    for name, stage in stages.items():
        (scratch / name).mkdir(exist_ok=True)
        stage.bind(name, scratch / name, ledger)
    return stages


def _fill(predict, blocks):
    """The last fragments of each block are one object with the first ones of the next."""
    rng, ids = np.random.default_rng(0), np.arange(1, FRAGMENTS + 1)

    def fragments(block):
        corners, size = rng.integers(0, BLOCK - 20, (FRAGMENTS, 3)), rng.integers(1000, 4000, FRAGMENTS)
        first = rng.choice(BLOCK**3, FRAGMENTS, replace=False)
        box = np.stack([corners, corners + 20], axis=1)
        return {"size": size, "seen": size + 500, "first": first, "box": box, "cut": size < 0}

    def adjacencies(block):
        joins = (ids > FRAGMENTS - JOINED) & (block + 1 < blocks)
        pairs = {"block": np.full(FRAGMENTS, (block + 1) % blocks), "a": ids, "b": ids[::-1]}
        overlaps = {"overlap": np.where(joins, 280, 3), "union": np.full(FRAGMENTS, 300)}
        return pairs | overlaps | {"touch": ids > 0, "match": joins}

    predict.ledger.set_marker("benchmark")
    for name, table in {"predict": fragments, "faces": adjacencies}.items():
        records = ({key: compact(column) for key, column in table(block).items()} for block in range(blocks))
        predict.ledger.put(name, ((Row(i, DONE), encode(each)) for i, each in enumerate(records)))
    predict.store.write_core(blocks // 2, values=ids[:256], repeats=np.full(256, BLOCK**3 // 256))


def _compute(stage, index):
    for function in stage.setup():
        function(block := Block(stage, index))
        for write in block.writes:
            write()
        yield


def agglomerate(stages):
    for _ in _compute(stages["agglomerate"], 0):
        print(len(stages["agglomerate"].load("boxes")))


def relabel(stages):
    stages["relabel"].prepare()
    table = stages["agglomerate"].folder / "lookup.npy"
    for _ in _compute(stages["relabel"], stages["relabel"].grid.count // 2):
        loaded = sum(part.rss for part in psutil.Process().memory_maps() if part.path == str(table))
        print(
            f"A relabel worker holds {loaded / 1e6:.2f} MB of the table's {table.stat().st_size / 1e6:.0f} MB"
        )


if __name__ == "__main__":
    {"agglomerate": agglomerate, "relabel": relabel}[sys.argv[1]](_stages(Path(sys.argv[2]), sys.argv[3]))

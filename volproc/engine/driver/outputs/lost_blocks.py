"""Finding the blocks that the ledger holds as finished, but whose chunks are gone.

A chunk that is all zeros has no file, so a missing file alone says nothing. But the row of each finished
block lists the files that it wrote. The rows of release 0.1.0 list none, and are taken on trust.
"""

from __future__ import annotations

from collections import defaultdict
from functools import cache

import numpy as np
from numpy.typing import NDArray

from volproc.graph.block import decode_files
from volproc.graph.stage import Stage
from volproc.ledger import DONE

_FEW_BLOCKS = 2000  # a stage with no more finished blocks is searched whenever it is resumed
_SAMPLED_BLOCKS = 500


def missing_array(stage: Stage) -> str | None:
    """Return the path of an array that the prepared stage writes, if it is gone."""
    for writer in map(stage.writer, stage.written_volumes()):
        if not writer.exists():
            return writer.location
    return None


def find(stage: Stage) -> list[int]:
    """Return the finished blocks that lack a file. This lists each of the stage's arrays once."""
    volumes = stage.written_volumes()
    if not volumes:
        return []

    @cache
    def stored_files(position: int) -> NDArray[np.bool_]:
        return stage.writer(volumes[position]).stored_files()

    lost = []
    for row in stage.ledger.rows(stage.key, DONE):
        files = decode_files(row.files)
        if not all(stored_files(position)[numbers].all() for position, numbers in files.items()):
            lost.append(row.block)
    return lost


def worth_searching(stage: Stage) -> bool:
    """Return whether a stage that is being resumed should be searched for lost blocks at once.

    Searching a large stage takes a while, so it is done only if a sample of its blocks lacks a file. What the
    sample misses is found before the output is marked complete.
    """
    volumes = stage.written_volumes()
    if not volumes:
        return False
    if missing_array(stage) or stage.ledger.count(stage.key, DONE) <= _FEW_BLOCKS:
        return True
    sample = defaultdict(list)  # the numbers of files, by the position of their volume
    for index in np.linspace(0, stage.grid.count - 1, _SAMPLED_BLOCKS).astype(int):
        row = stage.ledger.row(stage.key, index)
        if row is not None:
            for position, numbers in decode_files(row.files).items():
                sample[position].append(numbers[0])
    return not all(stage.writer(volumes[position]).has_files(sample[position]) for position in sample)

"""The stage in which workers read the files of large inputs, and take their digests.

It belongs to no operation and to no recipe. The driver adds it to a phase when it needs it, and it borrows
the work folder and the ledger of an output.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from typing import Any

from volproc.engine.workfolder.folder import WorkFolder
from volproc.graph.block import Block
from volproc.graph.grid import Grid
from volproc.graph.stage import BlockFunction, Stage
from volproc.ledger import BlockRecord, Ledger
from volproc.storage.fs.file_state import PIECE_BYTES, PIECE_FILES, File, content_digest

PREFIX = "(inputs)-"  # how the key of such a stage begins

Piece = tuple[str, list[File]]  # the key of an input's `FileState`, and some of its files


class DigestStage(Stage):
    """Has a block for each list of files in its folder. `write_lists` puts them there."""

    def __init__(self, key: str, folder: WorkFolder, ledger: Ledger) -> None:
        lists = list((folder.stages / key).glob("*.json"))
        super().__init__(name=key, grid=Grid.items(len(lists)))
        self.bind(key, folder.stages / key, ledger)

    def recipe(self) -> dict[str, Any]:
        return {}

    def setup(self) -> Iterator[BlockFunction]:
        def take_digests(block: Block) -> BlockRecord:
            pieces = json.loads((self.folder / f"{block.index}.json").read_bytes())
            digests = [[key, content_digest([File(*file) for file in files])] for key, files in pieces]
            return {"digests": digests}

        yield take_digests

    def digests(self) -> dict[str, list[str]]:
        """Return the digests of the pieces of each input, by its key. All blocks must be finished."""
        by_input: dict[str, list[str]] = {}
        for _, record in self.records():
            for key, digest in record["digests"]:
                by_input.setdefault(key, []).append(digest)
        return by_input


def write_lists(key: str, folder: WorkFolder, pieces: Iterable[Piece]) -> None:
    """Store the lists of files for the stage `key`. The pieces of small inputs share a block."""
    (folder.stages / key).mkdir(parents=True, exist_ok=True)
    for index, batch in enumerate(_batches(pieces)):
        (folder.stages / key / f"{index}.json").write_text(json.dumps(batch))


def _batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch = []
    size = 0
    count = 0
    for key, files in pieces:
        batch.append((key, files))
        size += sum(file.size for file in files)
        count += len(files)
        if size >= PIECE_BYTES or count >= PIECE_FILES:
            yield batch
            batch = []
            size = 0
            count = 0
    if batch:
        yield batch

"""A worker's own stage objects. Each is made when its first block arrives, and freed after its last."""

from __future__ import annotations

import bisect
import itertools
import math
import threading
from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

from volproc.engine import daisy_adapter
from volproc.engine.worker.attempt import StageContext
from volproc.engine.workfolder import digest_stage
from volproc.engine.workfolder.board import Board, PostedStage, PostedTask, StageReference
from volproc.engine.workfolder.folder import WorkFolder
from volproc.errors import InputError
from volproc.graph import run_state
from volproc.graph.grid import Grid
from volproc.graph.operation import Operation
from volproc.graph.stage import Stage
from volproc.ledger import Database, Ledger


class Stages:
    """Binds the stages on the board to their work folders and ledgers. Threads may share it."""

    def __init__(self, operations: Sequence[Operation], db: Database, log: str) -> None:
        self._operations = operations
        self._db = db
        self._log = log
        self._ledgers: dict[WorkFolder, Ledger] = {}
        self._contexts: WeakValueDictionary[StageReference, StageContext] = WeakValueDictionary()
        self._lock = threading.Lock()

    def follow(self, board: Board) -> None:
        """Take the manifests from a new board."""
        self._board = board
        state = run_state.current()
        for position, manifest in board.outputs.items():
            state.manifests[self._operations[position]] = manifest
            state.workdirs[self._operations[position]] = manifest.workdir

    def close_unused_ledgers(self) -> None:
        """Close the ledgers that no stage on the board has. No block of another may be under way."""
        with self._lock:
            used = {self._folder(position) for position in self._board.outputs} if self._ledgers else set()
            for folder in self._ledgers.keys() - used:
                self._ledgers.pop(folder).close()
            for reference, context in list(self._contexts.items()):
                if context.folder not in used:
                    del self._contexts[reference]

    def context(self, posted: PostedStage, needs: str) -> StageContext:
        """Return the context of a stage. It stays the same object for as long as anything holds it."""
        with self._lock:
            context = self._contexts.get(posted.stage)
            if context is None:
                stage = self._bound_stage(posted.stage)
                if list(stage.grid.counts) != posted.counts:
                    raise InputError(f"stage {stage.name} has other blocks here than on the driver")
                if needs == "cpu":  # Apple's GPU cannot be hidden from the process
                    stage.may_use_gpu = False
                context = self._contexts[posted.stage] = StageContext(
                    stage=stage,
                    folder=self._folder(posted.stage[0]),
                    run_token=self._board.run,
                    retries=self._board.retries,
                    links=[(before, before.wanted()) for before in map(self._bound_stage, posted.links)],
                    reference=posted.stage,
                    image=stage.image or self._operations[posted.stage[0]].image,
                    log=self._log,
                )
            return context

    def _folder(self, position: int) -> WorkFolder:
        operation = self._operations[position]
        return WorkFolder(operation.work_folder(operation.workdir))

    def _bound_stage(self, reference: StageReference) -> Stage:
        position, name = reference
        operation = self._operations[position]
        folder = self._folder(position)
        if folder not in self._ledgers:
            self._ledgers[folder] = self._open_ledger(folder)
        if name.startswith(digest_stage.PREFIX):
            return digest_stage.DigestStage(name, folder, self._ledgers[folder])
        stages = operation.stages_needed_by(name)
        folder.bind(stages, run_state.current().manifests[operation], self._ledgers[folder])
        return next(stage for stage in stages if stage.name == name)

    def _open_ledger(self, folder: WorkFolder) -> Ledger:
        state = folder.read("state") or {"id": "", "markers": ()}
        ledger = self._db.open(state["id"], folder.path)
        if ledger.marker() not in state["markers"]:
            raise InputError(f"{self._db} is not the run's database, {self._board.db}")
        ledger.retry_on_disconnect()
        return ledger


class TaskBlocks:
    """Tells which block of which stage daisy means by a block of one task."""

    def __init__(self, task: PostedTask, stages: Stages) -> None:
        self._posted_stages = task.stages
        self._needs = task.needs
        self._stages = stages
        counts = [math.prod(posted.counts) for posted in task.stages]
        self._starts = [0, *itertools.accumulate(counts)]

    def find(self, daisy_block: Any) -> tuple[StageContext, int]:
        """Return the context of the block's stage, and the block's index in it."""
        if len(self._posted_stages) == 1:
            context = self._stages.context(self._posted_stages[0], self._needs)
            return context, daisy_adapter.block_index(context.stage.grid, daisy_block)
        index = daisy_adapter.block_index(Grid.items(self._starts[-1]), daisy_block)
        position = bisect.bisect_right(self._starts, index) - 1
        return self._stages.context(self._posted_stages[position], self._needs), index - self._starts[
            position
        ]

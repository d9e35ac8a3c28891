"""One unfinished output during a run: its ledger, and its stages as tasks."""

from __future__ import annotations

import shutil
import time
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from volproc.engine.planning.dag import require_within_limits
from volproc.engine.planning.resume import Decision, stage_key, with_recipe
from volproc.engine.status import Entry
from volproc.engine.workfolder.folder import WorkFolder
from volproc.errors import StaleOutput
from volproc.graph.stage import Binding, Stage
from volproc.ledger import DONE, FAILED, Ledger
from volproc.storage.fs.atomic import write_bytes
from volproc.storage.manifest import Manifest

_READY = "ready"  # a stage's folder holds this file once the stage is prepared


@dataclass(eq=False)
class Task:
    """A stage in a run."""

    target: Target
    stage: Stage
    key: str
    wanted: NDArray[np.bool_] | None = None
    total: int = 0
    done: int = 0
    resumed: int = 0  # blocks that earlier runs finished
    failing: int = 0  # blocks whose last attempt failed
    failed_before: int = 0  # in the run before
    ready: bool = False
    given_up: str | None = None  # why, if it cannot finish in this run
    idle_rounds: int = 0  # phases in a row in which it finished no block
    began: float | None = None
    ended: float | None = None
    first: tuple[float, int] | None = None  # the time and count when this run's first blocks were seen

    @property
    def finished(self) -> bool:
        return self.ready and self.done >= self.total

    @property
    def title(self) -> str:
        return f"{Path(self.target.path).name} {self.stage.name}"

    @property
    def seconds(self) -> float:
        return 0.0 if self.began is None else (self.ended or time.monotonic()) - self.began

    @property
    def rate(self) -> float | None:
        """Blocks a second. While the stage runs, the time that jobs spent in the queue is left out."""
        if self.first is None:
            return None
        since, count = self.first
        if self.finished or self.done == count:
            return (self.done - self.resumed) / (self.seconds or 1)
        return (self.done - count) / (time.monotonic() - since)

    def prepare(self) -> None:
        if not self.ready:
            self.stage.folder.mkdir(parents=True, exist_ok=True)
            self.stage.prepare()
            write_bytes(self.stage.folder / _READY, b"")
            self.survey()
            self.target.summarise()

    def survey(self) -> None:
        self.ready, self.wanted = True, self.stage.wanted()
        self.total = self.stage.grid.count if self.wanted is None else int(self.wanted.sum())
        self.resumed = self.done = self.target.ledger.count(self.key, DONE)

    def recount(self) -> None:
        ledger = self.target.ledger
        self.done, self.failing = ledger.count(self.key, DONE), ledger.count(self.key, FAILED)
        if self.first is None and self.done > self.resumed:
            self.first = time.monotonic(), self.done
        if self.finished and self.began is not None and self.ended is None:
            self.ended = time.monotonic()

    def skipped(self) -> NDArray[np.bool_]:
        """For each block, whether it needs no work."""
        skipped = np.zeros(self.stage.grid.count, bool) if self.wanted is None else ~self.wanted
        skipped[self.target.ledger.done(self.key)] = True
        return skipped

    def entry(self) -> Entry:
        grid = self.stage.grid
        total = self.total if self.ready else grid.count
        return Entry(self.stage.name, self.key, grid.shape, grid.block, grid.times, total, self.rate)


@dataclass(eq=False)
class Target:
    """The caller holds the lock of its work folder, and has fenced off earlier runs."""

    decision: Decision
    ledger: Ledger
    tasks: list[Task] = field(default_factory=list)  # none until the geometry is settled

    def __post_init__(self) -> None:
        self.operation, self.folder = self.decision.operation, self.decision.folder
        self.path = self.operation.destination.path
        self.stages = self.decision.stages

    @property
    def record(self) -> Manifest:
        assert self.operation.record is not None
        return self.operation.record

    def begin(self) -> None:
        """Put the decision into effect. Each step leaves what the next run can continue from."""
        if self.decision.removes:
            self.operation.destination.remove()
        self._store(self.record)
        self._make_tasks()

    def settle(self) -> None:
        """Fix the recipe, once the geometry is final."""
        if self.record.recipe is None and self.operation.settled():
            self.stages = self.operation.stages()
            for stage in self.stages:
                require_within_limits(stage, self.path)
            self._store(with_recipe(self.record, self.operation, self.stages))
            self._make_tasks()

    def finish(self) -> None:
        if changed := [result for result in self.operation.inputs.values() if result.changed()]:
            raise StaleOutput(
                f"{changed[0]} changed while {self.path} was being made from it, so its blocks may be mixed; "
                'run again with on_change="redo" (--on-change redo)'
            )
        findings = self.operation.finish(self.stages)
        self.summarise()
        self._store(replace(self.record, complete=True, findings=findings))
        self.summarise()

    def summarise(self) -> None:
        """Leave what `volproc status` needs to know about the stages."""
        stages = [asdict(task.entry()) for task in self.tasks]
        self.folder.write("summary", id=self.record.id, edition=self.record.edition, stages=stages)

    def close(self) -> None:
        for stage in self.stages:
            stage.bind(None)
        self.ledger.close()

    def _store(self, record: Manifest) -> None:
        record = replace(record, edition=record.edition + 1)
        self.operation.destination.write_manifest(record)
        self.operation.record = record

    def _make_tasks(self) -> None:
        settled = self.stages if self.record.recipe is not None else []
        bind(settled, self.record, self.folder, self.ledger)
        self.tasks = [Task(self, stage, stage.binding.key) for stage in settled]
        # What a stage left is of use only if all the stages before it are there too.
        intact = []
        for task in self.tasks:
            if not (task.stage.folder / _READY).exists():
                break
            intact.append(task)
        self._keep_only([task.key for task in intact])
        was_there = self.decision.stored is not None and not self.decision.removes
        if was_there and not any(task.stage.outputs for task in intact):
            self.operation.restart()
        for task in intact:
            task.failed_before = self.ledger.count(task.key, FAILED)
            self.ledger.forget_unfinished(task.key)
            task.survey()
        self.summarise()

    def _keep_only(self, keys: list[str]) -> None:
        others = [folder for folder in self.folder.stages.glob("*") if folder.name not in keys]
        for folder in others:
            (folder / _READY).unlink(missing_ok=True)
        self.ledger.keep_only(keys)
        for folder in others:
            shutil.rmtree(folder)


def bind(stages: list[Stage], record: Manifest, folder: WorkFolder, ledger: Ledger) -> None:
    for stage in stages:
        key = stage_key(record, stage.name)
        stage.bind(Binding(key, folder.stages / key, ledger))

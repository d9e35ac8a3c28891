"""The driver's account of one unfinished operation, and of each of its stages."""

from __future__ import annotations

import logging
import shutil
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from volproc.engine.driver import lost_blocks
from volproc.engine.errors import RunStopped
from volproc.engine.planning.dag import check_limits
from volproc.engine.planning.resume import Decision, with_recipe
from volproc.engine.status import StageSummary
from volproc.engine.workfolder import digest_stage, ledgers
from volproc.errors import StaleOutput
from volproc.graph import run_state
from volproc.graph.lineage import files
from volproc.graph.stage import Stage
from volproc.ledger import DONE, FAILED, Ledger
from volproc.storage.fs.atomic import write_bytes
from volproc.storage.manifest import InputFiles, Manifest, new_token
from volproc.storage.output import FileOutput
from volproc.text import counted

log = logging.getLogger("volproc")

_PREPARED_FILE = "ready"  # a stage's folder holds a file of this name once the stage is prepared


@dataclass(eq=False)
class StageRun:
    """How far one stage is in this run. The counts are of blocks."""

    output_run: OutputRun
    stage: Stage
    prepared: bool = False
    wanted: NDArray[np.bool_] | None = None  # for each block, whether it has work; None means all
    total: int = 0
    done: int = 0
    done_before: int = 0  # by earlier runs
    failing: int = 0  # blocks whose last attempt failed
    failed_before: int = 0  # in the run before this one
    given_up: bool = False  # true if the stage cannot finish in this run
    why_given_up: str | None = None  # unless the failed blocks say it all
    idle_rounds: int = 0  # the phases in a row in which it finished no block
    began: float | None = None
    ended: float | None = None
    first_progress: tuple[float, int] | None = None  # the time and `done` when that was first seen to rise

    @property
    def finished(self) -> bool:
        return self.prepared and self.done >= self.total

    @property
    def remaining(self) -> int:
        return self.total - self.done

    @property
    def title(self) -> str:
        name = "input files" if isinstance(self.stage, digest_stage.DigestStage) else self.stage.name
        return f"{Path(self.output_run.path).name} {name}"

    @property
    def seconds(self) -> float:
        """The time that the stage has taken in this run."""
        if self.began is None:
            return 0.0
        return (self.ended or time.monotonic()) - self.began

    @property
    def rate(self) -> float | None:
        """Blocks a second. While the stage runs, the time that its jobs spent in the queue is left out."""
        if self.first_progress is None:
            return None
        since, done_then = self.first_progress
        if self.finished or self.done == done_then:
            return (self.done - self.done_before) / (self.seconds or 1)
        return (self.done - done_then) / (time.monotonic() - since)

    def prepare(self) -> None:
        """Have the stage create its outputs, unless this run or an earlier one has done so."""
        if self.prepared:
            return
        self.stage.folder.mkdir(parents=True, exist_ok=True)
        self.stage.prepare()
        write_bytes(self.stage.folder / _PREPARED_FILE, b"")
        self.start_counting()
        self.output_run.write_summary()

    def was_prepared_before(self) -> bool:
        return (self.stage.folder / _PREPARED_FILE).exists()

    def start_counting(self) -> None:
        """Find out which blocks of the prepared stage have work, and how many are done."""
        self.prepared = True
        self.wanted = self.stage.wanted()
        self.total = self.stage.grid.count if self.wanted is None else int(self.wanted.sum())
        self.done = self.stage.ledger.count(self.stage.key, DONE)
        self.done_before = self.done

    def recount(self) -> None:
        """Read the numbers of finished and failed blocks from the ledger."""
        self.done = self.stage.ledger.count(self.stage.key, DONE)
        self.failing = self.stage.ledger.count(self.stage.key, FAILED)
        if self.first_progress is None and self.done > self.done_before:
            self.first_progress = (time.monotonic(), self.done)
        if self.finished and self.began is not None and self.ended is None:
            self.ended = time.monotonic()

    def give_up(self, why: str | None = None) -> None:
        self.given_up = True
        self.why_given_up = why

    def skipped(self) -> NDArray[np.bool_]:
        """Return for each block whether it has no work, or is done."""
        skipped = np.zeros(self.stage.grid.count, bool) if self.wanted is None else ~self.wanted
        skipped[self.stage.ledger.done(self.stage.key)] = True
        return skipped

    def summary(self) -> StageSummary:
        stage = self.stage
        grid = stage.grid
        total = self.total if self.prepared else grid.count
        return StageSummary(stage.name, stage.key, grid.shape, grid.block, grid.times, total, self.rate)


class OutputRun:
    """Takes the outputs of one operation from a `Decision` to their completion.

    The caller holds the lock of the work folder, and has fenced off the workers of earlier runs.
    """

    def __init__(self, decision: Decision, ledger: Ledger) -> None:
        self._decision = decision
        self.operation = decision.operation
        self.path = decision.operation.path
        self.folder = decision.folder
        self.manifest = decision.manifest
        self.stages = decision.stages
        self.ledger = ledger
        self._marker = ledger.marker()
        self.stage_runs: list[StageRun] = []  # empty until the shape of the outputs is known

    def begin(self) -> None:
        """Put the decision into effect. If a kill comes at any point, the next run can continue."""
        if self._decision.deletes:
            self.operation.delete_outputs(self._decision.workdir)
        self._store(self._with_input_files())
        self._start_stages()

    def fix_recipe(self) -> None:
        """Store the recipe and start the stages, if the shape of the outputs has just become known."""
        if self.manifest.recipe is not None or not self.operation.shape_is_known():
            return
        self.stages = self.operation.stages()
        for stage in self.stages:
            check_limits(stage, self.path)
        self._store(with_recipe(self.manifest, self.operation, self.stages))
        self._start_stages()

    def record_inputs(self) -> None:
        """Store the state of the files of inputs that have been finished, or read, since the last call."""
        if not self.manifest.complete:
            self.store_input_files(self._with_input_files().input_files)

    def store_input_files(self, input_files: InputFiles) -> None:
        if input_files != self.manifest.input_files:
            self._store(replace(self.manifest, input_files=input_files))

    def require_intact(self) -> None:
        """Stop the run if an unfinished output or its ledger has been deleted or replaced."""
        if self.manifest.complete or self.manifest.recipe is None:
            return
        ledgers.require_marker(self.folder, self.ledger, self._marker, self.path)
        for stage_run in self.stage_runs:
            if stage_run.finished:
                stage_run.stage.require_all_rows()
        if isinstance(self.operation.outputs[0], FileOutput):
            return  # it is written only at the end
        stored = self.operation.read_manifest(self._decision.workdir)
        if stored is None or stored.tokens != self.manifest.tokens:
            paths = " or ".join(output.path for output in self.operation.outputs)
            raise RunStopped(
                f"{paths} was moved, deleted or replaced during the run; "
                "put it back to keep its blocks, or leave its path empty to start over"
            )

    def finish(self) -> None:
        """Publish the outputs and mark them complete. All blocks must be done."""
        changed = next((result for result in self.operation.inputs.values() if result.changed()), None)
        changed = changed or files.edited_during_run(self.operation, self.manifest.input_files)
        if changed is not None:
            raise StaleOutput(
                f"{changed} changed while {self.path} was being made from it, so its blocks may be mixed; "
                'run again with on_change="redo" (--on-change redo)'
            )
        for stage_run in self.stage_runs:
            loss = self._void_lost_blocks(stage_run)
            if loss:
                raise RunStopped(loss)
        findings = self.operation.finish(self.stages)
        self.require_intact()
        self.write_summary()  # a complete output must never have an unfinished summary
        self._store(replace(self.manifest, complete=True, findings=findings))
        self.write_summary()  # again, with the new edition of the manifest
        self.operation.remember_finished(self.manifest)

    def write_summary(self) -> None:
        """Store what `volproc status` needs to know about the stages."""
        stages = [asdict(stage_run.summary()) for stage_run in self.stage_runs]
        self.folder.write("summary", id=self.manifest.id, edition=self.manifest.edition, stages=stages)

    def _with_input_files(self) -> Manifest:
        if self.manifest.recipe is None:
            return self.manifest
        return replace(self.manifest, input_files=files.completed(self.operation, self.manifest.input_files))

    def _store(self, manifest: Manifest) -> None:
        manifest = replace(manifest, edition=manifest.edition + 1)
        self.operation.write_manifest(manifest, self._decision.workdir)
        self.manifest = manifest
        run_state.current().manifests[self.operation] = manifest

    def _start_stages(self) -> None:
        """Bind the stages to this run. Keep what earlier runs left of them, and delete the rest."""
        stages = self.stages if self.manifest.recipe is not None else []
        self.folder.bind(stages, self.manifest, self.ledger)
        self.stage_runs = [StageRun(self, stage) for stage in stages]
        resumed = self._resume_stages()
        digests_begun = [folder.name for folder in self.folder.stages.glob(f"{digest_stage.PREFIX}*")]
        self._delete_other_stages([*digests_begun, *(stage_run.stage.key for stage_run in resumed)])

        outputs_exist = self._decision.stored is not None and not self._decision.deletes
        voxels_are_kept = any(stage_run.stage.outputs for stage_run in resumed)
        if outputs_exist and not voxels_are_kept:
            for output in self.operation.outputs:
                output.unpublish()

        for stage_run in resumed:
            stage_run.failed_before = self.ledger.count(stage_run.stage.key, FAILED)
            self.ledger.forget_unfinished(stage_run.stage.key)
        self.write_summary()

    def _resume_stages(self) -> list[StageRun]:
        """Count and return the first stages, as far as what earlier runs left of them can be trusted."""
        resumed: list[StageRun] = []
        for stage_run in self.stage_runs:
            # What a stage left is of use only if all that it was made from is there too.
            follows_previous = bool(resumed) and stage_run.stage.follows is resumed[-1].stage
            could_start = follows_previous or all(before.finished for before in resumed)
            if not could_start or not stage_run.was_prepared_before():
                break
            if lost_blocks.worth_searching(stage_run.stage):
                loss = self._void_lost_blocks(stage_run)
                if loss:
                    log.warning("%s", loss)
                if not stage_run.was_prepared_before():
                    break
            stage_run.start_counting()
            resumed.append(stage_run)
        return resumed

    def _void_lost_blocks(self, stage_run: StageRun) -> str | None:
        """Have a stage's blocks computed again if their chunks are gone. If any are, return what to say."""
        stage = stage_run.stage
        missing_array = lost_blocks.missing_array(stage)
        lost = [] if missing_array else lost_blocks.find(stage)
        if not missing_array and not lost:
            return None
        self.require_intact()  # nothing may be written to an output that is no longer this one

        # Missing chunks read as zeros, so all that may have read them is void too: other outputs, which the
        # new revision makes stale, and the later stages. The rows go last, so that a kill hides nothing.
        self._store(replace(self.manifest, revision=new_token()))
        position = self.stage_runs.index(stage_run)
        first_void = position if missing_array else position + 1
        for void in reversed(self.stage_runs[first_void:]):
            (void.stage.folder / _PREPARED_FILE).unlink(missing_ok=True)
        self.ledger.forget(stage.key, lost)

        loss = f"chunks of {counted(len(lost), 'finished block')} are"
        if missing_array:
            loss = f"the array {missing_array} is"
        return (
            f"{loss} gone from stage {stage.name} of {self.path}; "
            "the lost blocks must be computed again, and so must all that was made from them"
        )

    def _delete_other_stages(self, kept_keys: list[str]) -> None:
        others = [folder for folder in self.folder.stages.glob("*") if folder.name not in kept_keys]
        # They are marked first, so that after a kill no half-deleted stage passes for prepared.
        for folder in others:
            (folder / _PREPARED_FILE).unlink(missing_ok=True)
        self.ledger.keep_only(kept_keys)
        for folder in others:
            shutil.rmtree(folder)

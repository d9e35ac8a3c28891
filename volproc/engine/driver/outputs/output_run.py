"""The driver's account of one unfinished operation."""

from __future__ import annotations

import logging
from dataclasses import replace

from volproc.engine.driver.outputs import lost_blocks
from volproc.engine.driver.outputs.folder_run import PREPARED_FILE, FolderRun
from volproc.engine.driver.outputs.stage_run import StageRun
from volproc.engine.errors import RunStopped, is_fault_of_image
from volproc.engine.planning.dag import check_limits
from volproc.engine.planning.resume import Decision, with_recipe
from volproc.engine.reports import StageReport, report_without_ledger, stage_report
from volproc.errors import StaleOutput, VolprocError
from volproc.graph import run_state
from volproc.graph.image_by_image import ImageByImage
from volproc.graph.lineage import files
from volproc.ledger import FAILED
from volproc.storage.collections.shared_file import SharedFile
from volproc.storage.manifest import InputFiles, Manifest, new_token
from volproc.storage.output import FileOutput
from volproc.text import counted

log = logging.getLogger("volproc")


class OutputRun:
    """Takes the outputs of one operation from a `Decision` to their completion."""

    def __init__(self, decision: Decision, folder_run: FolderRun) -> None:
        self._decision = decision
        self.operation = decision.operation
        self.path = decision.operation.path
        self.folder_run = folder_run
        self.folder = folder_run.folder
        self.ledger = folder_run.ledger
        self.manifest = decision.manifest
        self.stages = decision.stages
        self.stage_runs: list[StageRun] = []  # empty until the shape of the outputs is known
        self.error: str | None = None  # why an image of a collection could not be finished
        self._last_reports: list[StageReport] | None = None  # from when its ledger was closed

    @property
    def is_closed(self) -> bool:
        return self._last_reports is not None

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
        if not self.manifest.complete and not files.are_settled(self.operation, self.manifest.input_files):
            self.store_input_files(self._with_input_files().input_files)

    def store_input_files(self, input_files: InputFiles) -> None:
        if input_files != self.manifest.input_files:
            self._store(replace(self.manifest, input_files=input_files))

    def require_intact(self) -> None:
        """Stop the run if an unfinished output or its ledger has been deleted or replaced."""
        if self.manifest.complete or self.manifest.recipe is None:
            return
        self.folder_run.require_ledger()
        for stage_run in self.stage_runs:
            if stage_run.finished:
                stage_run.stage.require_all_rows()
        if isinstance(self.operation.outputs[0], FileOutput | SharedFile):
            return  # it is written only at the end
        stored = self.operation.read_manifest(self._decision.workdir)
        if stored is None or stored.tokens != self.manifest.tokens:
            paths = " or ".join(output.path for output in self.operation.outputs)
            raise RunStopped(
                f"{paths} was moved, deleted or replaced during the run; "
                "put it back to keep its blocks, or leave its path empty to start over"
            )

    def finish(self) -> None:
        """Publish the outputs and mark them complete. If that fails for one image, the others go on."""
        try:
            self._finish()
        except VolprocError as error:
            if self.operation.image is None or not is_fault_of_image(error):
                raise
            self.error = str(error)
        for stage in self.stages:
            stage.close_readers()

    def reports(self) -> list[StageReport]:
        """Return how far each stage is."""
        if self._last_reports is not None:
            return self._last_reports
        path = self.folder_run.path
        if self.manifest.complete:
            return [report_without_ledger(path, each.summary(), each.done) for each in self.stage_runs]
        return [stage_report(path, each.summary(), self.ledger) for each in self.stage_runs]

    def close(self) -> None:
        """Note all that is needed of the ledger, which is about to be closed."""
        self._last_reports = self.reports()

    def _finish(self) -> None:
        inputs = list(self.operation.inputs.values())
        if isinstance(self.operation, ImageByImage):  # it may do without some images
            finished = [stage_run.stage for stage_run in self.stage_runs if stage_run.finished]
            inputs = [result for stage in finished for result in self.operation.inputs_of(stage)]
        changed = next((result for result in dict.fromkeys(inputs) if result.changed()), None)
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
        self.folder_run.write_summary(self.manifest, [vars(each.summary()) for each in self.stage_runs])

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
        self.folder_run.delete_stages(self._decision.stored, [each.stage.key for each in resumed])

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
            if self._can_resume(stage_run, resumed):
                stage_run.start_counting()
                resumed.append(stage_run)
            elif not isinstance(self.operation, ImageByImage):
                break
        return resumed

    def _can_resume(self, stage_run: StageRun, resumed: list[StageRun]) -> bool:
        # What a stage left is of use only if all that it was made from is there too.
        needed = [] if isinstance(self.operation, ImageByImage) else resumed
        follows_previous = bool(needed) and stage_run.stage.follows is needed[-1].stage
        could_start = follows_previous or all(before.finished for before in needed)
        if not could_start or not stage_run.was_prepared_before():
            return False
        if lost_blocks.worth_searching(stage_run.stage) and (loss := self._void_lost_blocks(stage_run)):
            log.warning("%s", loss)
        return stage_run.was_prepared_before()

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
            (void.stage.folder / PREPARED_FILE).unlink(missing_ok=True)
        self.ledger.forget(stage.key, lost)

        loss = f"chunks of {counted(len(lost), 'finished block')} are"
        if missing_array:
            loss = f"the array {missing_array} is"
        return (
            f"{loss} gone from stage {stage.name} of {self.path}; "
            "the lost blocks must be computed again, and so must all that was made from them"
        )

"""Having the workers take the digests of the inputs that are too large for the driver to read."""

from __future__ import annotations

import hashlib
import shutil
from collections.abc import Iterable

from volproc.engine.driver.outputs.output_run import OutputRun
from volproc.engine.driver.outputs.stage_run import StageRun
from volproc.engine.workfolder.digest_stage import PREFIX, DigestStage, write_lists
from volproc.graph.lineage import files
from volproc.storage.fs.file_state import FileState, Listing, pieces


class InputDigests:
    """Runs one `DigestStage` at a time, for all outputs that wait for digests."""

    def __init__(self) -> None:
        self._stage_run: StageRun | None = None
        self._states: dict[str, FileState] = {}  # of the inputs that the stage reads, by key
        self._tried: set[str] = set()  # the keys of all inputs that such a stage has had

    def collect(self) -> None:
        """If the stage has ended, make its digests known to the run, and delete its lists."""
        stage_run = self._stage_run
        if stage_run is None or not (stage_run.finished or stage_run.given_up):
            return
        stage = stage_run.stage
        assert isinstance(stage, DigestStage)
        if stage_run.finished:
            for key, digests in stage.digests().items():
                files.remember_contents(self._states[key].with_contents(digests))
        self._tried.update(self._states)
        self._stage_run = None
        shutil.rmtree(stage.folder)

    def are_awaited_by(self, output_run: OutputRun) -> bool:
        """Return whether the output has an input whose files are still to be read."""
        return bool(self._unread(output_run))

    def stage_run(self, output_runs: Iterable[OutputRun]) -> StageRun | None:
        """Return the unfinished stage, or else a new one if any output waits for digests."""
        if self._stage_run is not None:
            return self._stage_run
        waiting = [output_run for output_run in output_runs if self.are_awaited_by(output_run)]
        if not waiting:
            return None
        unread = {key: found for output_run in waiting for key, found in self._unread(output_run).items()}
        self._states = {key: state for key, (state, _) in unread.items()}
        host = waiting[0]

        # The key depends only on the files, so a later run finds the blocks that this one has finished.
        stage_key = PREFIX + hashlib.sha256("".join(unread).encode()).hexdigest()[:16]
        all_pieces = ((key, piece) for key, (_, listing) in unread.items() for piece in pieces(listing))
        write_lists(stage_key, host.folder, all_pieces)
        stage = DigestStage(stage_key, host.folder, host.ledger)
        host.ledger.forget_unfinished(stage_key)
        # The run is sure to have workers for this stage of the output, whereas it may have no CPU workers.
        stage.needs = host.stages[-1].needs
        stage.prefers_gpu = host.stages[-1].prefers_gpu
        self._stage_run = StageRun(host, stage)
        self._stage_run.start_counting()
        return self._stage_run

    def _unread(self, output_run: OutputRun) -> dict[str, tuple[FileState, Listing]]:
        if output_run.manifest.complete:
            return {}
        unread = files.unread(output_run.operation, output_run.manifest.input_files)
        return {state.key: (state, listing) for state, listing in unread if state.key not in self._tried}

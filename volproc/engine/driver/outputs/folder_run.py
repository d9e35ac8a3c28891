"""A work folder that this run has claimed. It serves one operation, or all images of a collection."""

from __future__ import annotations

import shutil
from collections.abc import Iterable
from typing import Any

from volproc.engine.workfolder import digest_stage, ledgers
from volproc.engine.workfolder.folder import WorkFolder
from volproc.ledger import Ledger
from volproc.storage.manifest import Manifest

PREPARED_FILE = "ready"  # a stage's folder holds a file of this name once the stage is prepared


class FolderRun:
    """The open ledger of a work folder, its summary and the folders of its stages.

    The caller holds the folder's lock, and has fenced off the workers of earlier runs. `path` is the output
    or collection that the folder belongs to.
    """

    def __init__(self, folder: WorkFolder, ledger: Ledger, path: str, *, is_shared: bool) -> None:
        self.folder = folder
        self.ledger = ledger
        self.path = path
        self.is_shared = is_shared
        self._marker = ledger.marker()
        # For a collection: the stages of each image by the id of its output, and whether they are stored.
        self._summaries = folder.summaries() if is_shared else {}
        self._summaries_are_stored = True

    def require_ledger(self) -> None:
        """Stop the run if the ledger has been deleted or replaced."""
        ledgers.require_marker(self.folder, self.ledger, self._marker, self.path)

    def write_summary(self, manifest: Manifest, stages: list[dict[str, Any]]) -> None:
        """Store what `volproc status` needs to know of an output. A collection waits for `flush`."""
        if self.is_shared:
            self._summaries[manifest.id] = stages
            self._summaries_are_stored = False
        else:
            self.folder.write("summary", id=manifest.id, edition=manifest.edition, stages=stages)

    def flush(self) -> None:
        if not self._summaries_are_stored:
            self.folder.write("summary", id=None, images=self._summaries)
            self._summaries_are_stored = True

    def delete_stages(self, earlier: Manifest | None, kept_keys: list[str]) -> None:
        """Delete the rows and folders of an output's stages, except for those with `kept_keys`.

        In a shared folder, the output's stages are those of its `earlier` manifest.
        """
        if not self.is_shared:
            digests_begun = [folder.name for folder in self.folder.stages.glob(f"{digest_stage.PREFIX}*")]
            stored_keys = [folder.name for folder in self.folder.stages.glob("*")]
            void_keys = set(stored_keys).difference(kept_keys, digests_begun)
            self._mark_unprepared(void_keys)
            self.ledger.keep_only([*kept_keys, *digests_begun])
        else:
            earlier_keys = [] if earlier is None else map(earlier.stage_key, earlier.tokens)
            void_keys = set(earlier_keys).difference(kept_keys)
            self._mark_unprepared(void_keys)
            self.ledger.forget_stages(list(void_keys))
        for key in void_keys:
            if (self.folder.stages / key).exists():
                shutil.rmtree(self.folder.stages / key)

    def _mark_unprepared(self, keys: Iterable[str]) -> None:
        """This comes first, so that after a kill no half-deleted stage passes for prepared."""
        for key in keys:
            (self.folder.stages / key / PREPARED_FILE).unlink(missing_ok=True)

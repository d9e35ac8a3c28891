"""The base of the operations that run a model on a volume."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from volproc.ops.segment.segmenter import Segmenter
from volproc.ops.segment.shared_statistics import share_statistics, use_statistics
from volproc.ops.volume_operation import VolumeOperation
from volproc.storage.options import Storage


class ModelOperation(VolumeOperation):
    """An operation whose inputs are those of a `Segmenter`. In a collection, all may share statistics."""

    def __init__(self, segmenter: Segmenter, out: str | os.PathLike[str], storage: Storage | None) -> None:
        super().__init__(out, storage, segmenter.inputs())
        self.segmenter = segmenter

    def link_images(self, operations: Mapping[str, Any]) -> None:
        share_statistics(operations)

    def take_place_of(self, other: Any) -> None:
        super().take_place_of(other)
        use_statistics(self, other.segmenter.shared)

    def preflight(self) -> None:
        self.segmenter.model.preflight()

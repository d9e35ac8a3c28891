"""The output of an operation that leaves it to the user's code to store the results."""

from __future__ import annotations

import os
from collections.abc import Sequence

from volproc.errors import InputError
from volproc.storage.zarr_n5.image_output import ImageOutput


class RunRecord(ImageOutput):
    """A Zarr group that holds only the manifest of an `operation`. Replacing it deletes nothing."""

    def __init__(self, out: str | os.PathLike[str], operation: str) -> None:
        super().__init__(out)
        self._operation = operation

    def check(self, inputs: Sequence[str]) -> None:
        # It is an easy mistake to name the array that the user's code fills.
        manifest = self.read_manifest()
        is_record = manifest is not None and manifest.operation == self._operation
        if self.exists() and not is_record:
            raise InputError(
                f"{self.path} holds other data; {self._operation} needs a new folder for its record, "
                "apart from the arrays that are written"
            )
        super().check(inputs)

    def replaced_paths(self) -> list[str]:
        return []

    def obstacles(self) -> list[str]:
        return []

    def unpublish(self) -> None:
        return None

    def delete(self, workdir: str | None = None) -> None:
        return None

"""The interface of every reader."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from volproc.storage.meta import Meta

Index = tuple[slice, ...]


class Source(ABC):
    """One level of a volume. It can be pickled, and read from several threads at once."""

    meta: Meta
    path: str | None  # absolute path or URL of the image; None for an object in memory
    other_stores: Sequence[str] = ()  # which a lazy array reads besides `path`
    level: int = 0  # its place among the image's levels

    @abstractmethod
    def read(self, index: Index) -> NDArray[Any]:
        """A new C-ordered array. `index` has one slice for each axis, in bounds and with step 1."""

    @abstractmethod
    def identity(self) -> str:
        """A digest of this level's content as it is now, from a bounded sample. The path is not in it."""

    def record(self) -> dict[str, Any] | None:
        """If volproc wrote this level, the record that it stored with it, as it is now."""
        return None

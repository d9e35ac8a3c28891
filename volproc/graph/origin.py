"""Inputs, and what stands for them in a recipe."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from volproc.storage.meta import Meta
from volproc.storage.reader import Reader

_SAMPLED: ContextVar[set[tuple[Stored, int]] | None] = ContextVar("sampled", default=None)


@contextmanager
def sampling_once() -> Iterator[None]:
    """For a run: each input is read for its identity once, however many recipes ask."""
    token = _SAMPLED.set(set())
    try:
        yield
    finally:
        _SAMPLED.reset(token)


class Stored:
    """The levels of an input."""

    operation = None

    def __init__(self, sources: Sequence[Reader]) -> None:
        self._sources = sources
        self.path = sources[0].path
        self._seen: dict[int, dict[str, Any]] = {}

    def levels(self) -> Sequence[Meta]:
        return [source.meta for source in self._sources]

    def open(self, level: int) -> Reader:
        return self._sources[level]

    def identity(self, level: int) -> dict[str, Any]:
        sampled = _SAMPLED.get()
        if sampled is None or (self, level) not in sampled:
            self._seen[level] = self._identity(level)
        if sampled is not None:
            sampled.add((self, level))
        return dict(self._seen[level])

    def changed(self) -> bool:
        """Whether a level differs from when its identity was last taken."""
        return self.path is not None and any(self._identity(n) != seen for n, seen in self._seen.items())

    def _identity(self, level: int) -> dict[str, Any]:
        source = self._sources[level]
        if (stored := source.manifest()) is not None:
            order = source.stored_axes
            read_as = {} if order == source.meta.axes else {"read as": order}
            return stored.identity() | {"level": source.level, **read_as}
        meta = source.meta
        return {
            "shape": meta.shape,
            "dtype": meta.dtype.name,
            "axes": meta.axes,
            "voxel_size": meta.voxel_size,
            "translation": meta.translation,
            "unit": meta.unit,
            "content": source.identity(),
        }

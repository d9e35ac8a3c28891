"""Where a stage keeps the fragments of its blocks, for the stages that merge them."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc.algorithms.boxes import Box
from volproc.algorithms.labels import Runs
from volproc.algorithms.segmentation.fragments import Columns, compact, fragments
from volproc.errors import VolprocError
from volproc.graph.block import Block
from volproc.graph.grid import Grid
from volproc.graph.stage import Stage
from volproc.ledger import BlockRecord
from volproc.ledger.records import decode, encode
from volproc.ops.segment.slabs import (
    Direction,
    directions,
    neighbour,
    opposite,
    part_within,
    shared_box,
    side_name,
)
from volproc.storage.fs.atomic import write_bytes

_FILES_PER_FOLDER = 1000  # huge folders are slow on shared disks


@dataclass(frozen=True)
class FragmentStore:
    """The fragments that a stage found, kept in that stage's folder and block records.

    Any stage that labels blocks with a halo can fill a store. Its block function calls `write`, and returns
    the result. A block numbers its fragments from 1. If it has any, it stores:

    - In its record, a table with a row for each fragment: the `size`, `box` and `first` voxel (as a raveled
      index) of its part in the core, the number of voxels `seen` of it in core and halo, and whether the
      halo's end `cut` it off. `sides` names the block's slabs.
    - In the folder "fragments", the labels of its core, run-length encoded.
    - In the folder "slabs", its labels on each slab on which it saw a fragment.
    - In the folder "edges", if the stage calls `write_edges`, a table of the edges from its fragments.

    A slab reaches `overlap_width` from the face along all axes, so diagonal neighbours are linked through the
    blocks between them. They get a slab of their own only if the mask may leave such a block out.
    """

    stage: Stage
    overlap_width: tuple[int, ...]
    diagonal_width: tuple[int, ...]  # how far a diagonal slab reaches from the shared edge or corner

    @property
    def grid(self) -> Grid:
        """The grid of the blocks."""
        return self.stage.grid

    def write(
        self, block: Block, labels: NDArray[Any], inside: NDArray[np.bool_] | None, *, diagonals: bool = True
    ) -> BlockRecord | None:
        """Store the fragments of a block, and return the block's record.

        `labels` and the mask `inside` cover the block with its halo. Without `diagonals`, the block stores no
        slabs for diagonal neighbours.
        """
        crop = block.crop
        here = (0,) * len(crop)
        compared = part_within(shared_box(self.grid, block.index, here, self.overlap_width), crop)
        found = fragments(labels, block.core, compared, inside)
        if found is None:
            return None
        unmasked, seen, count = found
        slabs = self._cut_slabs(block.index, crop, unmasked, inside if diagonals else None)
        if slabs:
            block.defer(partial(_write_arrays, self._path("slabs", block.index), slabs))
        return self.write_without_slabs(block, seen.cropped(block.core), count) | {
            "sides": list(slabs),
            "cut": self._cut_off_by_halo(block, seen.boxes(count)[1:]),
            "seen": compact(seen.sizes(count)[1:]),
        }

    def write_without_slabs(self, block: Block, core: Runs, count: int) -> dict[str, Any]:
        """Store the `count` fragments of a block's core. Return their record, as if none reached on."""
        sizes = compact(core.sizes(count)[1:])
        if sizes.any():
            block.defer(partial(self.write_core, block.index, *core.stretches()))
        return {
            "sides": [],
            "cut": np.zeros(count, bool),
            "size": sizes,
            "seen": sizes,
            "first": compact(core.first_voxels(count)[1:]),
            "box": compact(core.boxes(count)[1:]),
        }

    def write_core(self, index: int, values: NDArray[Any], repeats: NDArray[Any]) -> None:
        """Store the labels of a block's core, which are `values.repeat(repeats)` when raveled."""
        _write_arrays(self._path("fragments", index), {"values": values, "repeats": repeats})

    def read_core(self, index: int) -> tuple[NDArray[Any], NDArray[Any]]:
        """Return the `values` and `repeats` of a block's core."""
        values, repeats = _read_arrays(self._path("fragments", index), "values", "repeats")
        return values, repeats

    def fragments_at(self, index: int, voxels: NDArray[Any]) -> NDArray[Any]:
        """Return a block's fragment at each of `voxels`, which has a row for each axis of the volume."""
        roi = self.grid.roi(index)
        raveled = np.ravel_multi_index(tuple(voxels - np.array(roi.begin)[:, None]), roi.shape)
        values, repeats = self.read_core(index)
        return values[np.searchsorted(np.cumsum(repeats, dtype=np.int64), raveled, side="right")]

    def write_edges(self, index: int, edges: Columns) -> None:
        """Store a table of the edges from a block's fragments, whose other ends are not yet looked up."""
        _write_arrays(self._path("edges", index), edges)

    def read_edges(self, index: int) -> Columns:
        """Return the columns "a", "end" and "weight" of the table that `write_edges` has stored."""
        names = ("a", "end", "weight")
        return dict(zip(names, _read_arrays(self._path("edges", index), *names), strict=True))

    def read_slab(self, index: int, direction: Direction) -> NDArray[Any]:
        """Return a block's labels on the slab that it shares with its neighbour in `direction`."""
        (slab,) = _read_arrays(self._path("slabs", index), side_name(direction))
        return slab

    def face_in_slab(self, index: int, direction: Direction) -> Box:
        """Return the part of a slab that lies within one voxel of both blocks."""
        face = shared_box(self.grid, index, direction, (1,) * len(direction))
        return part_within(face, self._slab_box(index, direction))

    def later_neighbours(self, index: int) -> Iterator[tuple[Direction, int]]:
        """Yield the direction and index of each later block that may share an object with this block."""

        @cache
        def stored_sides(direction: Direction) -> list[str] | None:
            """Return the names of that block's slabs, or None if it has no fragments."""
            other = neighbour(self.grid, index, direction)
            record = None if other is None else self.stage.record(other)
            return None if record is None else record["sides"]

        here = (0,) * len(self.grid.shape)
        own_sides = stored_sides(here) or []
        for direction, between in directions(len(here)).items():
            if direction < here or side_name(direction) not in own_sides:
                continue
            # A block sees only part of the blocks between, so it may have stored a diagonal slab in vain.
            if between and all(stored_sides(each) is not None for each in between):
                continue
            if side_name(opposite(direction)) in (stored_sides(direction) or []):
                other = neighbour(self.grid, index, direction)
                assert other is not None
                yield direction, other

    def _cut_slabs(
        self, index: int, crop: Box, labels: Runs, inside: NDArray[np.bool_] | None
    ) -> dict[str, NDArray[Any]]:
        """Return a block's slabs that are not empty, by the name of their side."""
        here = (0,) * len(crop)

        @cache
        def may_be_masked_out(direction: Direction) -> bool:
            if inside is None:
                return False
            other = neighbour(self.grid, index, direction)
            if other is None:
                return False
            other_core = shared_box(self.grid, other, here, width=here)
            return not inside[part_within(other_core, crop)].any()

        slabs = {}
        for direction, between in directions(len(crop)).items():
            is_needed = not between or any(map(may_be_masked_out, between))
            if is_needed and neighbour(self.grid, index, direction) is not None:
                slab = labels.cropped(part_within(self._slab_box(index, direction), crop))
                if len(slab.labels) > 0:
                    slabs[side_name(direction)] = slab.to_array()
        return slabs

    def _slab_box(self, index: int, direction: Direction) -> Box:
        """Return where a slab lies in the volume."""
        is_diagonal = bool(directions(len(direction))[direction])
        width = self.diagonal_width if is_diagonal else self.overlap_width
        return shared_box(self.grid, index, direction, width)

    def _cut_off_by_halo(self, block: Block, boxes: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Return which fragments reach the end of the halo, at a place where the volume continues."""
        begin = np.array(block.read_roi.begin)
        end = np.array(block.read_roi.end)
        at_begin = (boxes[:, 0] == 0) & (begin > 0)
        at_end = (boxes[:, 1] == end - begin) & (end < self.grid.shape)
        return (at_begin | at_end).any(axis=1)

    def _path(self, folder: str, index: int) -> Path:
        return self.stage.folder / folder / str(index // _FILES_PER_FOLDER) / str(index)


def _write_arrays(path: Path, arrays: Mapping[str, NDArray[Any]]) -> None:
    """Write counts or floats to one file, in the format of a block record. Each array is compressed."""
    content: dict[str, Any] = {"layout": {}}
    for name, array in arrays.items():
        narrow = array if array.dtype.kind == "f" else compact(array)
        content["layout"][name] = narrow.dtype.str, narrow.shape
        content[name] = np.frombuffer(zlib.compress(narrow.tobytes(), level=1), np.uint8)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_bytes(path, encode(content))


def _read_arrays(path: Path, *names: str) -> list[NDArray[Any]]:
    """Return the named arrays of a file from `_write_arrays`. The others are not decompressed."""
    try:
        content = decode(path.read_bytes())
        parts = [(zlib.decompress(content[name]), content["layout"][name]) for name in names]
    except (FileNotFoundError, KeyError, ValueError, struct.error, zlib.error) as error:
        raise VolprocError(f"{path} is missing or damaged; start again with overwrite=True") from error
    return [np.frombuffer(data, dtype).reshape(shape) for data, (dtype, shape) in parts]

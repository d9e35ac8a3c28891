"""The stages that make coarser levels.

A block reads its part of one level, and writes its part of the next few from memory. The next stage goes
on from the coarsest of them. Each level is made from the one before it as that is stored, rounding
included, so neither the blocks nor the division into stages can show.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc.algorithms.boxes import Box, roi_of
from volproc.algorithms.resampling.resampler import PIECE_VOXELS, Read, Resampler
from volproc.algorithms.resampling.taps import Taps
from volproc.graph.block import Block
from volproc.graph.grid import Grid, default_block
from volproc.graph.origin import Origin
from volproc.graph.stage import BlockFunction, Stage
from volproc.graph.volume import Volume
from volproc.ops.pyramid.levels import Step
from volproc.ops.pyramid.windows import reduce_windows
from volproc.ops.resample.methods import box_reader
from volproc.storage.meta import Meta

BLOCK_BYTES = 2**26  # of the level that a block reads
_ONE_PASS_BYTES = 2**28  # worth holding, to make level 1 without reading level 0 again
_SMALLEST_CHUNK = 64**3
_LEAST_VOXELS = 2**22  # that a block reads; small chunks would otherwise make many small blocks


@dataclass(frozen=True)
class _Pass:
    """The levels from `first` on that one stage writes, with the size of a block in each."""

    first: int
    blocks: tuple[tuple[int, ...], ...]


class PyramidPasses:
    """The levels from `base` on, shared out among stages.

    Given a block for `copying`, the first stage writes the base too, in multiples of that block.
    """

    def __init__(
        self,
        base: Meta,
        steps: Sequence[Step],
        method: str,
        *,
        copying: tuple[int, ...] | None = None,
        fixed: bool = False,
    ) -> None:
        self.levels = [base, *(step.meta for step in steps)]
        self.steps, self.method, self._fixed = list(steps), method, fixed
        self._passes: list[_Pass] = []
        level = 0 if copying else 1
        while level < len(self.levels):
            block = copying if copying and not level else _piece(self.levels[level])
            self._passes.append(self._pass_from(level, block))
            level += len(self._passes[-1].blocks)

    def stages(self, origin: Origin, source: Volume, offset: int = 0) -> list[Stage]:
        """The first stage reads `source`. The base is level `offset` of `origin`."""
        stages: list[Stage] = []
        for part in self._passes:
            outputs = [Volume(origin, offset + part.first + i) for i in range(len(part.blocks))]
            stages.append(_Levels(self, part, source, outputs, opens=not stages))
            source = Volume(origin, outputs[-1].level)
        return stages

    def bytes_read(self, first: int, last: int, block: Sequence[int]) -> int:
        """By a block of level `first` that also makes the levels up to `last`."""
        read = self.levels[max(first - 1, 0)]
        extent = np.multiply(block, self.steps[first - 1].factors if first else 1)
        if self.method == "gaussian" and last:
            extent = extent + 2 * np.prod([s.factors for s in self.steps[max(first - 1, 0) : last]], axis=0)
        return int(np.minimum(extent, read.spatial_shape).prod()) * read.n_channels * read.dtype.itemsize

    def _pass_from(self, first: int, block: tuple[int, ...]) -> _Pass:
        last = first
        while last + 1 < len(self.levels) and all(
            self.steps[level].tiles(self.levels[level]) for level in range(max(first - 1, 0), last + 1)
        ):
            room = BLOCK_BYTES if last else _ONE_PASS_BYTES
            options = [
                (meta, self._widened(block, first, last + 1, meta)) for meta in self._options(last + 1)
            ]
            costs = [self.bytes_read(first, last + 1, wider) for _, wider in options]
            if min(costs) > room:
                break
            last += 1
            self.levels[last], block = options[0 if costs[0] <= BLOCK_BYTES else int(np.argmin(costs))]
        voxels = _LEAST_VOXELS / math.prod(self.steps[first - 1].factors if first else ())
        block = default_block(self.levels[first], None, block, int(voxels / self.levels[first].n_channels))
        blocks = [block]
        for step in self.steps[first:last]:
            blocks.append(tuple(-(-n // int(f)) for n, f in zip(blocks[-1], step.factors, strict=True)))
        return _Pass(first, tuple(blocks))

    def _options(self, level: int) -> list[Meta]:
        """The level as it is, and with smaller chunks if it may have them."""
        meta = self.levels[level]
        if self._fixed or meta.shards or level == len(self.levels) - 1:
            return [meta]
        halved = tuple(n // 2 if n % 2 == 0 else n for n in _piece(meta))
        return [meta, replace(meta, chunks=halved)] if math.prod(halved) >= _SMALLEST_CHUNK else [meta]

    def _widened(self, block: tuple[int, ...], first: int, level: int, meta: Meta) -> tuple[int, ...]:
        """The least multiple of a block of level `first` that covers whole chunks of `meta` too."""
        factors = [math.prod(int(s.factors[a]) for s in self.steps[first:level]) for a in range(len(block))]
        spans = zip(block, _piece(meta), factors, self.levels[first].spatial_shape, strict=True)
        return tuple(n if b >= n else min(math.lcm(b, piece * f), n) for b, piece, f, n in spans)


def _piece(meta: Meta) -> tuple[int, ...]:
    return tuple(map(min, meta.shards or meta.chunks or meta.spatial_shape, meta.spatial_shape))


class _Levels(Stage):
    reuses_arrays = False

    def __init__(
        self, cascade: PyramidPasses, part: _Pass, source: Volume, outputs: list[Volume], *, opens: bool
    ) -> None:
        self.cascade, self.first, self.blocks, self.source = cascade, part.first, part.blocks, source
        self.last = part.first + len(part.blocks) - 1
        self.reads_anywhere = self.first > 0 or cascade.method == "gaussian"
        low, high = outputs[0].level, outputs[-1].level
        super().__init__(
            name=f"level {low}" if low == high else f"levels {low}-{high}",
            inputs=[source] if opens else [],
            outputs=outputs,
            grid=Grid.over(cascade.levels[self.first], self.blocks[0]),
        )

    @property
    def steps(self) -> list[Step]:
        return self.cascade.steps[max(self.first - 1, 0) : self.last]

    def recipe(self) -> dict[str, Any]:
        if not self.inputs:
            return {}
        # Redoing any stage deletes all coarser levels, so the first stage answers for all that may change.
        steps, levels = self.cascade.steps, self.cascade.levels[1:]
        return {
            "method": self.cascade.method,
            "factors": [[int(f) if f == int(f) else f for f in step.factors] for step in steps],
            "levels": [
                {"shape": m.shape, "translation": m.translation, "chunks": m.chunks, "shards": m.shards}
                for m in levels
            ],
        }

    def detail(self) -> str:
        factors = ("x".join(f"{f:.4g}" for f in step.factors) for step in self.steps)
        return f"{self.cascade.method} by {', '.join(factors)}" if self.steps else "copy"

    def memory(self) -> int:
        read, meta = self.cascade.bytes_read(self.first, self.last, self.blocks[0]), self.source.meta
        if self.first == self.last > 0:  # which reads piece by piece
            written = math.prod(self.blocks[0]) * meta.n_channels
            read = min(read, (PIECE_VOXELS + written) * meta.dtype.itemsize)
        return 3 * read

    def setup(self) -> Iterator[BlockFunction]:
        cascade, levels = self.cascade, range(self.first, self.last + 1)
        taps = {n: cascade.steps[n - 1].taps(cascade.method, cascade.levels[n - 1]) for n in levels if n}
        chunks = self.source.meta.chunks

        def cascade_block(block: Block) -> None:
            cores = self._cores(block)
            read = box_reader(block, self.source)
            for level, box in sorted(_needed(cores, taps).items()):
                if level == 0:
                    data = read(box)
                else:
                    resampler = self._resampler(level, read, chunks if level == self.first else None)
                    data = resampler([axis[span] for axis, span in zip(taps[level], box, strict=True)])
                read = partial(_part, data, box)
                block.write(self.outputs[level - self.first], read(cores[level]), roi_of(cores[level]))

        yield cascade_block

    def _cores(self, block: Block) -> dict[int, Box]:
        """What the block writes of each level. One that drops an odd edge may leave it nothing."""
        cell, cores = self.grid.cell(block.index)[1:], {}
        for level, size in enumerate(self.blocks, self.first):
            spans = zip(cell, size, self.cascade.levels[level].spatial_shape, strict=True)
            core = tuple(slice(c * b, min((c + 1) * b, n)) for c, b, n in spans)
            if all(span.start < span.stop for span in core):
                cores[level] = core
        return cores

    def _resampler(self, level: int, read: Read, chunks: Sequence[int] | None) -> Resampler:
        step, method, shortcut = self.cascade.steps[level - 1], self.cascade.method, None
        meta, finer = step.meta, self.cascade.levels[level - 1]
        # tensorstore spares each worker the loading of numba, but would let NaNs spread.
        if meta.dtype.kind != "f" and method not in ("nearest", "gaussian") and step.tiles(finer):
            shortcut = partial(reduce_windows, factors=[int(f) for f in step.factors], method=method)
        return Resampler(read, method, meta.dtype, channels=meta.n_channels, chunks=chunks, shortcut=shortcut)


def _needed(cores: dict[int, Box], taps: dict[int, list[Taps]]) -> dict[int, Box]:
    """What a block computes of each level: its core, and the halo that the levels after it take."""
    needed = dict(cores)
    for level in sorted(cores, reverse=True)[:-1]:
        taken = [axis[span].span for axis, span in zip(taps[level], needed[level], strict=True)]
        pairs = zip(taken, cores[level - 1], strict=True)
        needed[level - 1] = tuple(slice(min(a.start, b.start), max(a.stop, b.stop)) for a, b in pairs)
    return needed


def _part(data: NDArray[Any], held: Box, wanted: Box) -> NDArray[Any]:
    spans = zip(wanted, held, strict=True)
    return data[(..., *(slice(w.start - h.start, w.stop - h.start) for w, h in spans))]

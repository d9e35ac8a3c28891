"""Put a volume onto another grid."""

from __future__ import annotations

import functools
import math
import numbers
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc import checks
from volproc.algorithms.boxes import box_of
from volproc.algorithms.casting import cast_exactly
from volproc.algorithms.resampling.resampler import AVERAGING, PIECE_VOXELS, Resampler
from volproc.errors import InputError, VolprocError
from volproc.graph.block import Block
from volproc.graph.grid import Grid, default_block
from volproc.graph.stage import BlockFunction, Stage
from volproc.graph.volume import Volume, open
from volproc.ledger import BlockRecord
from volproc.ops.resample.methods import box_reader, guess_notes, refuse_averaged_labels
from volproc.ops.resample.target_grid import Placement, Target
from volproc.ops.volume_operation import VolumeOperation
from volproc.storage.meta import Meta
from volproc.storage.options import Storage

METHODS = ("nearest", "linear", "mean", "mode")
_SMALLEST_BLOCK = 32**3


def resample(
    source: Any,
    out: str | os.PathLike[str],
    *,
    like: Any = None,
    voxel_size: float | Sequence[float] | None = None,
    shape: checks.PerAxis | None = None,
    translation: float | Sequence[float] | None = None,
    method: str | None = None,
    threshold: float | None = None,
    fill: float = 0,
    align: str | None = None,
    storage: Storage | None = None,
) -> Volume:
    """Put `source` onto another grid. Of its levels, the coarsest that is fine enough is read.

    Parameters
    ----------
    like
        A volume whose grid is the target. Its voxels are not read.
    voxel_size, shape, translation
        Or the target in numbers, in the source's unit. `translation` is the centre of voxel 0.
        With only `voxel_size` or only `shape`, it covers the source.
    method
        "nearest" (default for labels), "linear" (default for images), "mean" or "mode".
        The last two weigh source voxels by the part of them that a target voxel covers.
    threshold
        Store 1 where the interpolated value is above it, and 0 elsewhere, as uint8.
    fill
        The value outside the source.
    align
        "physical" (default), or "center" to pad or crop about the centre without scaling.
    """
    source = open(source)
    target = Target.checked(
        source, None if like is None else open(like), voxel_size, shape, translation, align
    )
    if method is not None:
        checks.one_of("method", method, METHODS)
        if threshold is None and not target.centred:  # a mask may be interpolated, since no id is stored
            refuse_averaged_labels(source, method)
    threshold = None if threshold is None else checks.real("threshold", threshold)
    dtype = source.dtype if threshold is None else np.dtype(np.uint8)
    options = _Options(target, method, threshold, _checked_fill(fill, dtype))
    return _Resample(source, out, storage, options).result()


def _checked_fill(fill: Any, dtype: np.dtype[Any]) -> np.generic:
    try:
        if isinstance(fill, numbers.Real | np.bool_):
            return cast_exactly(np.array([fill]), dtype)[0]
    except VolprocError:
        pass
    raise InputError(f"fill must be a number that the output's {dtype} can hold, not {fill!r}")


@dataclass(frozen=True)
class _Options:
    target: Target
    method: str | None
    threshold: float | None
    fill: np.generic


class _Resample(VolumeOperation):
    name = "resample"

    def __init__(
        self, source: Volume, out: str | os.PathLike[str], storage: Storage | None, options: _Options
    ) -> None:
        super().__init__(out, storage, {"source": source, "like": options.target.like})
        self.source, self.options = source, options
        default = "nearest" if source.is_labels else "linear"
        self.method = "nearest" if options.target.centred else options.method or default
        stored = self.output.read_manifest()
        self._before = ((stored and stored.recipe) or {}).get("resample", {})

    def placement(self) -> Placement:
        """Levels that the source has gained since the output was begun do not make it stale."""
        placement = Placement(self.source, self.options.target, self.method)
        if self._before.get("voxel_size") != list(placement.grid.voxel_size):
            return placement
        return Placement(self.source, self.options.target, self.method, self._before["level"])

    def layout(self, placement: Placement) -> tuple[Meta, Grid]:
        """The output, and its blocks."""
        meta, read = replace(placement.grid, chunks=None, shards=None), placement.level.meta
        if self.options.threshold is not None:
            meta = replace(meta, dtype=np.dtype(np.uint8), labels=True, channels=None)
        elif self.method in AVERAGING and meta.is_labels:
            meta = replace(meta, labels=False)
        widths = placement.widths(read)
        if read.chunks and 1 in read.chunks:  # stored in planes, which cubic blocks would decode many times
            meta = replace(meta, chunks=tuple(map(int, np.ceil(read.chunks / widths))))
        # Large blocks, because the chunks that they read are not aligned with them.
        voxels = PIECE_VOXELS / max(math.prod(widths), 1) / meta.n_channels
        block = default_block(meta, None, self.output.step(meta), max(int(voxels), _SMALLEST_BLOCK))
        return self.output.fit(meta, block), Grid.over(meta, block)

    def levels(self) -> list[Meta]:
        return [self.layout(self.placement())[0]]

    def stages(self) -> list[Stage]:
        return [_Sample(self)]

    def notes(self) -> list[str]:
        options, notes = self.options, super().notes()
        if options.target.centred:
            return [*notes, "align='center' pads or crops, and scales nothing, whatever the voxel sizes"]
        used, best = (
            self.placement().level.level,
            Placement(self.source, options.target, self.method).level.level,
        )
        if used != best:
            notes.append(
                f"{self.path} goes on reading level {used} of {self.source}; delete it to use level {best}"
            )
        if options.method is None or options.threshold is None:
            notes += guess_notes(self.source, self.method, given=options.method is not None)
        return notes

    def finish(self, stages: Sequence[Stage]) -> list[str]:
        counts = [(record["met"], record["left"]) for _, record in stages[0].records()]
        findings = super().finish(stages)
        if counts:
            met, left = map(sum, zip(*counts, strict=True))
            fate = "are NaN" if self.options.threshold is None else "had no value, and are 0"
            findings.append(
                f"{met} of the voxels taken from {self.source} are NaN, and were given no weight; "
                f"{left} of the output's {fate}"
            )
        return findings


class _Sample(Stage):
    reads_anywhere, reuses_arrays = True, False

    def __init__(self, operation: _Resample) -> None:
        self.options, self.method, self.placement = operation.options, operation.method, operation.placement()
        super().__init__(
            name="resample",
            inputs=[self.placement.level],
            outputs=[operation.volume()],
            grid=operation.layout(self.placement)[1],
        )

    def recipe(self) -> dict[str, Any]:
        grid, options = self.placement.grid, self.options
        return {
            "voxel_size": grid.voxel_size,
            "translation": grid.translation,
            "unit": grid.unit,
            "level": self.placement.level.level,
            "inside": [(span.start, span.stop) for span in self.placement.inside],
            "align": "center" if options.target.centred else "physical",
            "method": self.method,
            "threshold": options.threshold,
            "fill": str(options.fill),
        }

    def detail(self) -> str:
        how = "padded or cropped" if self.options.target.centred else self.method
        level, threshold = self.placement.level.level, self.options.threshold
        return how + f", from level {level}" * bool(level) + f", above {threshold}" * (threshold is not None)

    def memory(self) -> int:
        meta = self.placement.level.meta
        written = math.prod(self.grid.block) * meta.n_channels
        read = min(written * math.prod(self.placement.widths(meta)), PIECE_VOXELS)
        return int(3 * (read + written) * meta.dtype.itemsize)

    def wanted(self) -> NDArray[np.bool_] | None:
        if self.options.fill != 0:
            return None
        wanted = np.zeros(self.grid.counts, bool)
        spans = zip(self.placement.inside, self.grid.block, strict=True)
        wanted[(..., *(slice(span.start // n, -(-span.stop // n)) for span, n in spans))] = True
        return wanted.ravel()

    def setup(self) -> Iterator[BlockFunction]:
        source, threshold, fill = self.inputs[0], self.options.threshold, self.options.fill
        meta, taps, inside = source.meta, self.placement.taps(), self.placement.inside
        unrounded = threshold is not None and self.method in AVERAGING and meta.dtype.kind != "f"
        dtype = np.dtype(float) if unrounded else meta.dtype
        resampler_for = functools.partial(Resampler, channels=meta.n_channels, chunks=meta.chunks)

        def sample(block: Block) -> BlockRecord | None:
            box, shape = box_of(block.write_roi), (meta.n_channels, *block.write_roi.shape)
            parts = [axis[_within(mine, span)] for axis, mine, span in zip(taps, box, inside, strict=True)]
            if not all(map(len, parts)):
                block.write(self.outputs[0], np.full(shape, fill))
                return None
            resampler = resampler_for(box_reader(block, source), self.method, dtype)
            values = resampler(parts)
            left = int(np.count_nonzero(np.isnan(values))) if meta.dtype.kind == "f" else 0
            if threshold is not None:
                values = (values > threshold).view(np.uint8)
            if values.shape != shape:
                padded = np.full(shape, fill)
                padded[(..., *map(_within, inside, box))] = values
                values = padded
            block.write(self.outputs[0], values)
            return {"met": resampler.nans, "left": left} if resampler.nans or left else None

        yield sample


def _within(span: slice, frame: slice) -> slice:
    """The part of `span` that lies in `frame`, counted from the start of that."""
    return slice(max(span.start - frame.start, 0), max(min(span.stop, frame.stop) - frame.start, 0))

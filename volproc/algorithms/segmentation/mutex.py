"""The mutex watershed, on a box of a volume's affinities and on a graph of fragments. mwatershed does both.

An affinity is an edge between two voxels. Its *weight* attracts if it is positive, and repels otherwise. The
watershed takes the edges from the strongest to the weakest, and joins the two ends of an attractive edge
unless a stronger one has repelled them.

Joining in advance voxels that end up together does not change that result. And of the edges between two
fragments, only the strongest has any effect. So the graph of fragments with their strongest edges gives the
labels of the whole volume, unless a block has joined voxels that the whole volume keeps apart.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc.algorithms.boxes import Box, shape_of, whole_box
from volproc.algorithms.segmentation.agglomeration import best_rows
from volproc.algorithms.segmentation.fragments import Columns
from volproc.errors import VolprocError

Steps = tuple[int, ...]  # a number of voxels along each spatial axis

# Interpolation overshoots 0 and 1 a little. Values beyond these are logits, or bytes that became floats.
_LOWEST_AFFINITY = -1
_HIGHEST_AFFINITY = 2


@dataclass(frozen=True)
class Neighbourhood:
    """The offset, bias and stride of each channel of affinities.

    As in mwatershed, an edge is used if its lower end along each axis lies at a multiple of the stride.
    """

    offsets: tuple[Steps, ...]
    bias: tuple[float, ...]
    strides: tuple[Steps, ...]

    def label(self, affinities: NDArray[Any], begin: Steps, inside: NDArray[np.bool_] | None) -> NDArray[Any]:
        """Return the labels of a box that starts at `begin` in its volume.

        Edges that leave the box or the mask `inside` are unused. A voxel that no edge attracts gets 0.
        """
        import mwatershed

        # mwatershed counts strides from the start of its array, so that is moved back to a multiple of all.
        margin = np.mod(begin, np.lcm.reduce(self.strides)).tolist()
        shape = affinities.shape[1:]
        given = tuple(slice(width, None) for width in margin)
        weights = np.zeros((len(affinities), *np.add(shape, margin)))  # a weight of 0 has no effect
        used = []
        for channel, starts, ends in self._edge_boxes(whole_box(shape), begin, shape):
            weight = self._weights(affinities, channel, starts)
            if inside is not None:
                weight *= inside[starts] & inside[ends]
            weights[channel][given][starts] = weight
            used.append(channel)
        if not used:
            return np.zeros(shape, np.uint64)

        if len(used) < len(weights):  # the box is too thin for the other offsets
            weights = weights[used]
        offsets = [self.offsets[channel] for channel in used]
        strides = [self.strides[channel] for channel in used]
        return mwatershed.agglom(weights, offsets, strides=strides)[given]

    def edges(self, affinities: NDArray[Any], fragments: NDArray[Any], core: Box, shape: Steps) -> Columns:
        """Return the edges that start in the `fragments` of the box `core`, in a volume of `shape`.

        Column "a" has the fragment, "end" the raveled index in the volume of the voxel at the other end, and
        "weight" the weight. Of the edges between two of these fragments, only the strongest is returned.
        """
        begin = tuple(part.start for part in core)
        reach = np.abs(self.offsets).max(axis=0)
        unknown = int(fragments.max()) + 1  # stands for the fragments of other blocks
        around = np.pad(fragments, np.column_stack([reach, reach]), constant_values=unknown)
        parts = []
        for channel, starts, ends in self._edge_boxes(core, (0,) * len(core), shape):
            starts_in_core = _shifted(starts, np.negative(begin))
            a = fragments[starts_in_core]
            b = around[_shifted(ends, reach - begin)]
            found = np.nonzero((a != b) & (a != 0) & (b != 0))
            end = [part.start + part.step * index for part, index in zip(ends, found, strict=True)]
            weight = self._weights(affinities, channel, starts_in_core)[found]
            parts.append((a[found], b[found], np.ravel_multi_index(end, shape), weight))
        if not parts:
            return {"a": np.empty(0, np.uint32), "end": np.empty(0, np.int64), "weight": np.empty(0)}

        a, b, end_voxels, weight = map(np.concatenate, zip(*parts, strict=True))
        within = np.flatnonzero(b != unknown)
        strongest = within[strongest_rows(a[within], b[within], weight[within])]
        rows = np.concatenate([strongest, np.flatnonzero(b == unknown)])
        return {"a": a[rows], "end": end_voxels[rows], "weight": weight[rows]}

    def _edge_boxes(self, box: Box, begin: Steps, shape: Steps) -> Iterator[tuple[int, Box, Box]]:
        """Yield each channel that has edges from `box`, with the strided boxes of their starts and ends.

        Both ends lie in an array of `shape`, which starts at `begin` in its volume.
        """
        for channel, (offset, stride) in enumerate(zip(self.offsets, self.strides, strict=True)):
            starts = []
            for part, move, step, origin, length in zip(box, offset, stride, begin, shape, strict=True):
                first = max(part.start, -move)
                first += -(origin + first + min(move, 0)) % step
                starts.append(slice(first, min(part.stop, length - move), step))
            if min(shape_of(starts)) > 0:
                yield channel, tuple(starts), _shifted(tuple(starts), offset)

    def _weights(self, affinities: NDArray[Any], channel: int, box: Box) -> NDArray[np.float64]:
        values = affinities[channel][box].astype(np.float64)
        if affinities.dtype == np.uint8:
            values /= 255
        elif not _LOWEST_AFFINITY <= values.min() <= values.max() <= _HIGHEST_AFFINITY:  # NaN fails too
            raise VolprocError(
                f"affinities go from 0 to 1, unless they are uint8, but channel {channel} has "
                f"{affinities.dtype} from {values.min():g} to {values.max():g}; scale them with preprocess="
            )
        values += self.bias[channel]
        return values


def strongest_rows(a: NDArray[Any], b: NDArray[Any], weight: NDArray[Any]) -> NDArray[np.intp]:
    """Return for each pair of ids `a` and `b` the row of its strongest edge."""
    pairs = a.astype(np.int64) * (int(b.max(initial=0)) + 1) + b.astype(np.int64)
    return best_rows(pairs, np.abs(weight))


def cluster(count: int, a: NDArray[Any], b: NDArray[Any], weight: NDArray[Any]) -> NDArray[np.int32]:
    """Return for each of `count` nodes the first node of its object, given the edges from `a` to `b`."""
    import mwatershed

    _, first_nodes = mwatershed.cluster_arrays(a, b, weight, nodes=np.arange(count))
    return first_nodes.astype(np.int32)


def _shifted(box: Box, shift: Any) -> Box:
    return tuple(
        slice(part.start + move, part.stop + move, part.step) for part, move in zip(box, shift, strict=True)
    )

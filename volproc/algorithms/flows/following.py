"""Finding the objects that reach into a box of a volume, exactly as Cellpose finds them in the whole volume.

The flows are followed in a *window*: the box with a halo. The window is widened until nothing beyond it can
change the objects in question, so the halo decides only how much work that takes.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from volproc.algorithms.boxes import Box, box_within, grown, shape_of
from volproc.algorithms.flows import planes
from volproc.algorithms.flows.resizing import BoxReader
from volproc.algorithms.labels import Runs, bounding_boxes, components
from volproc.algorithms.segmentation.agglomeration import connected_groups
from volproc.algorithms.segmentation.fragments import overlapping_pairs

BYTES_PER_VOXEL = 45  # of a window
# A window is widened up to this many voxels, or up to this many times its first size if that is more.
MAX_WINDOW_VOXELS = 2**26
_MAX_WINDOW_GROWTH = 4
_MIN_WIDENING = 8  # voxels

_RIVAL_STEPS = 3  # whether two objects are stitched depends on their rivals, and on the rivals of those
_EARLIER_PLANES = 3  # and after a tie, on the planes before
_GAUSSIAN_CUTOFF = 4  # in sigmas, as in scipy


@dataclass(frozen=True)
class MaskOptions:
    """What decides the objects, given the flows. The names are Cellpose's, and are stored in recipes."""

    version: int  # the major version of Cellpose whose arithmetic is followed
    do_3D: bool  # otherwise each plane is segmented by itself
    cellprob_threshold: float
    flow_threshold: float  # 0 for no check
    niter: int
    min_size: int
    stitch_threshold: float  # 0 for no stitching
    flow3D_smooth: tuple[float, ...]  # a sigma for each axis

    @property
    def checks_whole_planes(self) -> bool:
        """Whether the check of an object depends on its neighbours, and on the longest one in its plane."""
        return self.flow_threshold > 0 and self.version > 3


@dataclass(frozen=True)
class Objects:
    """The objects around a box. Each is whole, except that stitched ones end one plane after the box.

    An object has one seed, or one in each plane if it is stitched. Every block finds the same seeds.
    """

    window: Box
    labels: NDArray[np.uint32]  # of the window. They count from 1, and may skip ids.
    seeds: NDArray[np.int64]  # as raveled indices of the volume
    owners: NDArray[np.uint32]  # the label of each seed
    is_certain: bool  # False if the window would have had to grow beyond its limit


@dataclass(frozen=True)
class _Candidates:
    """The objects of a window by their seeds, before they are checked. Arrays by id have a row for 0."""

    window: Box
    flows: NDArray[np.float32]
    labels: NDArray[np.uint32]
    seeds: NDArray[np.int64]  # by id, as raveled indices of the volume
    boxes: NDArray[np.int64]  # by id, in the window
    is_wanted: NDArray[np.bool_]  # by id: those that decide the labels in the box
    is_whole: NDArray[np.bool_]  # by id: those, and the neighbours that their checks need
    is_certain: bool


def smoothed(
    read: BoxReader, shape: tuple[int, ...], sigmas: tuple[float, ...], box: Box
) -> NDArray[np.float32]:
    """Return the flows of a box as they are after smoothing the whole volume's. cellprob stays as it is."""
    if not any(sigmas):
        return read(box)
    from scipy import ndimage

    radii = [int(_GAUSSIAN_CUTOFF * sigma + 0.5) for sigma in sigmas]
    outer = grown(box, radii, shape)
    flows = read(outer)
    for direction in flows[:-1]:
        direction[...] = ndimage.gaussian_filter(direction, sigmas, radius=radii)
    return np.ascontiguousarray(flows[(..., *box_within(box, outer))])


@dataclass(frozen=True)
class Follower:
    """Finds objects in a volume of `shape`. `read` returns a new array with the flows of any box."""

    read: BoxReader
    shape: tuple[int, ...]
    halo: tuple[int, ...]
    options: MaskOptions

    def find_objects(self, box: Box, longest_extents: NDArray[np.int64] | None = None) -> Objects:
        """Return the objects that reach into `box`, and perhaps some more.

        `longest_extents` has the result of that method for each plane of the whole volume. Without it, the
        objects around the box stand for those of their plane.
        """
        options = self.options
        planes_needed = box[0]
        if options.stitch_threshold:
            planes_needed = slice(max(box[0].start - _EARLIER_PLANES, 0), min(box[0].stop + 1, self.shape[0]))
        found = self._candidates((planes_needed, *box[1:]), with_context=True)

        is_kept = found.is_wanted.copy()
        if options.flow_threshold > 0:
            is_kept &= self._flow_errors(found, longest_extents) <= options.flow_threshold
        runs = Runs.of(found.labels)
        count = len(is_kept) - 1
        if not options.stitch_threshold:
            is_kept &= runs.sizes(count) >= options.min_size
        kept = np.flatnonzero(is_kept)
        lookup = np.zeros(count + 1, np.uint32)
        lookup[kept] = kept
        labels = lookup[found.labels]
        for label in kept[np.argsort(runs.first_voxels(count)[kept])]:
            _fill_holes(labels, label, found.boxes[label], options.do_3D)

        if options.stitch_threshold:
            with_next_plane = (slice(box[0].start, planes_needed.stop), *box[1:])
            is_kept &= _reach_into(found.boxes, box_within(with_next_plane, found.window))
            lower, upper = planes.links(labels, found.seeds, options.stitch_threshold)
            # The blocks in which other objects lie know better how those are linked.
            is_sure = is_kept[lower] & is_kept[upper]
            groups = connected_groups(count + 1, lower[is_sure], upper[is_sure])
            lookup = np.where(is_kept, groups, 0).astype(np.uint32)
            labels = lookup[labels]
        return Objects(found.window, labels, found.seeds[is_kept], lookup[is_kept], found.is_certain)

    def longest_extents(self, box: Box, inside: NDArray[np.bool_] | None) -> NDArray[np.int64]:
        """Return for each plane of `box` the most that the height and width of an object there add up to.

        Objects count before they are checked. With the mask `inside`, only those count that reach into it.
        """
        found = self._candidates(box, with_context=False)
        labels = found.labels[box_within(box, found.window)]
        ids = np.unique(Runs.of(labels if inside is None else labels * inside).labels)
        boxes = found.boxes[ids]
        longest = np.zeros(len(labels), np.int64)
        np.maximum.at(longest, boxes[:, 0, 0], _extents(boxes))
        return longest

    def _candidates(self, box: Box, *, with_context: bool) -> _Candidates:
        """Label a window around `box` by seeds, and widen it until the objects in question are whole."""
        from volproc.algorithms.flows import paths, seeds

        options = self.options
        can_widen = np.array([options.do_3D, True, True])[:, None]
        margins = can_widen * np.add(self.halo, seeds.RIM + 1)[:, None] * np.ones((3, 2), int)
        window = _with_margins(box, margins, self.shape)
        max_voxels = max(MAX_WINDOW_VOXELS, _MAX_WINDOW_GROWTH * math.prod(shape_of(window)))
        followed = None
        while True:
            flows = smoothed(self.read, self.shape, options.flow3D_smooth, window)
            followed = paths.follow(
                flows,
                window,
                self.shape,
                threshold=options.cellprob_threshold,
                steps=options.niter,
                stretched=options.do_3D or options.version > 3,
                known=followed,
            )
            if options.flow_threshold == 0:
                flows = flows[:0].copy()  # frees the memory
            counts = seeds.count_ends(followed)
            labels, seed_voxels = seeds.label_by_seeds(followed, counts, options.do_3D)
            boxes = bounding_boxes(labels, len(seed_voxels))

            # The box of an object counts, and not its voxels, since its holes will be filled.
            is_wanted = _reach_into(boxes, box_within(box, window))
            is_whole = is_wanted
            if with_context:
                is_wanted, is_whole = self._with_context(labels, is_wanted)
            matters = is_whole[labels]
            matters[box_within(box, window)] = True
            sides = can_widen & seeds.sides_to_widen(followed, counts, matters, options.do_3D)

            margins = margins + sides * np.maximum(margins // 2, _MIN_WIDENING)
            wider = _with_margins(box, margins, self.shape)
            if wider == window or math.prod(shape_of(wider)) > max_voxels:
                in_volume = seed_voxels + [part.start for part in window]
                raveled = np.append(0, np.ravel_multi_index(tuple(in_volume.T), self.shape))
                return _Candidates(
                    window, flows, labels, raveled, boxes, is_wanted, is_whole, wider == window
                )
            window = wider
            del flows, counts, labels, matters  # frees the memory for the wider window

    def _with_context(
        self, labels: NDArray[np.uint32], is_wanted: NDArray[np.bool_]
    ) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """Return the wanted objects with their rivals for stitching, and those with their neighbours too."""
        count = len(is_wanted) - 1
        is_wanted = is_wanted.copy()
        if self.options.stitch_threshold:
            objects, rivals = planes.rivals(labels, count, self.options.stitch_threshold)
            for _ in range(_RIVAL_STEPS):
                is_wanted[rivals[is_wanted[objects]]] = True
        is_whole = is_wanted.copy()
        if self.options.checks_whole_planes:
            for one, other in ((labels[:, 1:], labels[:, :-1]), (labels[:, :, 1:], labels[:, :, :-1])):
                differ = one != other
                pairs, _ = overlapping_pairs(one[differ], other[differ], count + 1)
                a, b = np.divmod(pairs, count + 1)
                is_whole[a[is_wanted[b]]] = True
                is_whole[b[is_wanted[a]]] = True
        return is_wanted, is_whole

    def _flow_errors(
        self, found: _Candidates, longest_extents: NDArray[np.int64] | None
    ) -> NDArray[np.float64]:
        """Return the flow error of each wanted object, by id."""
        from volproc.algorithms.flows.flow_check import flow_errors

        errors = np.zeros(len(found.boxes))
        plane_of = found.boxes[:, 0, 0]
        for plane in np.unique(plane_of[found.is_whole]):
            ids = np.flatnonzero(found.is_whole & (plane_of == plane))
            boxes = found.boxes[ids]
            # A plane beside the mask has no extent of its own, but may be needed for stitching.
            longest = 0 if longest_extents is None else longest_extents[found.window[0].start + plane]
            errors[ids] = flow_errors(
                found.labels[plane],
                np.ascontiguousarray(found.flows[:, plane]),
                ids,
                np.ascontiguousarray(boxes[:, :, 1:]),
                self.options.version,
                int(longest or _extents(boxes).max()),
            )
        return errors


def _with_margins(box: Box, margins: NDArray[np.int64], shape: tuple[int, ...]) -> Box:
    """Return `box` with a margin before and after each axis, as far as the volume reaches."""
    return tuple(
        slice(max(part.start - before, 0), min(part.stop + after, length))
        for part, (before, after), length in zip(box, margins.tolist(), shape, strict=True)
    )


def _reach_into(boxes: NDArray[np.int64], box: Box) -> NDArray[np.bool_]:
    begins_before_stop = boxes[:, 0] < [part.stop for part in box]
    ends_after_start = boxes[:, 1] > [part.start for part in box]
    return (begins_before_stop & ends_after_start).all(axis=1)


def _extents(boxes: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return the height plus the width of each box."""
    return (boxes[:, 1, 1:] - boxes[:, 0, 1:]).sum(axis=1)


def _fill_holes(labels: NDArray[np.uint32], label: int, bounds: NDArray[np.int64], in_3d: bool) -> None:
    """Give an object all that it encloses, including other objects."""
    region = labels[tuple(map(slice, *bounds.tolist()))]
    if not in_3d:
        region = region[0]
    inner = (slice(1, -1),) * region.ndim
    is_other = np.ones(np.add(region.shape, 2), bool)
    is_other[inner] = region != label
    parts = components(is_other, connectivity=1)
    outside = parts.flat[0]
    region[parts[inner] != outside] = label

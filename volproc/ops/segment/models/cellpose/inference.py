"""Calling Cellpose's `eval` on one block, for `method="blocks"` and for an array in memory."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any
from unittest import mock

import numpy as np
from numpy.typing import NDArray

from volproc.ops.segment.models.cellpose.installed import adapter
from volproc.ops.segment.models.cellpose.padding import AxisSpan


def keeps_planes_apart(options: Mapping[str, Any]) -> bool:
    """Return whether these options for `eval` segment each plane by itself, and do not stitch the planes."""
    return not options.get("do_3D", True) and not options.get("stitch_threshold")


def label_block(
    network: Any, image: NDArray[np.float32], spans: list[AxisSpan], options: dict[str, Any]
) -> NDArray[Any]:
    """Return the labels of one block: in 2D, plane by plane, with stitched planes, or in 3D.

    `image` has its channels last, `spans` say where it lies in the volume, and `options` are for `eval`.
    """
    in_2d = options | {"do_3D": False, "stitch_threshold": 0.0}
    if len(spans) == 2:
        return _evaluate(network, image, spans, in_2d)

    if len(image) == 1 or keeps_planes_apart(options):
        labels = np.stack([_evaluate(network, plane, spans[1:], in_2d) for plane in image])
        return _with_distinct_ids(labels, groups=np.arange(len(labels)))

    if options.get("stitch_threshold"):
        with mock.patch("cellpose.utils.trange", range):  # its progress bar has no switch
            labels = _evaluate(network, image, spans, options | {"do_3D": False, "z_axis": 0})
        # Cellpose's stitching can use an id again after an empty plane.
        is_empty = ~labels.any(axis=(1, 2))
        return _with_distinct_ids(labels, groups=np.cumsum(is_empty))

    span_z = replace(spans[0], zoom=spans[0].zoom * options["anisotropy"])
    return _evaluate(network, image, [span_z, *spans[1:]], options | {"do_3D": True, "z_axis": 0})


def _evaluate(
    network: Any, image: NDArray[np.float32], spans: list[AxisSpan], options: dict[str, Any]
) -> NDArray[Any]:
    """Call Cellpose once on an image whose channels are last, and return its labels."""
    shape = image.shape[:-1]
    # Cellpose drops an axis of length 1, and fails on an axis that its resizing brings below 2.
    min_shape = [math.ceil(2 / min(span.zoom, 1)) for span in spans]
    missing = np.maximum(min_shape, shape) - shape
    if missing.any():
        image = np.pad(image, [(0, width) for width in (*missing, 0)])
    labels = adapter().evaluate(network, image, spans, channel_axis=image.ndim - 1, **options)
    without_padding = tuple(slice(length) for length in shape)
    return labels.reshape(image.shape[:-1])[without_padding]


def _with_distinct_ids(labels: NDArray[Any], groups: NDArray[Any]) -> NDArray[Any]:
    """Return 3D labels in which planes of different groups share no id. `groups` numbers each plane."""
    id_offsets = groups[:, None, None] * int(labels.max())
    return np.where(labels > 0, labels + id_offsets, 0)

"""The pictures and numbers on the page."""

from __future__ import annotations

import base64
import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from funlib.geometry import Roi
from numpy.typing import NDArray
from PIL import Image

from volproc.algorithms.segmentation.outlines import grey, outlined, zoomed
from volproc.engine.reports import StageSummary
from volproc.graph.block import read_region
from volproc.graph.grid import Grid
from volproc.graph.volume import Volume
from volproc.ledger import DONE, FAILED, Ledger

_SLICE_VOXELS = 512  # at most, along each side of a slice
_SLICE_PIXELS = 420  # along the longest side of a slice on the page
_MAP_PIXELS = 240  # along the longest side of a map of block times
_HISTOGRAM_BINS = 30

# The colours of blocks on a map.
_QUICK = (222, 235, 247)
_SLOW = (8, 69, 148)
_FAILED = (207, 34, 46)
_NOT_DONE = (246, 246, 246)


def data_url(picture: Image.Image) -> str:
    """Return a URL that holds the picture itself."""
    stream = io.BytesIO()
    picture.save(stream, "PNG")
    return f"data:image/png;base64,{base64.b64encode(stream.getvalue()).decode()}"


def timing(stage: StageSummary, ledger: Ledger) -> dict[str, Any] | None:
    """Sum up the seconds that a stage's blocks took. Return None if no block has ended."""
    grid = stage.grid
    seconds = np.full(grid.count, -1.0)  # negative for a block that is not done
    memory = 0
    for row in ledger.rows(stage.key, DONE):
        seconds[row.block] = max(row.seconds, 0)
        memory = max(memory, row.memory)
    failed = np.zeros(grid.count, bool)
    failed[[row.block for row in ledger.rows(stage.key, FAILED)]] = True
    done = seconds[seconds >= 0]
    if not done.size and not failed.any():
        return None
    return {
        "total": done.sum(),
        "median": float(np.median(done)) if done.size else 0,
        "longest": done.max(initial=0),
        "memory": memory,  # the highest peak of any worker, in bytes
        "map": _time_map(grid, seconds, failed) if len(grid.shape) > 1 else None,
    }


def _time_map(grid: Grid, seconds: NDArray[Any], failed: NDArray[np.bool_]) -> str:
    """Draw the blocks as seen along z and time. Each column shows its slowest block."""
    plane_shape = grid.counts[-2:]
    slowest = seconds.reshape(-1, *plane_shape).max(axis=0)
    longest = seconds.max(initial=0) or 1
    share = (slowest / longest)[..., None]
    shades = np.multiply(1 - share, _QUICK) + np.multiply(share, _SLOW)
    colours = np.where(share < 0, _NOT_DONE, shades)
    colours[failed.reshape(-1, *plane_shape).any(axis=0)] = _FAILED
    zoom = max(_MAP_PIXELS // max(plane_shape), 1)
    return data_url(Image.fromarray(zoomed(colours.astype(np.uint8), (zoom, zoom))))


def slices(volume: Volume, image: Volume | None, boxes: NDArray[Any] | None) -> dict[str, str]:
    """Return by caption a picture of each plane through the centre, or through the object nearest to it.

    If `volume` holds labels, `boxes` are the bounding boxes of its objects, and `image` is shown beneath.
    """
    meta = volume.meta
    shape = np.array(meta.spatial_shape)
    time, centre = _point_to_show(shape, boxes)
    window_shape = np.minimum(shape, _SLICE_VOXELS)
    window_start = np.clip(centre - window_shape // 2, 0, shape - window_shape)
    extent = window_shape * meta.voxel_size
    zoom = extent / extent.max() * _SLICE_PIXELS / window_shape

    # Each row marks the axis across which a plane is cut. A 2D volume is its own plane.
    cuts = np.eye(3, dtype=bool) if len(shape) == 3 else np.zeros((1, 2), bool)
    pictures = {}
    for across in cuts:
        roi = Roi(np.where(across, centre, window_start), np.where(across, 1, window_shape))
        plane = _read_plane(volume, time, roi, ~across, zoom)
        if not volume.is_labels:
            picture = grey(plane)
        elif image is None:
            picture = outlined(grey(np.zeros_like(plane)), plane, 0.6)
        else:
            picture = outlined(grey(_read_plane(image, time, roi, ~across, zoom)), plane)
        caption = _caption(meta.spatial_axes, roi)
        pictures[caption] = data_url(Image.fromarray(picture))
    return pictures


def _point_to_show(shape: NDArray[Any], boxes: NDArray[Any] | None) -> tuple[int, NDArray[Any]]:
    """Return the time point and the voxel at the middle of the object that is nearest to the centre."""
    centre = shape // 2
    if boxes is None or len(boxes) == 0:
        return 0, centre
    ndim = len(shape)
    middles = (boxes[:, 0] + boxes[:, 1] - 1) // 2
    distances = np.abs(middles[:, -ndim:] - centre).sum(axis=1)
    nearest = middles[distances.argmin()]
    time = int(nearest[0]) if len(nearest) > ndim else 0
    return time, nearest[-ndim:]


def _read_plane(volume: Volume, time: int, roi: Roi, in_plane: NDArray[np.bool_], zoom: Any) -> NDArray[Any]:
    """Read the first channel of a flat `roi`, and zoom it along the axes `in_plane`."""
    plane_shape = np.array(roi.shape)[in_plane]
    channels = read_region(volume.reader(), time, roi).reshape(-1, *plane_shape)
    return zoomed(channels[0], zoom[in_plane])


def _caption(axes: str, roi: Roi) -> str:
    parts = []
    for axis, begin, end in zip(axes, roi.begin, roi.end, strict=True):
        parts.append(f"{axis} {begin}:{end}" if end > begin + 1 else f"{axis} {begin}")
    return ", ".join(parts)


def flat_fields(fields: NDArray[Any], channels: Sequence[dict[str, Any]] | None) -> dict[str, str]:
    """Return by caption a picture of each channel's field, from black at its lowest to white."""
    pictures = {}
    for number, field in enumerate(fields):
        label = channels[number].get("label") if channels else None
        name = f"channel {number} ({label})" if label else f"channel {number}"
        shades = (field - field.min()) / np.ptp(field) if np.ptp(field) else np.full(field.shape, 0.5)
        size = np.maximum(np.array(field.shape[::-1]) * _MAP_PIXELS // max(field.shape), 1)
        picture = Image.fromarray((255 * shades).astype(np.uint8)).resize(tuple(size.tolist()))
        pictures[f"{name}: {field.min():.2f} to {field.max():.2f}"] = data_url(picture)
    return pictures


def histogram(sizes: NDArray[Any]) -> dict[str, Any]:
    """Return the bars and ticks of a histogram on a logarithmic axis. `at` and `height` go from 0 to 1."""
    lowest = np.log10(max(sizes.min(), 1))
    highest = np.log10(sizes.max() + 1)
    edges = np.logspace(lowest - 1e-9, highest, _HISTOGRAM_BINS + 1)  # rounding must not drop the smallest
    counts, _ = np.histogram(sizes, edges)
    bars = [
        {
            "at": number / _HISTOGRAM_BINS,
            "height": count / counts.max(),
            "count": int(count),
            "low": edges[number],
            "high": edges[number + 1],
        }
        for number, count in enumerate(counts)
    ]
    labelled_edges = range(0, _HISTOGRAM_BINS + 1, _HISTOGRAM_BINS // 5)
    ticks = [{"at": number / _HISTOGRAM_BINS, "value": round(edges[number])} for number in labelled_edges]
    return {"bars": bars, "ticks": ticks, "most": int(counts.max()), "median": int(np.median(sizes))}

"""The pictures and numbers on the page."""

from __future__ import annotations

import base64
import io
from dataclasses import dataclass
from typing import Any

import numpy as np
from funlib.geometry import Roi
from numpy.typing import NDArray
from PIL import Image

from volproc.algorithms.segmentation.outlines import grey, outlined, zoomed
from volproc.engine.status import Entry
from volproc.graph.block import read_region
from volproc.graph.volume import Volume
from volproc.ledger import DONE, FAILED, Ledger

_WINDOW, _SHOWN, _MAP = 512, 420, 240  # voxels along each side of a slice; pixels of a slice, and of a map
_QUICK, _SLOW, _FAILED, _UNDONE = (222, 235, 247), (8, 69, 148), (207, 34, 46), (246, 246, 246)
_BINS = 30


@dataclass(frozen=True)
class Picture:
    caption: str
    url: str


@dataclass(frozen=True)
class Timing:
    total: float  # seconds, summed over blocks
    median: float
    longest: float
    memory: int
    map: str | None


def embedded(picture: Image.Image) -> str:
    picture.save(stream := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(stream.getvalue()).decode()}"


def timing(entry: Entry, ledger: Ledger) -> Timing | None:
    """The map looks along z and time, and shows the slowest block of each column."""
    grid = entry.grid
    seconds, failed, memory = np.full(grid.count, -1.0), np.zeros(grid.count, bool), 0
    for row in ledger.rows(entry.key, DONE):
        seconds[row.block], memory = max(row.seconds, 0), max(memory, row.memory)
    failed[[row.block for row in ledger.rows(entry.key, FAILED)]] = True
    done = seconds[seconds >= 0]
    if not done.size and not failed.any():
        return None
    longest, url = done.max(initial=0), None
    if len(grid.shape) > 1:
        columns = seconds.reshape(-1, *grid.counts[-2:]).max(axis=0)
        share = (columns / (longest or 1))[..., None]
        colours = np.where(share < 0, _UNDONE, np.multiply(1 - share, _QUICK) + np.multiply(share, _SLOW))
        colours[failed.reshape(-1, *columns.shape).any(axis=0)] = _FAILED
        zoom = max(_MAP // max(columns.shape), 1)
        url = embedded(Image.fromarray(zoomed(colours.astype(np.uint8), (zoom, zoom))))
    return Timing(done.sum(), float(np.median(done)) if done.size else 0, longest, memory, url)


def slices(volume: Volume, image: Volume | None, boxes: NDArray[Any] | None) -> list[Picture]:
    """A window of each plane through the centre, or through the object nearest to it."""
    meta = volume.meta
    shape, axes = np.array(meta.spatial_shape), meta.spatial_axes
    time, centre = 0, shape // 2
    if boxes is not None and len(boxes):
        middles = (boxes[:, 0] + boxes[:, 1] - 1) // 2
        nearest = middles[np.abs(middles[:, -len(shape) :] - centre).sum(axis=1).argmin()]
        time, centre = int(nearest[0]) * (len(nearest) > len(shape)), nearest[-len(shape) :]
    length = np.minimum(shape, _WINDOW)
    start = np.clip(centre - length // 2, 0, shape - length)
    extent = length * meta.voxel_size
    pictures = []
    for across in range(3) if len(shape) == 3 else [None]:
        kept = [axis for axis in range(len(shape)) if axis != across]
        flat = np.arange(len(shape)) == across
        roi = Roi(np.where(flat, centre, start), np.where(flat, 1, length))
        zoom = (extent / extent.max() * _SHOWN / length)[kept]
        top = _plane(volume, time, roi, length[kept], zoom)
        if not volume.is_labels:
            picture = grey(top)
        elif image is None:
            picture = outlined(grey(top * 0), top, 0.6)
        else:
            picture = outlined(grey(_plane(image, time, roi, length[kept], zoom)), top)
        spans = [
            f"{name} {b}" + f":{e}" * (e > b + 1) for name, b, e in zip(axes, roi.begin, roi.end, strict=True)
        ]
        pictures.append(Picture(", ".join(spans), embedded(Image.fromarray(picture))))
    return pictures


def _plane(volume: Volume, time: int, roi: Roi, shape: NDArray[Any], zoom: Any) -> NDArray[Any]:
    """Of the first channel."""
    return zoomed(read_region(volume.source(), time, roi).reshape(-1, *shape)[0], zoom)


def histogram(sizes: NDArray[Any]) -> dict[str, Any]:
    """Bars on a logarithmic axis. Positions and heights are fractions."""
    low, high = np.log10(max(sizes.min(), 1)), np.log10(sizes.max() + 1)
    edges = np.logspace(low - 1e-9, high, _BINS + 1)
    counts = np.histogram(sizes, edges)[0]
    bars = [
        {
            "at": i / _BINS,
            "height": count / counts.max(),
            "count": int(count),
            "low": edges[i],
            "high": edges[i + 1],
        }
        for i, count in enumerate(counts)
    ]
    ticks = [{"at": i / _BINS, "value": round(edges[i])} for i in range(0, _BINS + 1, _BINS // 5)]
    return {"bars": bars, "ticks": ticks, "most": int(counts.max()), "median": int(np.median(sizes))}

"""A picture of a labelled block in three planes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from volproc.algorithms.segmentation.outlines import grey, outlined, zoomed

if TYPE_CHECKING:
    from PIL.Image import Image

_SIDES = (560, 2048)  # pixels that the longest side is brought between
_GAP = 24


def sections(
    image: NDArray[Any],
    labels: NDArray[Any],
    through: Sequence[int],
    voxel_size: Sequence[float],
    origin: Sequence[int],
) -> Image:
    """The planes `through` one voxel, side by side and in true proportion. A 2D block has one.

    `image` may have a leading channel axis. Captions count voxels from `origin`.
    """
    from PIL import Image, ImageDraw, ImageFont

    channels = image.reshape(-1, *labels.shape)
    extent = np.multiply(labels.shape, voxel_size)
    zoom = np.clip(max(labels.shape), *_SIDES) / extent.max() * np.array(voxel_size)
    # One range for all planes; a sample is enough for it.
    samples = [each.flat[:: each.size // 2**18 | 1] for each in channels]
    finite = [each[np.isfinite(each)].astype(np.float64) for each in samples]
    limits = [np.percentile(each, (0.5, 99.8)).tolist() if each.size else None for each in finite]
    panels = {}
    for axis in range(3) if labels.ndim == 3 else [None]:
        index = (...,) if axis is None else (*[slice(None)] * axis, through[axis])
        factors = [factor for other, factor in enumerate(zoom) if other != axis]
        light = np.max([grey(each[index], at) for each, at in zip(channels, limits, strict=True)], axis=0)
        caption = "yx"
        if axis is not None:
            caption = f"{'zyx'.replace('zyx'[axis], '')} at {'zyx'[axis]} = {origin[axis] + through[axis]}"
        panels[caption] = outlined(zoomed(light, factors), zoomed(labels[index], factors), tint=0.08)

    widths = [max(panel.shape[1], 110) + _GAP for panel in panels.values()]
    sheet = Image.new("RGB", (sum(widths) + _GAP, max(map(len, panels.values())) + 2 * _GAP), "white")
    font = ImageFont.load_default(15)
    for left, (caption, panel) in zip(np.cumsum([_GAP, *widths]).tolist(), panels.items(), strict=False):
        sheet.paste(Image.fromarray(panel), (left, _GAP))
        ImageDraw.Draw(sheet).text((left, 3), caption, "black", font)
    return sheet

"""Drawing a labelled block in three orthogonal planes, and one plane with several sets of labels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from volproc.algorithms.segmentation.outlines import DISPLAY_PERCENTILES, grey, outlined, zoomed

if TYPE_CHECKING:
    from PIL.Image import Image

# In pixels.
_MIN_SIDE = 560  # the block's longest side is zoomed to lie between these two lengths
_MAX_SIDE = 2048
_GAP = 24  # around each panel
_CAPTION_WIDTH = 110
_CAPTION_TOP = 3
_FONT_SIZE = 15
_LINE_HEIGHT = 19
_SHEET_SIDES = (360, 640)  # the least and the most for a panel of a contact sheet

_TINT = 0.08
_SAMPLE_SIZE = 2**18  # about this many voxels are enough to choose the contrast


def sections(
    image: NDArray[Any],
    labels: NDArray[Any],
    through: Sequence[int],
    voxel_size: Sequence[float],
    origin: Sequence[int],
) -> Image:
    """Return a picture of the three planes through one voxel, side by side and in true proportion.

    Parameters
    ----------
    image
        The block. If it has a leading channel axis, each pixel shows the brightest channel.
    labels
        The block's objects. If they are 2D, the picture has a single plane.
    through
        The voxel of the block in which the planes meet.
    voxel_size
        The size of a voxel along each spatial axis.
    origin
        Where the block begins in the volume. The captions give positions in the volume.
    """
    channels = image.reshape(-1, *labels.shape)
    limits = [_display_limits(channel) for channel in channels]  # the same for all planes
    longest_side = np.clip(max(labels.shape), _MIN_SIDE, _MAX_SIDE)
    pixels_per_unit = longest_side / np.multiply(labels.shape, voxel_size).max()
    zoom = pixels_per_unit * np.array(voxel_size)

    def draw(plane: tuple[Any, ...], plane_zoom: NDArray[Any]) -> NDArray[np.uint8]:
        greys = [grey(channel[plane], limit) for channel, limit in zip(channels, limits, strict=True)]
        picture = zoomed(np.max(greys, axis=0), plane_zoom.tolist())
        return outlined(picture, zoomed(labels[plane], plane_zoom.tolist()), tint=_TINT)

    if labels.ndim != 3:
        return _side_by_side({"yx": draw((...,), zoom)})
    panels = {}
    for axis, name in enumerate("zyx"):
        plane = (slice(None),) * axis + (through[axis],)
        other_axes = "zyx".replace(name, "")
        caption = f"{other_axes} at {name} = {origin[axis] + through[axis]}"
        panels[caption] = draw(plane, np.delete(zoom, axis))
    return _side_by_side(panels)


def contact_sheet(
    image: NDArray[Any],
    panels: Sequence[tuple[Sequence[str], NDArray[Any]]],
    pixel_size: Sequence[float],
    columns: int,
) -> Image:
    """Return a grid of pictures of one plane. Each panel has the lines of its caption, and its labels.

    If `image` has a leading channel axis, each pixel shows the brightest channel.
    """
    from PIL import Image, ImageDraw, ImageFont

    shape = panels[0][1].shape
    pixels_per_unit = np.clip(max(shape), *_SHEET_SIDES) / np.multiply(shape, pixel_size).max()
    zoom = (pixels_per_unit * np.array(pixel_size)).tolist()
    greys = [grey(channel, _display_limits(channel)) for channel in image.reshape(-1, *shape)]
    picture = zoomed(np.max(greys, axis=0), zoom)

    font = ImageFont.load_default(_FONT_SIZE)
    caption_width = max(font.getlength(line) for lines, _ in panels for line in lines)
    caption_height = _LINE_HEIGHT * max(len(lines) for lines, _ in panels) + _CAPTION_TOP
    width = max(picture.shape[1], math.ceil(caption_width)) + _GAP
    height = caption_height + picture.shape[0] + _GAP
    rows = math.ceil(len(panels) / columns)
    sheet = Image.new("RGB", (columns * width + _GAP, rows * height + _GAP), "white")
    for number, (lines, labels) in enumerate(panels):
        row, column = divmod(number, columns)
        left, top = _GAP + column * width, _GAP + row * height
        for position, line in enumerate(lines):
            ImageDraw.Draw(sheet).text((left, top + position * _LINE_HEIGHT), line, "black", font)
        panel = outlined(picture, zoomed(labels, zoom), tint=_TINT)
        sheet.paste(Image.fromarray(panel), (left, top + caption_height))
    return sheet


def _display_limits(channel: NDArray[Any]) -> list[float] | None:
    """Return the intensities to show as black and white, or None if a sample finds no finite value."""
    stride = (channel.size // _SAMPLE_SIZE) | 1  # odd, and so never 0
    sample = channel.flat[::stride]
    finite = sample[np.isfinite(sample)].astype(np.float64)
    if not finite.size:
        return None
    return np.percentile(finite, DISPLAY_PERCENTILES).tolist()


def _side_by_side(panels: dict[str, NDArray[np.uint8]]) -> Image:
    """Return a white sheet with the pictures in a row, each below its caption."""
    from PIL import Image, ImageDraw, ImageFont

    widths = {caption: max(panel.shape[1], _CAPTION_WIDTH) + _GAP for caption, panel in panels.items()}
    height = max(panel.shape[0] for panel in panels.values())
    sheet = Image.new("RGB", (sum(widths.values()) + _GAP, height + 2 * _GAP), "white")
    font = ImageFont.load_default(_FONT_SIZE)
    left = _GAP
    for caption, panel in panels.items():
        sheet.paste(Image.fromarray(panel), (left, _GAP))
        ImageDraw.Draw(sheet).text((left, _CAPTION_TOP), caption, "black", font)
        left += widths[caption]
    return sheet

"""A picture of a layout: the tiles from above, and their links coloured by quality."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from volproc.algorithms.stitching.sampling import Array

# Sizes are pixels of the picture.
_MARGIN = 20
_LEGEND_HEIGHT = 44
_LEGEND_WIDTH = 860
_TILE_SIZE = 60  # for the shortest side of a tile, as far as the next two limits allow
_MIN_PICTURE_SIZE = 900
_MAX_PICTURE_SIZE = 3000
_MIN_NUMBERED_SIZE = 40  # smaller tiles have no room for their numbers
_FONT_SIZE = 14

_OUTLINE = "#58606a"
_TILE = (90, 110, 140, 28)
_UNLINKED_TILE = (207, 34, 46, 60)
_DROPPED_LINK = "#cf222e"
_EMPTY_LINK = "#afb8c1"
# The lowest score, the colour and the legend of each grade of kept links.
_KEPT_LINKS = ((0.8, "#1a7f37", "score 0.8+"), (0.55, "#0969da", "0.55+"), (-1.0, "#d4a72c", "lower"))


def draw_layout(
    begin: Array, end: Array, links: Sequence[dict[str, Any]], unlinked: Collection[int]
) -> Image.Image:
    """Return a picture of tiles that reach from `begin` to `end`, which are (tiles, ndim) and physical."""
    corners, sizes = _project(begin, end)
    width, height = np.ceil((corners + sizes).max(0) + _MARGIN).astype(int).tolist()
    image = Image.new("RGB", (max(width, _LEGEND_WIDTH), height), "white")
    pen = ImageDraw.Draw(image, "RGBA")
    font = ImageFont.load_default(_FONT_SIZE)

    for index, rectangle in enumerate(np.hstack([corners, corners + sizes]).tolist()):
        pen.rectangle(rectangle, _UNLINKED_TILE if index in unlinked else _TILE, _OUTLINE)
    centres = (corners + sizes / 2).tolist()
    thick = int(np.clip(sizes.min() / 30, 2, 5))
    for link in sorted(links, key=_drawing_order):
        ends = [tuple(centres[tile]) for tile in link["tiles"]]
        pen.line(ends, _colour(link), 1 if link["status"] in ("empty", "ambiguous") else thick)
    if sizes.min() >= _MIN_NUMBERED_SIZE:
        for index, centre in enumerate(centres):
            _draw_label(pen, font, centre, str(index))
    _draw_legend(pen, font)
    return image


def _project(begin: Array, end: Array) -> tuple[Array, Array]:
    """Return each tile's top left corner and its size, as (x, y) in pixels of the picture."""
    x_and_y = [-1, -2]
    shapes = end - begin
    sizes = shapes[:, x_and_y]
    corners = begin[:, x_and_y]
    if begin.shape[1] == 3:
        # Depth is drawn as a slant: a twelfth of a tile for each half tile along z.
        z = begin[:, :1]
        half_tiles = np.round((z - z.min()) / shapes[:, 0].max() * 2)
        corners += half_tiles / 12 * sizes.min(0)
    corners -= corners.min(0)
    extent = (corners + sizes).max()
    scale = np.clip(_TILE_SIZE * extent / sizes.min(), _MIN_PICTURE_SIZE, _MAX_PICTURE_SIZE) / extent
    return corners * scale + (_MARGIN, _MARGIN + _LEGEND_HEIGHT), sizes * scale


def _drawing_order(link: dict[str, Any]) -> int:
    """Return a key that puts empty links at the bottom, and dropped links on top."""
    return {"empty": 0, "kept": 1}.get(link["status"], 2)


def _colour(link: dict[str, Any]) -> str:
    if link["status"] == "kept":
        return next(colour for lowest, colour, _ in _KEPT_LINKS if link["score"] >= lowest)
    return _EMPTY_LINK if link["status"] == "empty" else _DROPPED_LINK


def _draw_label(pen: ImageDraw.ImageDraw, font: Any, centre: tuple[float, float], text: str) -> None:
    left, top, right, bottom = pen.textbbox(centre, text, font, anchor="mm")
    pen.rounded_rectangle((left - 4, top - 4, right + 4, bottom + 4), 4, "white", _OUTLINE)
    pen.text(centre, text, "black", font, anchor="mm")


def _draw_legend(pen: ImageDraw.ImageDraw, font: Any) -> None:
    entries: list[tuple[Any, str]] = [
        *((colour, text) for _, colour, text in _KEPT_LINKS),
        (_DROPPED_LINK, "dropped (thin: ambiguous)"),
        (_EMPTY_LINK, "empty overlap"),
        (_UNLINKED_TILE, "tile with no link"),
    ]
    x = float(_MARGIN)
    for colour, text in entries:
        pen.rectangle((x, _MARGIN, x + 22, _MARGIN + _FONT_SIZE), colour)
        pen.text((x + 28, _MARGIN + _FONT_SIZE // 2), text, "black", font, anchor="lm")
        x += 48 + pen.textlength(text, font)

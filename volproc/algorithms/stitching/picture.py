"""A picture of a layout: the tiles from above, and their links coloured by quality."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from volproc.algorithms.stitching.sampling import Array

_MARGIN, _LEGEND = 20, 44
_SCORES = ((0.8, "#1a7f37", "score 0.8+"), (0.55, "#0969da", "0.55+"), (-1.0, "#d4a72c", "lower"))
_DROPPED, _EMPTY, _UNLINKED = "#cf222e", "#afb8c1", (207, 34, 46, 60)


def draw_layout(
    begin: Array, end: Array, links: Sequence[dict[str, Any]], unlinked: Collection[int]
) -> Image.Image:
    """Draw boxes from `begin` to `end`, (n, ndim) in physical units. Depth is drawn as a slant."""
    size = (end - begin)[:, :-3:-1]
    corner = begin[:, :-3:-1].copy()
    if begin.shape[1] == 3:
        depth = (end - begin)[:, :1].max()
        corner += np.round((begin[:, :1] - begin[:, :1].min()) / depth * 2) / 12 * size.min(0)
    corner -= corner.min(0)
    extent = (corner + size).max(0)
    scale = np.clip(60 * extent.max() / size.min(), 900, 3000) / extent.max()
    corner, size = corner * scale + (_MARGIN, _MARGIN + _LEGEND), size * scale
    width, height = np.ceil((corner + size).max(0) + _MARGIN).astype(int).tolist()
    image = Image.new("RGB", (max(width, 860), height), "white")
    pen, font = ImageDraw.Draw(image, "RGBA"), ImageFont.load_default(14)
    for index, box in enumerate(np.hstack([corner, corner + size]).tolist()):
        pen.rectangle(box, _UNLINKED if index in unlinked else (90, 110, 140, 28), "#58606a")
    centres = (corner + size / 2).tolist()
    for link in sorted(links, key=lambda link: (link["status"] != "empty", link["status"] != "kept")):
        ends = [tuple(centres[tile]) for tile in link["tiles"]]
        pen.line(
            ends,
            _colour(link),
            1 if link["status"] in ("empty", "ambiguous") else int(np.clip(size.min() / 30, 2, 5)),
        )
    for index, centre in enumerate(centres if size.min() >= 40 else ()):
        left, top, right, bottom = pen.textbbox(centre, str(index), font, "mm")
        pen.rounded_rectangle((left - 4, top - 4, right + 4, bottom + 4), 4, "white", "#58606a")
        pen.text(centre, str(index), "black", font, "mm")
    x = float(_MARGIN)
    keys: list[tuple[Any, str]] = [
        *(key[1:] for key in _SCORES),
        (_DROPPED, "dropped (thin: ambiguous)"),
        (_EMPTY, "empty overlap"),
    ]
    for colour, text in (*keys, (_UNLINKED, "tile with no link")):
        pen.rectangle((x, _MARGIN, x + 22, _MARGIN + 14), colour)
        pen.text((x + 28, _MARGIN + 7), text, "black", font, "lm")
        x += 48 + pen.textlength(text, font)
    return image


def _colour(link: dict[str, Any]) -> str:
    if link["status"] == "kept":
        return next(colour for least, colour, _ in _SCORES if link["score"] >= least)
    return _EMPTY if link["status"] == "empty" else _DROPPED

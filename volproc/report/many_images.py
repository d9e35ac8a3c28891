"""What the page shows of a collection: the state of each image, and a map of a plate."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from volproc.engine.summing import object_count
from volproc.engine.workfolder import image_list
from volproc.engine.workfolder.locate import Location

_FEWEST = (247, 251, 255)  # the colours of wells with no objects, and with the most
_MOST = (8, 69, 148)


def overview(locations: Sequence[Location], missing: Mapping[str, str]) -> dict[str, Any]:
    """Return the `states` of the images by name, and the `plate` if they have object counts and form one."""
    states = dict.fromkeys(missing, "not begun")
    counts: dict[str, int | None] = dict.fromkeys(missing)
    for location in locations:
        name = str(location.image)
        findings = location.manifest.findings if location.manifest.complete else ["unfinished"]
        if (
            not location.in_place or name not in states
        ):  # labels come before the levels that are added to them
            states[name] = "; ".join(findings) or "complete"
            counts[name] = object_count(findings)
    images = image_list.read(locations[0].folder)
    if images is None or not images.rows or all(count is None for count in counts.values()):
        return {"states": states, "plate": None}
    return {"states": states, "plate": _plate_map(images.rows, images.columns, counts)}


def _plate_map(rows: list[str], columns: list[str], counts: Mapping[str, int | None]) -> dict[str, Any]:
    wells: dict[tuple[str, ...], dict[str, int | None]] = defaultdict(dict)
    for name, count in counts.items():
        wells[tuple(name.split("/")[:2])][name] = count
    most = max(sum(filter(None, fields.values())) for fields in wells.values())
    cells = {row: [_cell(wells.get((row, column)), most) for column in columns] for row in rows}
    return {"columns": columns, "rows": cells}


def _cell(fields: Mapping[str, int | None] | None, most: int) -> dict[str, Any] | None:
    if fields is None:
        return None
    count = sum(filter(None, fields.values()))
    share = count / max(most, 1)
    red, green, blue = np.round(np.multiply(_FEWEST, 1 - share) + np.multiply(_MOST, share)).astype(int)
    return {
        "count": count,
        "unfinished": None in fields.values(),
        "fields": ", ".join(
            f"{name}: {'unfinished' if each is None else each}" for name, each in fields.items()
        ),
        "colour": f"rgb({red}, {green}, {blue})",
        "ink": "#fff" if share > 0.55 else "#1f2328",
    }

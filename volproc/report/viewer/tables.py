"""Tables in neuroglancer's precomputed formats: as the properties of labels, or as points."""

from __future__ import annotations

import json
import logging
import re
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import pandas as pd

log = logging.getLogger("volproc")

MOST_ROWS = 1_000_000  # a browser holds all rows at once
_POINT_BY_ID = re.compile(r"by_id/([0-9]{1,18})")


def limited(frame: pd.DataFrame, name: str) -> pd.DataFrame:
    if len(frame) > MOST_ROWS:
        log.warning(
            "only the first %s of the %s rows of %s are shown", f"{MOST_ROWS:,}", f"{len(frame):,}", name
        )
    return frame.head(MOST_ROWS)


class ServedProperties:
    """The columns of a table with one row for each label. Numbers can be searched, as in `volume>100`."""

    def __init__(self, frame: pd.DataFrame) -> None:
        columns = frame.drop(columns="label")
        properties = []
        for name, (_, column) in zip(_property_names(columns), columns.items(), strict=True):
            if column.dtype.kind not in "biuf":
                properties.append({"id": name, "type": "string", "values": list(map(str, column))})
                continue
            numbers = _as_numbers(column)
            if numbers.dtype.kind == "f" and column.dtype.kind != "f":  # ids that a float would round
                properties.append({"id": name, "type": "string", "values": list(map(str, column))})
                continue
            values = np.where(np.isfinite(numbers), numbers.astype(object), "NaN").tolist()  # JSON has no NaN
            properties.append(
                {"id": name, "type": "number", "data_type": numbers.dtype.name, "values": values}
            )
        inline = {"ids": [str(int(label)) for label in frame["label"]], "properties": properties}
        self._info = json.dumps({"@type": "neuroglancer_segment_properties", "inline": inline}).encode()

    def __call__(self, path: str) -> bytes | None:
        return self._info if path == "info" else None


class ServedPoints:
    """A point for each row of `positions`, which has a column for each of `dimensions`.

    The numeric columns of `frame` are the points' properties.
    """

    def __init__(self, positions: NDArray[Any], dimensions: dict[str, Any], frame: pd.DataFrame) -> None:
        numeric = frame.select_dtypes(["number", "bool"])
        values = np.column_stack([positions, numeric.to_numpy(float, na_value=np.nan)])
        self._rows = np.ascontiguousarray(values[np.isfinite(positions).all(axis=1)], "<f4")
        placed = self._rows[:, : len(dimensions)] if len(self._rows) else np.zeros((1, len(dimensions)))
        lower = np.floor(placed.min(axis=0)) - 1
        upper = np.ceil(placed.max(axis=0)) + 1
        one_chunk = {"grid_shape": [1] * len(dimensions), "chunk_size": (upper - lower).tolist()}
        self._chunk_path = "all/" + "_".join("0" * len(dimensions))
        self._info = {
            "@type": "neuroglancer_annotations_v1",
            "annotation_type": "point",
            "dimensions": dimensions,
            "lower_bound": lower.tolist(),
            "upper_bound": upper.tolist(),
            "properties": [{"id": name, "type": "float32"} for name in _property_names(numeric, lower=True)],
            "relationships": [],
            "by_id": {"key": "by_id"},
            # The limit says that this is the finest level, so that no point is left out when zoomed out.
            "spatial": [{"key": "all", "limit": 1} | one_chunk],
        }

    def __call__(self, path: str) -> bytes | None:
        count = len(self._rows)
        if path == "info":
            return json.dumps(self._info).encode()
        if path == self._chunk_path:
            return (
                count.to_bytes(8, "little") + self._rows.tobytes() + np.arange(count, dtype="<u8").tobytes()
            )
        match = _POINT_BY_ID.fullmatch(path)
        return self._rows[int(match[1])].tobytes() if match and int(match[1]) < count else None


def _as_numbers(column: pd.Series) -> NDArray[Any]:
    """Return a column in a type that neuroglancer knows: int32 if that is exact, and else float32."""
    numbers = column.to_numpy(float, na_value=np.nan)
    is_whole = column.dtype.kind != "f" and (np.abs(numbers) < 2**31).all()
    with np.errstate(over="ignore"):
        return numbers.astype(np.int32 if is_whole else np.float32)


def _property_names(frame: pd.DataFrame, *, lower: bool = False) -> list[str]:
    """Return the columns' names as distinct words, since neuroglancer puts them in queries and shaders."""
    names: list[str] = []
    for column in frame.columns:
        name = re.sub(r"[^A-Za-z0-9]+", "_", str(column)).strip("_")
        if not name[:1].isalpha():
            name = f"column{name}"
        if lower:
            name = name[0].lower() + name[1:]
        while name.lower() in {"id", "label", *map(str.lower, names)}:
            name += "2"
        names.append(name)
    return names

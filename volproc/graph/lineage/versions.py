"""Which version of each input a result was made from.

The version of a volume is its id and revision, and that of a layout is the digest of its file. A manifest
lists the inputs by name, and its recipe holds their versions under other keys. This module pairs them up.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from volproc.graph.result import KWARGS_PREFIX, Result
from volproc.storage.manifest import Manifest

Version = dict[str, Any]

# The key in a stage's recipe, by the name of an input. An input that only lends its grid has no key.
_RECIPE_KEYS = {
    "source": "source",
    "labels": "source",
    "intensity": "source 2",
    "mask": "mask",
    "layout": "layout",
    "input 0": "source",
}
# A recipe holds only a digest of a long list, so the manifest repeats the ids of these inputs.
_LISTED_INPUTS = (
    "tile ",
    "source of ",
    "mask of ",
    "labels of ",
    "intensity ",
    "parents",
    "table",
    KWARGS_PREFIX,
)


def listed_input_ids(inputs: Mapping[str, Result]) -> dict[str, Version]:
    """Return the `input_ids` for the manifest of an operation with these inputs."""
    ids = {name: result.output_id() for name, result in inputs.items() if name.startswith(_LISTED_INPUTS)}
    return {name: version for name, version in ids.items() if version is not None}


def version_used(manifest: Manifest, name: str) -> Version | None:
    """Return the version of the input `name`, or None if it is not volproc's or does not count."""
    described = _described_in_recipe(manifest, name)
    if not isinstance(described, dict):
        return manifest.input_ids.get(name)
    has_version = described.get("content") if name == "layout" else described.get("id")
    return described if has_version else None


def _described_in_recipe(manifest: Manifest, name: str) -> Any:
    kind, _, number = name.partition(" ")
    if kind == "tile":
        tiles = _first_value(manifest, "tiles")
        return tiles[int(number)] if isinstance(tiles, list) else None
    if name in _RECIPE_KEYS:
        return _first_value(manifest, _RECIPE_KEYS[name])
    if kind == "input":  # a later input of a `vp.Stage`
        return _first_value(manifest, f"source {int(number) + 1}")
    return None


def _first_value(manifest: Manifest, key: str) -> Any:
    """Return the value of `key` in the first stage that has one."""
    stages = (manifest.recipe or {}).values()
    return next((stage[key] for stage in stages if key in stage), None)

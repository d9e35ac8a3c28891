"""Where a Zarr or N5 output keeps its manifest: as JSON, in an attribute of its group or array.

An image can have two manifests. One is for the image itself, if volproc wrote it. The other is for the levels
that volproc added to it in place, and also lists their names under "levels".
"""

from __future__ import annotations

from volproc.storage.zarr_n5.nodes import Json, Node

MANIFEST_KEY = "volproc"
LEVELS_MANIFEST_KEY = "volproc_levels"


def added_level_names(group: Node | None) -> list[str]:
    """Return the names of the levels that volproc added to an image in place, finished or not."""
    manifest = group.attributes.get(LEVELS_MANIFEST_KEY) if group else None
    if not isinstance(manifest, dict):
        return []
    return list(manifest.get("levels", ()))


def without_progress(manifest: Json) -> Json:
    """Return a copy of a stored manifest by which the output is unfinished, and no stage has begun."""
    return manifest | {"complete": False, "tokens": {}}

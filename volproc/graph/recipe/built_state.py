"""State that the user's code builds while it runs, such as a network that it loads on its first call.

With workers, that state stays in their processes. With `workers=0` it is built in the user's own objects,
where it would pass for a change. So this process remembers what each such value was before it ran.
"""

from __future__ import annotations

import json
from typing import Any

from volproc.graph.recipe.syntax import digest

_before_running: dict[str, Any] = {}  # descriptions, by the digest of what they have become


def remember(before: Any, after: Any) -> None:
    """Note that running a value has changed its description from `before` to `after`."""
    if _key(before) != _key(after):
        _before_running[_key(after)] = before


def without_built_state(description: Any) -> Any:
    """Return the description that a value had before it ran. If it has not run, that is `description`."""
    return _before_running.get(_key(description), description)


def _key(description: Any) -> str:
    return digest(json.dumps(description, sort_keys=True))

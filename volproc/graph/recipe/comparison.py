"""The differences between two recipes, as the user is shown them."""

from __future__ import annotations

import json
from typing import Any

DETAILS = "(details)"  # the key of what a stage's recipe holds beyond that of release 0.1.0
ANNOTATIONS = "__annotate_func__"  # what Python 3.14 and later add to a class with annotations
_LONGEST_VALUE = 70  # characters in a message


def differences(old: Any, new: Any, where: str = "") -> list[str]:
    """Return one line for each place where two recipes differ. `where` is the path of keys to them."""
    if not isinstance(old, dict) or not isinstance(new, dict):
        # They are compared as text, because 2 and 2.0 give different results on integer voxels.
        if json.dumps(old, sort_keys=True) == json.dumps(new, sort_keys=True):
            return []
        return [f"{where}: {_brief(old)} -> {_brief(new)}"]
    if _are_different_outputs(old, new):
        return [f"{where}: it is not the one used before, or has been made anew"]
    if old.get("type") == new.get("type") == "numpy.ufunc":
        # Each release of NumPy gives a ufunc other attributes, so only those that both have are compared.
        shared = sorted(old["state"].keys() & new["state"].keys())
        old = {name: old["state"][name] for name in shared}
        new = {name: new["state"][name] for name in shared}
    lines = []
    for key in old | new:
        if key == DETAILS and key not in old:
            continue  # a recipe of release 0.1.0 is compared as that release did
        if key == ANNOTATIONS:
            continue  # release 0.1.0 took it for the user's code
        lines += differences(old.get(key), new.get(key), f"{where}.{key}".lstrip("."))
    return lines


def _are_different_outputs(old: dict[str, Any], new: dict[str, Any]) -> bool:
    """Return whether both stand for outputs of volproc, but not for the same one."""
    if "revision" not in old or "revision" not in new:
        return False
    return old.get("id") != new.get("id") or old["revision"] != new["revision"]


def _brief(value: Any) -> str:
    text = "none" if value is None else json.dumps(value, ensure_ascii=False)
    if len(text) <= _LONGEST_VALUE:
        return text
    return text[: _LONGEST_VALUE - 3] + "..."

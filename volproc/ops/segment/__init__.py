"""Instance segmentation in blocks: the operation, its stages and the built-in models."""

from __future__ import annotations

import importlib
from typing import Any

_MODULES = {
    "Cellpose": "cellpose",
    "Threshold": "threshold",
    "Watershed": "watershed",
    "segment": "operation",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)

"""Process microscopy volumes that are larger than memory, block by block.

The names in `__all__`, `volproc.compat` and the command line are public. The rest may change.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from volproc.errors import InputError, RunFailed, StaleOutput, VolprocError
from volproc.version import VERSION as __version__

if TYPE_CHECKING:
    from volproc.engine.plan import plan
    from volproc.engine.run import run
    from volproc.graph.layout import Layout
    from volproc.graph.stage import Stage
    from volproc.graph.table import Table
    from volproc.graph.volume import Volume, open
    from volproc.launch.command import Command
    from volproc.launch.external import External
    from volproc.launch.local import Local
    from volproc.launch.lsf import LSF
    from volproc.launch.slurm import Slurm
    from volproc.ops.convert import convert
    from volproc.ops.map_blocks import map_blocks
    from volproc.ops.measure import measure
    from volproc.ops.preview import preview
    from volproc.ops.pyramid import pyramid
    from volproc.ops.resample import resample
    from volproc.ops.segment import Cellpose, Threshold, Watershed, segment
    from volproc.ops.stitch import fuse, open_tiles, register
    from volproc.storage.options import Storage

# Names load on first use, so that `volproc --help` and each worker import only what they need.
_MODULES = {
    "Cellpose": "ops.segment",
    "Command": "launch.command",
    "External": "launch.external",
    "LSF": "launch.lsf",
    "Layout": "graph.layout",
    "Local": "launch.local",
    "Slurm": "launch.slurm",
    "Stage": "graph.stage",
    "Storage": "storage.options",
    "Table": "graph.table",
    "Threshold": "ops.segment",
    "Volume": "graph.volume",
    "Watershed": "ops.segment",
    "convert": "ops.convert",
    "fuse": "ops.stitch",
    "map_blocks": "ops.map_blocks",
    "measure": "ops.measure",
    "open": "graph.volume",
    "open_tiles": "ops.stitch",
    "plan": "engine.plan",
    "preview": "ops.preview",
    "pyramid": "ops.pyramid",
    "register": "ops.stitch",
    "resample": "ops.resample",
    "run": "engine.run",
    "segment": "ops.segment",
}

__all__ = [
    "LSF",
    "Cellpose",
    "Command",
    "External",
    "InputError",
    "Layout",
    "Local",
    "RunFailed",
    "Slurm",
    "Stage",
    "StaleOutput",
    "Storage",
    "Table",
    "Threshold",
    "VolprocError",
    "Volume",
    "Watershed",
    "__version__",
    "convert",
    "fuse",
    "map_blocks",
    "measure",
    "open",
    "open_tiles",
    "plan",
    "preview",
    "pyramid",
    "register",
    "resample",
    "run",
    "segment",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'volproc' has no attribute {name!r}")
    return getattr(importlib.import_module(f"volproc.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)

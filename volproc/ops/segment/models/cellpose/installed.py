"""Finding out which Cellpose is installed, and importing it."""

from __future__ import annotations

import functools
import importlib.metadata
import logging
from types import ModuleType
from typing import Any

from volproc.errors import InputError
from volproc.ops.segment.models.cellpose import version3, version4

# By major version. A file of weights belongs to the first version whose `MARKER_KEY` it holds.
ADAPTERS: dict[int, ModuleType] = {4: version4, 3: version3}
HOW_TO_INSTALL = "install the extra `cellpose` of volproc, or run: pip install 'cellpose>=3.1,<5'"


@functools.cache
def major_version() -> int:
    """Return 3 or 4. This does not import Cellpose, because importing torch takes seconds."""
    try:
        version = importlib.metadata.version("cellpose")
    except importlib.metadata.PackageNotFoundError:
        raise InputError(f"Cellpose is not installed: {HOW_TO_INSTALL}") from None
    if not version.startswith(("3.", "4.")) or version.startswith("3.0."):
        raise InputError(f"volproc cannot use Cellpose {version}: {HOW_TO_INSTALL}")
    return int(version[0])


def adapter() -> ModuleType:
    """Return the module that adapts volproc to the installed version: `version3` or `version4`."""
    return ADAPTERS[major_version()]


def cellpose_models() -> Any:
    """Import and return the module `cellpose.models`."""
    # On import, version 4 warns about an optional network. Whoever asks for that network gets an error later.
    logging.getLogger("cellpose.vit").setLevel(logging.ERROR)
    try:
        from cellpose import models
    except (ImportError, OSError, RuntimeError) as error:
        # A torchvision that was built for another torch raises RuntimeError.
        raise InputError(f"Cellpose cannot be imported ({error}): {HOW_TO_INSTALL}") from None
    return models

"""Finding out which Cellpose is installed, and importing it."""

from __future__ import annotations

import functools
import importlib.metadata
import logging
import re
from types import ModuleType
from typing import Any

import numpy as np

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


def release() -> tuple[int, ...]:
    """Return the numbers of the installed release, such as (4, 0, 8)."""
    version = importlib.metadata.version("cellpose")
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def refuse_known_faults(in_3d: bool, is_anisotropic: bool, resamples: bool) -> None:
    """Raise `InputError` if the installed release is known to fail on such a volume, or to be wrong."""
    installed = release()
    numpy_release = tuple(map(int, np.__version__.split(".")[:2]))
    if (4,) <= installed <= (4, 0, 4) and in_3d and is_anisotropic:
        fault = "crashes or gives wrong labels on anisotropic volumes"
    elif installed == (4, 0, 6) and not in_3d and numpy_release >= (2, 4):
        fault = f"crashes on planes with numpy {np.__version__}"
    elif (4, 0, 8) <= installed < (4, 2) and in_3d and not resamples:
        fault = "crashes in 3D with resample=False"
    else:
        return
    version = importlib.metadata.version("cellpose")
    raise InputError(f"Cellpose {version} {fault}: run pip install 'cellpose>=4.2,<5'")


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

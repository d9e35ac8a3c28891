"""The GPUs of this machine."""

from __future__ import annotations

import os


def hide_gpus() -> None:
    """Keep this process off the GPUs. Call it before any library looks for them."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

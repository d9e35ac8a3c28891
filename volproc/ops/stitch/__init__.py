"""Stitching: `open_tiles` finds the tiles, `register` measures where they lie, and `fuse` joins them."""

from volproc.ops.stitch.fusion import fuse
from volproc.ops.stitch.opening import open_tiles
from volproc.ops.stitch.registration import register

__all__ = ["fuse", "open_tiles", "register"]

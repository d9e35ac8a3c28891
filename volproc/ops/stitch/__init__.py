"""Stitching: `open_tiles` finds the tiles, `register` measures where they lie, and `fuse` joins them."""

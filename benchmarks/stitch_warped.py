"""The benchmark `stitch`, with tiles that are warped by up to 3 voxels."""

from pathlib import Path

from benchmarks.stitch import against_peer


def main(scratch: Path) -> None:
    against_peer(scratch, warp=3)

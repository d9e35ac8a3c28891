"""Fusing a mosaic straight from a microscope's file, against fusing the same tiles from OME-Zarr.

Each format is fused at two sizes, to show that memory does not grow with the file.
"""

import shutil
import sys
from pathlib import Path

import numpy as np

import volproc as vp
from benchmarks.harness import Usage, medians, show
from tests.microscopes import MOSAIC_WRITERS, VOXEL_SIZE
from tests.tiles import specimen

SHAPE, STEP, WORKERS = (16, 2048, 2048), 1843, 2
GRIDS = ((2, 2), (2, 4))
FORMATS = ("czi", "czi-zstd", "nd2", "lif", "bdv-hdf5", "ndtiff", "ome-tiff")


def noisy_tile() -> np.ndarray:
    """Return nuclei with photon noise, with the axes tczyx. They repeat, which no codec here can use."""
    rng = np.random.default_rng(0)
    counts = rng.poisson(specimen("nuclei", (SHAPE[0], 512, 512), rng) * 200 + 10) + 100
    return np.tile(counts.astype(np.uint16), (1, 1, 1, SHAPE[1] // 512, SHAPE[2] // 512))


def write_zarr_tiles(folder: Path, tiles: list[np.ndarray], corners: list[tuple[int, int]]) -> Path:
    """Write the tiles as `volproc convert` does, which is what a user would otherwise have to do."""
    for number, (tile, corner) in enumerate(zip(tiles, corners, strict=True)):
        translation = np.multiply((0, *corner), VOXEL_SIZE)
        volume = vp.open(tile[0, 0], voxel_size=VOXEL_SIZE, translation=translation)
        vp.run(vp.convert(volume, folder / "tiles" / f"{number}.ome.zarr"), workers=0, progress=False)
    return folder / "tiles"


def time_fusion(write, scratch: Path, grid: tuple[int, int], tile: np.ndarray) -> Usage:
    folder = scratch / "mosaic"
    folder.mkdir()
    corners = [(row * STEP, column * STEP) for row, column in np.ndindex(*grid)]
    source = write(folder, [tile] * len(corners), corners)
    flags = ["--no-register", "--workers", WORKERS]
    command = [sys.executable, "-m", "volproc", "stitch", source, folder / "out/fused.ome.zarr", *flags]
    [usage] = medians({"fuse": command}, folder / "out").values()
    shutil.rmtree(folder)
    return usage


def main(scratch: Path) -> None:
    tile = noisy_tile()
    writers = {"OME-Zarr": write_zarr_tiles} | {name: MOSAIC_WRITERS[name] for name in FORMATS}
    for grid in GRIDS:
        results = {name: time_fusion(write, scratch, grid, tile) for name, write in writers.items()}
        show(f"Fusing {grid[0]} x {grid[1]} tiles of {SHAPE} uint16, {WORKERS} workers", results)

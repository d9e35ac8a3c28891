"""The whole stitch command against multiview-stitcher, its accuracy, and its time from 100 to 1,000 tiles.

Both tools register 2 x 3 OME-Zarr tiles of 64 x 256 x 256 voxels, and fuse them into a Zarr store.
"""

import json
import shutil
import sys
from pathlib import Path

import numpy as np

import volproc as vp
from benchmarks.harness import measure, peer, show
from tests.tiles import make_tiles, position_error, rms, seam_error

SHAPE, SEEDS, WORKERS = (64, 256, 256), (0, 1, 2), 2
GRIDS, SMALL_SHAPE = ((10, 10), (15, 20), (25, 40)), (160, 160)

MULTIVIEW_STITCHER = f"""
import json, sys, dask
from multiview_stitcher import fusion, msi_utils, ngff_utils, registration
dask.config.set(num_workers={WORKERS})
out, *paths = sys.argv[1:]
tiles = [ngff_utils.read_msim_from_ome_zarr(path, transform_key="stage") for path in paths]
moves = registration.register(tiles, transform_key="stage", new_transform_key="found", reg_channel_index=0)
images = [msi_utils.get_sim_from_msim(tile) for tile in tiles]
fusion.fuse(images, transform_key="found", output_zarr_url=out)
print("\\n" + json.dumps([move.values.reshape(4, 4)[:3, 3].tolist() for move in moves]))
"""


def stitch_command(tiles: list[Path], out: Path) -> list:
    return [sys.executable, "-m", "volproc", "stitch", *tiles, out / "fused.ome.zarr", "--workers", WORKERS]


def print_accuracy(label: str, truth: dict, positions: np.ndarray, place, *, warped: bool) -> None:
    """Print the seam error, and the position error unless the tiles are warped, which makes it moot."""
    errors = f"seam error {rms(seam_error(truth, place)):.3f}"
    if not warped:
        errors = f"position error {rms(position_error(truth, positions)):.3f}, {errors}"
    print(f"{label}: {errors} voxels rms")


def against_peer(scratch: Path) -> None:
    """Measure volproc's accuracy for each seed. With the first seed, also compare it with the peer."""
    python = peer("multiview-stitcher", "multiview-stitcher==0.1.62")
    out = scratch / "out"
    for warp in (0, 3):
        for seed in SEEDS:
            truth = make_tiles(scratch / "tiles", seed=seed, shape=SHAPE, warp=warp)
            tiles = [scratch / "tiles" / tile["path"] for tile in truth["tiles"]]
            if seed == SEEDS[0]:  # fills the cache of compiled code
                measure(stitch_command(tiles[:2], out / "first"))
            own_run = measure(stitch_command(tiles, out))
            layout = vp.Layout(out / "fused.layout.json")
            print_accuracy(f"seed {seed}, volproc", truth, layout.positions, layout.place, warped=warp > 0)
            if seed == SEEDS[0]:
                peer_run = measure([python, "-c", MULTIVIEW_STITCHER, out / "theirs.zarr", *tiles])
                print_peer_accuracy(
                    f"seed {seed}, multiview-stitcher", truth, peer_run.output, warped=warp > 0
                )
                show(
                    f"Stitching 2 x 3 tiles of {SHAPE}, warped by {warp} voxels, {WORKERS} workers",
                    {"volproc": own_run, "multiview-stitcher": peer_run},
                )
            shutil.rmtree(out)


def print_peer_accuracy(label: str, truth: dict, output: str, *, warped: bool) -> None:
    """The last line of the peer's output has each tile's move from its stage position."""
    moves = json.loads(output.splitlines()[-1])
    positions = np.add([tile["nominal"] for tile in truth["tiles"]], moves)
    print_accuracy(label, truth, positions, lambda i, points: positions[i] + points, warped=warped)


def scaling(scratch: Path) -> None:
    """Measure how the time grows with the number of tiles."""
    results = {}
    for rows, columns in GRIDS:
        folder = scratch / f"{rows}x{columns}"
        make_tiles(
            folder / "tiles", kind="texture", grid=(rows, columns), shape=SMALL_SHAPE, warp=2, stage_error=4
        )
        results[f"{rows * columns:,} tiles"] = measure(stitch_command([folder / "tiles"], folder))
        shutil.rmtree(folder)
    show(f"Stitching warped tiles of {SMALL_SHAPE}, {WORKERS} workers", results)


def main(scratch: Path) -> None:
    against_peer(scratch)
    scaling(scratch)

"""The whole stitch command against multiview-stitcher, and its accuracy.

Both tools register 2 x 3 OME-Zarr tiles of 64 x 256 x 256 voxels, and fuse them into a Zarr store.
"""

import json
import shutil
import sys
from pathlib import Path

import numpy as np

import volproc as vp
from benchmarks.harness import measure, medians, peer, show
from tests.tiles import make_tiles, position_error, rms, seam_error

SHAPE, SEEDS, WORKERS = (64, 256, 256), (0, 1, 2), 2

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


def against_peer(scratch: Path, warp: int) -> None:
    """Measure volproc's accuracy for each seed. With the first seed, also compare it with the peer."""
    python = peer("multiview-stitcher", "multiview-stitcher==0.1.62")
    out = scratch / "out"
    for seed in SEEDS:
        truth = make_tiles(scratch / "tiles", seed=seed, shape=SHAPE, warp=warp)
        tiles = [scratch / "tiles" / tile["path"] for tile in truth["tiles"]]
        if seed == SEEDS[0]:  # fills the cache of compiled code
            measure(stitch_command(tiles[:2], out / "first"))
        rounds = 3 if seed == SEEDS[0] else 1
        own_runs = medians({"volproc": stitch_command(tiles, out)}, out, rounds)
        layout = vp.Layout(out / "fused.layout.json")
        print_accuracy(f"seed {seed}, volproc", truth, layout.positions, layout.place, warped=warp > 0)
        if seed == SEEDS[0]:
            peer_run = measure([python, "-c", MULTIVIEW_STITCHER, out / "theirs.zarr", *tiles])
            print_peer_accuracy(f"seed {seed}, multiview-stitcher", truth, peer_run.output, warped=warp > 0)
            show(
                f"Stitching 2 x 3 tiles of {SHAPE}, warped by {warp} voxels, {WORKERS} workers",
                own_runs | {"multiview-stitcher": peer_run},
            )
        shutil.rmtree(out)


def print_peer_accuracy(label: str, truth: dict, output: str, *, warped: bool) -> None:
    """The last line of the peer's output has each tile's move from its stage position."""
    moves = json.loads(output.splitlines()[-1])
    positions = np.add([tile["nominal"] for tile in truth["tiles"]], moves)
    print_accuracy(label, truth, positions, lambda i, points: positions[i] + points, warped=warped)


def main(scratch: Path) -> None:
    against_peer(scratch, warp=0)

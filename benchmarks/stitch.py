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


def ours(tiles: list[Path], out: Path) -> list:
    return [sys.executable, "-m", "volproc", "stitch", *tiles, out / "fused.ome.zarr", "--workers", WORKERS]


def against_peer(scratch: Path) -> None:
    python, out = peer("multiview-stitcher", "multiview-stitcher==0.1.62"), scratch / "out"
    for warp in (0, 3):
        for seed in SEEDS:
            truth = make_tiles(scratch / "tiles", seed=seed, shape=SHAPE, warp=warp)
            tiles = [scratch / "tiles" / tile["path"] for tile in truth["tiles"]]
            if seed == SEEDS[0]:  # fills the cache of compiled code
                measure(ours(tiles[:2], out / "first"))
            results = {"volproc": measure(ours(tiles, out))}
            layout = vp.Layout(out / "fused.layout.json")
            errors = {"volproc": (layout.positions, layout.place)}
            if seed == SEEDS[0]:
                theirs = measure([python, "-c", MULTIVIEW_STITCHER, out / "theirs.zarr", *tiles])
                at = np.add(
                    [tile["nominal"] for tile in truth["tiles"]], json.loads(theirs.output.splitlines()[-1])
                )
                results["multiview-stitcher"] = theirs
                errors["multiview-stitcher"] = at, lambda i, points, at=at: at[i] + points
                show(f"Stitching 2 x 3 tiles of {SHAPE}, warped by {warp} voxels, {WORKERS} workers", results)
            for name, (positions, place) in errors.items():
                rigid = "" if warp else f"position error {rms(position_error(truth, positions)):.3f}, "
                print(
                    f"seed {seed}, {name}: {rigid}seam error {rms(seam_error(truth, place)):.3f} voxels rms"
                )
            shutil.rmtree(out)


def scaling(scratch: Path) -> None:
    results = {}
    for rows, columns in GRIDS:
        folder = scratch / f"{rows}x{columns}"
        make_tiles(
            folder / "tiles", kind="texture", grid=(rows, columns), shape=SMALL_SHAPE, warp=2, stage_error=4
        )
        results[f"{rows * columns:,} tiles"] = measure(ours([folder / "tiles"], folder))
        shutil.rmtree(folder)
    show(f"Stitching warped tiles of {SMALL_SHAPE}, {WORKERS} workers", results)


def main(scratch: Path) -> None:
    against_peer(scratch)
    scaling(scratch)

"""Measuring, meshing and exporting packed cells, against scikit-image and zmesh with all of them in memory.

All tools read the same Zarr arrays, and write the same kind of files.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import zarr

from benchmarks.harness import measure, show
from volproc.algorithms.segmentation.cells import cells

PIECE, REPEATS, CHUNKS = (64, 128, 128), (4, 4, 8), (128, 128, 128)
VOLPROC = [sys.executable, "-m", "volproc"]

REGIONPROPS = """
import sys, pandas, skimage.measure, zarr
labels, image = (zarr.open(name, mode="r")[...] for name in ("labels.zarr", "raw.zarr"))
properties = ["label", "area", "centroid", "bbox", *sys.argv[1:]]
properties += [f"intensity_{name}" for name in ("mean", "min", "max", "std")]
pandas.DataFrame(skimage.measure.regionprops_table(labels, image, properties)).to_parquet("skimage.parquet")
"""
SHAPE_PROPERTIES = ["equivalent_diameter_area", "axis_major_length", "axis_minor_length", "intensity_median"]
ZMESH = """
import pathlib, zarr, zmesh
mesher = zmesh.Mesher((1, 1, 1))
mesher.mesh(zarr.open("labels.zarr", mode="r")[...], close=True)
pathlib.Path("zmesh").mkdir()
for label in mesher.ids():
    pathlib.Path(f"zmesh/{label}:0:0").write_bytes(mesher.get(label).to_precomputed())
    pathlib.Path(f"zmesh/{label}:0").write_text(f'{{"fragments": ["{label}:0:0"]}}')
    mesher.erase(label)
"""


def write_cells(scratch, repeats):
    """Write copies of one piece of cells, each with ids of its own, and noise as their image."""
    piece = cells(PIECE, diameter=19, keep=0.8)
    copies = np.arange(np.prod(repeats), dtype=np.uint32).reshape(repeats) * (piece.max() + 1)
    labels = np.tile(piece, repeats)
    labels += np.kron(copies, piece > 0)
    zarr.create_array(scratch / "labels.zarr", data=labels, chunks=CHUNKS)
    image = np.random.default_rng(0).integers(0, 4096, labels.shape, np.uint16)
    zarr.create_array(scratch / "raw.zarr", data=image, chunks=CHUNKS)
    return labels.shape


def main(scratch: Path, repeats=REPEATS) -> None:
    shape = write_cells(scratch, repeats)

    def ours(*words):
        return measure([*VOLPROC, *words, "--workers", 2], cwd=scratch)

    def theirs(script, *words):
        return measure([sys.executable, "-c", script, *words], cwd=scratch)

    for features, properties in (([], []), (["--features", "shape,median"], SHAPE_PROPERTIES)):
        out = f"volproc{len(features)}.parquet"
        usages = {
            "volproc": ours("measure", "labels.zarr", out, "--intensity", "raw.zarr", *features),
            "regionprops_table": theirs(REGIONPROPS, *properties),
        }
        table, reference = pd.read_parquet(scratch / out), pd.read_parquet(scratch / "skimage.parquet")
        np.testing.assert_allclose(table["mean_intensity"], reference["intensity_mean"])
        show(f"Measuring {len(table):,} cells in {shape} {' '.join(features)}", usages)
    show("Meshing them", {"volproc": ours("mesh", "labels.zarr", "meshes"), "zmesh": theirs(ZMESH)})
    show("Writing their image as OME-TIFF", {"volproc": ours("convert", "raw.zarr", "raw.ome.tif")})

"""A pyramid of 512 x 1024 x 1024 uint16 voxels, against a bare tensorstore script and ngff-zarr.

Each tool reads the same Zarr array, and writes level 0 and three halvings in chunks of 128 voxels a side.
volproc copies the files of level 0 if they have the output's chunks and codec, so there are two sources.
"""

import shutil
import sys
from pathlib import Path

import numpy as np
import tensorstore as ts

from benchmarks.harness import medians, peer, show
from volproc.algorithms.segmentation.cells import cells, render

SHAPE, CHUNK, STEPS, WORKERS = (512, 1024, 1024), 128, 3, 2
BLOSC = {"cname": "zstd", "clevel": 1, "shuffle": "shuffle", "typesize": 2, "blocksize": 2**18}
CODECS = [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "blosc", "configuration": BLOSC}]
OTHER_CODECS = [CODECS[0], {"name": "blosc", "configuration": BLOSC | {"cname": "lz4"}}]

BARE = f"""
import sys, tensorstore as ts
level = ts.open({{"driver": "zarr3", "kvstore": "file://" + sys.argv[1]}}).result()
for n in range({STEPS + 1}):
    data = ts.downsample(level, [2, 2, 2], "mean") if n else level
    spec = {{"driver": "zarr3", "kvstore": f"file://{{sys.argv[2]}}/s{{n}}"}}
    spec["metadata"] = {{"codecs": {CODECS}}}
    layout = ts.ChunkLayout(chunk_shape=[min({CHUNK}, length) for length in data.shape])
    level = ts.open(spec, create=True, shape=data.shape, dtype=data.dtype, chunk_layout=layout).result()
    level.write(data).result()
"""
NGFF_ZARR = f"""
import sys, dask, dask.array, ngff_zarr, zarr
dask.config.set(num_workers={WORKERS})
image = ngff_zarr.to_ngff_image(dask.array.from_zarr(sys.argv[1]), dims=("z", "y", "x"))
factors = [2 ** (n + 1) for n in range({STEPS})]
levels = ngff_zarr.to_multiscales(image, factors, ngff_zarr.Methods[sys.argv[3]], chunks={CHUNK})
ngff_zarr.to_ngff_zarr(sys.argv[2], levels, version="0.5", compressors=zarr.codecs.BloscCodec(**{BLOSC}))
"""
NGFF_ZARR_METHODS = ("DASK_BIN_SHRINK", "ITKWASM_BIN_SHRINK", "DASK_IMAGE_NEAREST")


def write_cells(path: Path, shape: tuple[int, ...], codecs: list = CODECS) -> None:
    """Noisy cells, as a camera with 12 bits would give them."""
    spec = {"driver": "zarr3", "kvstore": f"file://{path}", "metadata": {"codecs": codecs}}
    layout = ts.ChunkLayout(chunk_shape=[CHUNK] * 3)
    array = ts.open(spec, create=True, shape=shape, dtype="uint16", chunk_layout=layout).result()
    tile = render(cells((CHUNK,) * 3)).astype(np.uint16) * 8 + 100
    for cell in np.ndindex(*(n // CHUNK for n in shape)):
        box = tuple(slice(c * CHUNK, (c + 1) * CHUNK) for c in cell)
        array[box] = np.roll(tile, cell, (0, 1, 2))


def main(scratch: Path) -> None:
    source, out = scratch / "raw.zarr", scratch / "out"
    ours = [
        sys.executable,
        "-m",
        "volproc",
        "pyramid",
        source,
        out / "volproc.ome.zarr",
        "--workers",
        WORKERS,
    ]
    commands = {
        "tensorstore.downsample": [sys.executable, "-c", BARE, source, out / "bare.zarr"],
        "volproc": [*ours, "--factors", " ".join(["2"] * STEPS), "--chunks", CHUNK],
    }
    python = peer("ngff-zarr", "ngff-zarr[dask-image]==0.50.0", "zarr>=3")
    ngff_zarr = {
        f"ngff-zarr {method.lower()}": [python, "-c", NGFF_ZARR, source, out / f"{method}.ome.zarr", method]
        for method in NGFF_ZARR_METHODS
    }
    title = f"Pyramid of {SHAPE} uint16, {WORKERS} workers"

    write_cells(source, (CHUNK,) * 3)
    medians(commands | ngff_zarr, out, rounds=1)  # fills the tools' caches of compiled code
    shutil.rmtree(source)

    write_cells(source, SHAPE)
    results = medians(commands, out) | medians(ngff_zarr, out, rounds=1)
    show(f"{title}, from the output's codec", results)
    shutil.rmtree(source)

    write_cells(source, SHAPE, OTHER_CODECS)
    show(f"{title}, from another codec", medians(commands, out))

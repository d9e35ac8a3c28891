"""Segmenting and measuring the fields of a plate, beside a plain loop that writes the same outputs.

VOLPROC_FIELDS sets the number of fields, which is 1,536 by default.
"""

import os
import resource
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import tifffile

from benchmarks.harness import measure, show

THRESHOLD = 500
FIELDS_IN_A_WELL = 4
PATTERN = "{well}_s{field}"


def main(scratch):
    count = int(os.environ.get("VOLPROC_FIELDS", 1536))
    write_fields(scratch / "raw", count)
    results = {}
    for tool in ("loop", "volproc"):
        results[tool] = measure([sys.executable, "-m", "benchmarks.plate", tool, scratch])
    show(f"{count:,} fields of 256 x 256 with two channels, under ulimit -n 1024", results)
    print(f"volproc's driver: {results['volproc'].output.strip()} MB at most")
    ours, theirs = (pd.read_parquet(scratch / f"{tool}.parquet") for tool in ("volproc", "loop"))
    assert np.array_equal(ours["voxels"], theirs["area"])
    assert np.allclose(ours["mean_intensity_1"], theirs["intensity_mean-1"])


def write_fields(folder, count):
    folder.mkdir()
    random = np.random.default_rng(0)
    y, x = np.ogrid[-7:8, -7:8]
    disk = 1000 * (y**2 + x**2 < 49)
    for number in range(count):
        well, field = divmod(number, FIELDS_IN_A_WELL)
        row, column = divmod(well, 24 if count <= 1536 else 240)
        image = random.integers(80, 120, (2, 256, 256))
        for top, left in random.integers(0, 241, (40, 2)):
            image[:, top : top + 15, left : left + 15] += disk
        name = f"{chr(ord('A') + row)}{column + 1:03}_s{field}.tif"
        tifffile.imwrite(folder / name, image.astype(np.uint16), imagej=True, metadata={"axes": "CYX"})


def with_volproc(scratch):
    import volproc as vp

    plate = vp.open_images(scratch / "raw", pattern=PATTERN)
    first_channel = vp.open_images(plate, channel=0)
    nuclei = vp.segment(first_channel, scratch / "volproc.ome.zarr", model=vp.Threshold(THRESHOLD))
    vp.run(vp.measure(nuclei, scratch / "volproc.parquet", intensity=plate), workers=2)
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1000)


def with_a_loop(scratch):
    with ProcessPoolExecutor(2) as pool:
        tables = list(pool.map(_one_field, sorted((scratch / "raw").iterdir()), chunksize=16))
    pd.concat(tables).to_parquet(scratch / "loop.parquet")


def _one_field(file):
    """Write the labels as OME-Zarr with their boxes and sizes, as volproc does, and return their table."""
    import zarr
    from scipy import ndimage
    from skimage.measure import regionprops_table

    image = tifffile.imread(file)
    labels = ndimage.label(image[0] > THRESHOLD, output=np.uint32)[0]
    intensities = [f"intensity_{name}" for name in ("mean", "min", "max", "std")]
    properties = ["label", "area", "centroid", "bbox", *intensities]
    table = pd.DataFrame(regionprops_table(labels, np.moveaxis(image, 0, -1), properties))

    well, field = file.stem.split("_s")
    dataset = {"path": "s0", "coordinateTransformations": [{"type": "scale", "scale": [1.0, 1.0]}]}
    multiscale = {"axes": [{"name": axis, "type": "space"} for axis in "yx"], "datasets": [dataset]}
    attributes = {"ome": {"version": "0.5", "multiscales": [multiscale]}}
    group = zarr.create_group(
        file.parents[1] / "loop.ome.zarr" / well[0] / well[1:] / field, attributes=attributes
    )
    group.create_array("s0", data=labels, chunks=labels.shape, dimension_names=["y", "x"])
    tables = group.create_group("tables")
    tables.create_array("boxes", data=table.filter(like="bbox").to_numpy())
    tables.create_array("sizes", data=table["area"].to_numpy(np.int64))
    return table.assign(image=file.stem)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    {"loop": with_a_loop, "volproc": with_volproc}[sys.argv[1]](Path(sys.argv[2]))

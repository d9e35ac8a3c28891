"""An edit of any file of an input makes results stale, and a plain copy does not."""

import os
import shutil

import dask.array
import h5py
import numpy as np
import psutil
import pytest
import tifffile
import zarr

import volproc as vp
from tests.runs import QUIET, Trace

LARGE = (80, 1024, 1024)  # bytes; above 64 MiB, a recipe holds only samples of an input
UNSAMPLED = (37, 700, 11)


def eight_objects():
    image = np.zeros((16, 64), np.uint8)
    image[4:12, 2::8] = 200
    return image


def erase_five(labels_path):
    array = zarr.open_array(f"{labels_path}/s0", mode="r+")
    array[...] = np.where(array[...] > 3, 0, array[...])


def plain_copy(source, target):
    """Copy as `cp -r` does, which gives each file a new time."""
    shutil.copytree(source, target, copy_function=shutil.copyfile)


@pytest.mark.parametrize("way", ["in the graph", "by path", "copied"])
def test_proofread_labels_are_measured_again(tmp_path, way):
    def cells():
        return vp.segment(eight_objects(), tmp_path / "cells.ome.zarr", model=vp.Threshold(100), block=16)

    vp.run(vp.measure(cells(), tmp_path / "cells.csv"), **QUIET)
    edited = tmp_path / "cells.ome.zarr"
    if way == "copied":
        plain_copy(edited, edited := tmp_path / "proofread.ome.zarr")
    labels = cells() if way == "in the graph" else edited
    assert vp.run(vp.measure(labels, tmp_path / "cells.csv"), **QUIET).computed == 0

    erase_five(edited)
    table = vp.measure(labels, tmp_path / "cells.csv")
    with pytest.raises(vp.StaleOutput, match="its files have been edited"):
        vp.run(table, **QUIET)
    vp.run(table, on_change="redo", **QUIET)
    assert table.read()["label"].tolist() == [1, 2, 3]
    assert vp.run(table, **QUIET).computed == 0


def test_only_the_level_that_is_read_counts(tmp_path):
    vp.run(vp.pyramid(eight_objects(), tmp_path / "image.ome.zarr", factors=[2]), **QUIET)
    copy = vp.convert(tmp_path / "image.ome.zarr", tmp_path / "copy.zarr")
    vp.run(copy, **QUIET)
    zarr.open_array(tmp_path / "image.ome.zarr/s1", mode="r+")[0, 0] = 1
    zarr.open_group(tmp_path / "image.ome.zarr", mode="r+").attrs["note"] = "looked at"
    assert vp.run(copy, **QUIET).computed == 0


@pytest.mark.parametrize("storage", [vp.Storage(), vp.Storage("ome-zarr-0.4"), vp.Storage("n5")])
def test_only_the_chunks_of_a_region_count(tmp_path, storage):
    stored = vp.convert(eight_objects(), tmp_path / "image", block=(16, 16), storage=storage)
    vp.run(stored, **QUIET)
    region = vp.convert(vp.open(stored.path, roi=np.s_[:, 16:40]), tmp_path / "region.zarr")
    vp.run(region, **QUIET)
    chunks = sorted(file for file in (tmp_path / "image/s0").rglob("[0-9]") if file.is_file())
    assert len(chunks) == 4
    chunks[0].unlink()
    chunks[3].unlink()
    assert vp.run(region, **QUIET).computed == 0
    chunks[2].unlink()
    with pytest.raises(vp.StaleOutput):
        vp.run(region, **QUIET)


def write_slices(folder, value):
    (folder / "raw").mkdir(parents=True, exist_ok=True)
    for z in [UNSAMPLED[0]] if value else range(LARGE[0]):
        plane = np.zeros(LARGE[1:], np.uint8)
        plane[UNSAMPLED[1:]] = value
        tifffile.imwrite(folder / f"raw/z{z:03}.tif", plane)
    return lambda folder: folder / "raw"


def write_zarr(folder, value):
    if not value:
        options = {"chunks": (1, 1024, 1024), "compressors": None, "fill_value": 1, "zarr_format": 2}
        zarr.create_array(folder / "raw", shape=LARGE, dtype="uint8", **options)[...] = 0
    zarr.open_array(folder / "raw", mode="r+")[UNSAMPLED] = value
    return lambda folder: folder / "raw"


def write_for_dask(folder, value):
    write_zarr(folder, value)
    return lambda folder: dask.array.from_zarr(zarr.open_array(folder / "raw"))


def write_hdf5(folder, value):
    folder.mkdir(exist_ok=True)
    with h5py.File(folder / "raw.h5", "a") as file:
        file.require_dataset("raw", LARGE, "uint8")[UNSAMPLED] = value
    return lambda folder: folder / "raw.h5"


def largest(source, folder):
    return vp.measure(source, folder / "objects.csv", block=(20, 1024, 1024))


@pytest.mark.parametrize(
    "write",
    [
        write_slices,
        *(pytest.param(each, marks=pytest.mark.slow) for each in (write_zarr, write_for_dask, write_hdf5)),
    ],
)
def test_a_large_input_may_be_copied_but_not_edited(tmp_path, write):
    source_in = write(tmp_path / "first", 0)
    vp.run(largest(source_in(tmp_path / "first"), tmp_path), **QUIET)
    plain_copy(tmp_path / "first", tmp_path / "second")
    assert vp.run(largest(source_in(tmp_path / "second"), tmp_path), **QUIET).computed == 0

    times = {file: file.stat().st_mtime_ns for file in (tmp_path / "second").rglob("*")}
    write(tmp_path / "second", 7)
    for file, time in times.items():  # as `rsync --times` would
        os.utime(file, ns=(time, time))
    table = largest(source_in(tmp_path / "second"), tmp_path)
    with pytest.raises(vp.StaleOutput, match="its files have been edited"):
        vp.run(table, **QUIET)
    vp.run(table, on_change="redo", **QUIET)
    assert table.read()["label"].tolist() == [7]


def bytes_read_by_this_thread():
    """The count of the whole process would include the workers that have ended."""
    with open("/proc/thread-self/io") as file:
        return int(file.readline().removeprefix("rchar:"))


def bytes_read_by(action):
    before = psutil.Process().io_counters().read_chars
    action()
    return psutil.Process().io_counters().read_chars - before


def test_an_unchanged_input_is_not_read_and_a_copy_only_once(tmp_path):
    image = np.random.default_rng(0).integers(1, 3, (4, 1024, 1024), np.uint8)
    storage = vp.Storage(codec="none")
    vp.run(vp.convert(image, tmp_path / "a.zarr", storage=storage), **QUIET)
    vp.run(vp.convert(tmp_path / "a.zarr", tmp_path / "out.zarr"), **QUIET)
    plain_copy(tmp_path / "a.zarr", tmp_path / "b.zarr")

    def run_on(name):
        return bytes_read_by(lambda: vp.run(vp.convert(tmp_path / name, tmp_path / "out.zarr"), **QUIET))

    assert run_on("a.zarr") < image.nbytes / 4
    assert run_on("b.zarr") >= image.nbytes
    assert run_on("b.zarr") < image.nbytes / 4


@pytest.mark.slow
def test_workers_take_the_digests_of_a_large_input(tmp_path, db):
    write_slices(tmp_path, 0)
    stored = vp.convert(tmp_path / "raw", tmp_path / "a.zarr", storage=vp.Storage(codec="none"))
    vp.run(stored, **QUIET)
    zarr.open_array(tmp_path / "a.zarr/s0", mode="r+")[...] = 1
    table = largest(tmp_path / "a.zarr", tmp_path)
    before = bytes_read_by_this_thread()
    report = vp.run(table, workers=1, db=db, progress=False)
    assert bytes_read_by_this_thread() - before < np.prod(LARGE) / 2
    assert [stage.name for stage in report.stages] == ["measure"]

    plain_copy(tmp_path / "a.zarr", tmp_path / "b.zarr")
    assert vp.run(largest(tmp_path / "b.zarr", tmp_path), **QUIET).computed == 0


def test_a_huge_file_counts_by_its_size_and_time(tmp_path):
    np.lib.format.open_memmap(tmp_path / "a.npy", "w+", np.uint8, (2100, 1024, 1024))  # a sparse file

    def corner_of(name):
        return vp.convert(vp.open(tmp_path / name, roi=np.s_[:2, :8, :8]), tmp_path / "corner.zarr")

    assert bytes_read_by(lambda: vp.run(corner_of("a.npy"), **QUIET)) < 2**28
    (tmp_path / "a.npy").rename(tmp_path / "b.npy")
    assert vp.run(corner_of("b.npy"), **QUIET).computed == 0
    os.utime(tmp_path / "b.npy", (1, 1))
    with pytest.raises(vp.StaleOutput, match='if they are a copy, use "keep"'):
        vp.run(corner_of("b.npy"), **QUIET)
    assert vp.run(corner_of("b.npy"), on_change="keep", **QUIET).computed == 0
    assert vp.run(corner_of("b.npy"), **QUIET).computed == 0


def test_an_edit_between_two_runs_of_an_unfinished_output_is_noticed(tmp_path):
    vp.run(vp.convert(eight_objects(), tmp_path / "a.zarr", block=16), **QUIET)
    trace = Trace(tmp_path / "trace")
    copy = vp.map_blocks(tmp_path / "a.zarr", tmp_path / "copy.zarr", fn=trace, block=16)
    trace.tell("raise", "0_48")
    with pytest.raises(vp.RunFailed):
        vp.run(copy, retries=0, **QUIET)
    trace.untell("raise", "0_48")
    zarr.open_array(tmp_path / "a.zarr/s0", mode="r+")[0, 0] = 9
    with pytest.raises(vp.StaleOutput):
        vp.run(copy, **QUIET)
    vp.run(copy, on_change="redo", **QUIET)
    assert copy[0, 0] == 9


@pytest.mark.parametrize(("halo", "may_resume"), [(0, True), (1, False)])
def test_a_file_that_only_failed_blocks_have_read_may_be_mended(tmp_path, halo, may_resume):
    vp.run(vp.convert(eight_objects(), tmp_path / "a.zarr", block=16), **QUIET)
    trace = Trace(tmp_path / "trace")
    copy = vp.map_blocks(tmp_path / "a.zarr", tmp_path / "copy.zarr", fn=trace, block=16, halo=halo)
    trace.tell("raise", f"0_{48 - halo}")
    with pytest.raises(vp.RunFailed):
        vp.run(copy, retries=0, **QUIET)
    trace.untell("raise", f"0_{48 - halo}")
    zarr.open_array(tmp_path / "a.zarr/s0", mode="r+")[0, 48] = 9
    if not may_resume:
        with pytest.raises(vp.StaleOutput):
            vp.run(copy, **QUIET)
        return
    assert vp.run(copy, **QUIET).computed == 1
    assert copy[0, 48] == 9
    zarr.open_array(tmp_path / "a.zarr/s0", mode="r+")[0, 48] = 8
    with pytest.raises(vp.StaleOutput):
        vp.run(copy, **QUIET)


def test_an_edit_during_the_run_leaves_the_output_unfinished(tmp_path):
    vp.run(vp.convert(eight_objects(), tmp_path / "a.zarr"), **QUIET)

    def edit_meanwhile(voxels):
        zarr.open_array(tmp_path / "a.zarr/s0", mode="r+")[0, 0] = 9
        return voxels

    copy = vp.map_blocks(tmp_path / "a.zarr", tmp_path / "copy.zarr", fn=edit_meanwhile, dtype="uint8")
    with pytest.raises(vp.StaleOutput, match="changed while"):
        vp.run(copy, **QUIET)


def test_a_volume_that_the_users_code_reads_counts_too(tmp_path):
    vp.run(vp.convert(eight_objects(), tmp_path / "dark.zarr"), **QUIET)
    dark = vp.open(tmp_path / "dark.zarr")
    difference = vp.map_blocks(eight_objects(), tmp_path / "out.zarr", fn=lambda x, crop: x - dark[crop])
    vp.run(difference, **QUIET)
    zarr.open_array(tmp_path / "dark.zarr/s0", mode="r+")[0, 0] = 9
    with pytest.raises(vp.StaleOutput, match=r"dark\.zarr: its files"):
        vp.run(difference, **QUIET)

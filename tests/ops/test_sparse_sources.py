"""Blocks under which a Zarr or N5 source has no chunk are skipped, and that changes no result."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
import tensorstore as ts
import zarr
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

import volproc as vp
from tests.properties import examples
from tests.runs import QUIET

SHAPE = (2, 1, 12, 27, 30)
CHUNKS = (1, 1, 4, 5, 6)
KINDS = ["zarr2", "zarr3", "sharded", "n5", "flipped"]


def specks(seed):
    """A few small boxes in a volume of zeros, at two time points."""
    rng = np.random.default_rng(seed)
    data = np.zeros(SHAPE, np.uint8)
    for _ in range(3):
        time, _, *corner = rng.integers(SHAPE)
        box = [slice(start, start + rng.integers(1, 5)) for start in corner]
        data[time, 0, *box] = rng.integers(100, 255)
    return data


def stored(folder, data, kind, fill_value=0):
    """Write `data` with another library, without its empty chunks, and return the path."""
    path = Path(folder) / f"{kind}.{'n5' if kind == 'n5' else 'zarr'}"
    if kind == "n5":
        spec = {"driver": "n5", "kvstore": f"file://{path}", "metadata": {"blockSize": CHUNKS[::-1]}}
        ts.open(spec, create=True, shape=data.shape[::-1], dtype=data.dtype).result().write(data.T).result()
    elif kind == "flipped":
        scale = [{"type": "scale", "scale": [1, 1, 1, -1, 1]}]
        image = {
            "version": "0.4",
            "axes": [{"name": name} for name in "tczyx"],
            "datasets": [{"path": "0", "coordinateTransformations": scale}],
        }
        group = zarr.create_group(path, zarr_format=2, attributes={"multiscales": [image]})
        group.create_array("0", data=data[:, :, :, ::-1], chunks=CHUNKS)
    else:
        options = {"zarr2": {"zarr_format": 2}, "zarr3": {}, "sharded": {"shards": (1, 1, 4, 10, 6)}}[kind]
        zarr.create_array(path, data=data, chunks=CHUNKS, fill_value=fill_value, **options)
    return path


def all_levels(result):
    vp.run(result, **QUIET)
    return [level.read() for level in vp.open(result.path).levels()]


OPERATIONS = {
    "convert": lambda source, out: vp.convert(source, out, block=(6, 9, 10)),
    "mean": lambda source, out: vp.pyramid(source, out, factors=[2, (1, 3, 2)], block=8),
    "gaussian": lambda source, out: vp.pyramid(source, out, factors=[2, 2], method="gaussian", block=8),
    "linear": lambda source, out: vp.resample(source, out, voxel_size=0.8, block=12),
    "shifted": lambda source, out: vp.resample(
        source, out, shape=(9, 20, 20), voxel_size=1.7, translation=-9, block=6
    ),
    "threshold": lambda source, out: vp.segment(source, out, model=vp.Threshold(50), block=(6, 9, 10)),
    "corners": lambda source, out: vp.segment(
        source, out, model=vp.Threshold(connectivity=3), block=(6, 10, 12)
    ),
    "each time": lambda source, out: vp.segment(
        source, out, model=vp.Threshold(), block=12, statistics="time"
    ),
}
VIEWS = [{}, {"time": 1}, {"time": slice(1, 2), "roi": np.s_[1:, 7:, 2:25]}]


@pytest.mark.slow
@pytest.mark.parametrize("operation", OPERATIONS)
@examples(8)
@given(seed=st.integers(0, 10**6), kind=st.sampled_from(KINDS), view=st.sampled_from(VIEWS))
def test_a_sparse_store_gives_the_same_voxels_as_an_array(operation, seed, kind, view):
    data = specks(seed)
    place = {"voxel_size": 1, "translation": 0}
    with tempfile.TemporaryDirectory() as folder:
        sparse = vp.open(vp.open(stored(folder, data, kind), **place), **view)
        dense = vp.open(vp.open(data, **place), **view)
        found = all_levels(OPERATIONS[operation](sparse, f"{folder}/sparse.ome.zarr"))
        expected = all_levels(OPERATIONS[operation](dense, f"{folder}/dense.ome.zarr"))
    for ours, theirs in zip(found, expected, strict=True):
        assert np.array_equal(ours, theirs)


def test_only_the_blocks_that_have_chunks_are_computed(tmp_path):
    array = zarr.create_array(tmp_path / "raw.zarr", shape=(512, 512, 512), chunks=(16,) * 3, dtype="uint8")
    array[100:104, 200:204, 300:308] = 200  # in two chunks
    labels = vp.segment(tmp_path / "raw.zarr", tmp_path / "labels.ome.zarr", model=vp.Threshold(), block=16)
    vp.run(labels, **QUIET)
    table = vp.measure(labels, tmp_path / "objects.csv", block=16)
    copy = vp.convert(tmp_path / "raw.zarr", tmp_path / "copy.ome.zarr", block=16)

    assert vp.run(table, **QUIET).computed == 2
    assert vp.run(copy, **QUIET).computed == 2
    assert table.read().voxels.tolist() == [128]
    assert copy[96:112, 192:208, 288:320].sum() == 128 * 200


def test_absent_chunks_count_towards_the_automatic_threshold(tmp_path):
    sparse = zarr.create_array(
        tmp_path / "sparse.zarr", shape=(256, 256, 256), chunks=(128,) * 3, dtype="uint8"
    )
    sparse[:128, :128, :64] = 130
    sparse[:128, :128, 64:128] = 250  # without the zeros, the threshold would fall between the two
    labels = vp.segment(tmp_path / "sparse.zarr", tmp_path / "labels.ome.zarr", model=vp.Threshold())
    vp.run(labels, **QUIET)
    assert labels[:128, :128, :128].all()


@pytest.mark.parametrize(
    ("fill_value", "threshold"),
    [(7, 5), (0, -1)],
    ids=["another fill value", "a threshold below zero"],
)
def test_absent_chunks_that_are_foreground_are_segmented(tmp_path, fill_value, threshold):
    data = np.where(specks(0), 0, fill_value).astype(np.uint8)
    source = vp.open(stored(tmp_path, data, "zarr3", fill_value), time=0, channel=0)
    labels = vp.segment(
        source, tmp_path / "labels.ome.zarr", model=vp.Threshold(threshold), block=(6, 14, 15)
    )
    vp.run(labels, **QUIET)
    assert np.array_equal(labels.read(), ndimage.label(data[0, 0] > threshold)[0])


def test_a_source_that_is_written_in_the_same_phase_is_not_taken_for_empty(tmp_path):
    data = specks(1)[0, 0] + 1
    first = vp.convert(data, tmp_path / "first.ome.zarr", block=(6, 14, 15))
    second = vp.convert(first, tmp_path / "second.ome.zarr", block=(6, 14, 15))
    vp.run(second, **QUIET)
    assert np.array_equal(second.read(), data)


def test_a_chunk_that_is_added_to_an_empty_source_makes_its_result_stale(tmp_path):
    array = zarr.create_array(tmp_path / "raw.zarr", shape=(512, 512, 512), chunks=(16,) * 3, dtype="uint8")

    def copy():
        return vp.convert(tmp_path / "raw.zarr", tmp_path / "copy.ome.zarr", block=64)

    assert vp.run(copy(), **QUIET).computed == 0
    array[70, 300, 130] = 9
    with pytest.raises(vp.StaleOutput):
        vp.run(copy(), **QUIET)
    vp.run(copy(), on_change="redo", **QUIET)
    assert vp.open(tmp_path / "copy.ome.zarr")[70, 300, 130] == 9

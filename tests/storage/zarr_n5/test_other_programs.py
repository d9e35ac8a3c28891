"""What viewers and Bio-Formats need of an output."""

import json

import numpy as np
import pytest
import zarr

import volproc as vp
from tests.microscopes import write_ome_tiff
from tests.stores import converted, noise
from tests.tiles import computed

IMAGE = noise(1, 2, 5, 40, 40) * np.uint16([1, 10])[:, None, None, None] + 100


def windows(path):
    return [channel["window"] for channel in zarr.open_group(path).attrs["ome"]["omero"]["channels"]]


def test_each_named_channel_gets_a_window_from_its_own_voxels(tmp_path):
    copy = converted(write_ome_tiff(tmp_path / "a.ome.tif", [IMAGE]), tmp_path / "a.zarr", chunks=8)
    assert [(window["start"], window["end"]) for window in windows(copy.path)] == [(101, 219), (110, 1290)]
    small = computed(vp.map_blocks(copy, tmp_path / "b.zarr", fn=lambda image: image / 1000, dtype="float32"))
    assert [window["end"] for window in windows(small.path)] == pytest.approx([0.219, 1.29])


def test_a_window_that_the_source_states_is_kept(data, tmp_path):
    copy = converted(data / "formats/imagej/xyzc_16bit__spots.tif", tmp_path / "a.zarr")
    assert [(window["start"], window["end"]) for window in windows(copy.path)] == [(200, 47602)] * 2


def test_every_array_of_labels_in_zarr_2_is_blosc(tmp_path):
    storage = vp.Storage("ome-zarr-0.4", chunks=8)
    labels = vp.segment(IMAGE[0, 0], tmp_path / "a.zarr", model=vp.Threshold(200), storage=storage)
    computed(vp.pyramid(labels, factors=[2]))
    codecs = [
        json.loads(file.read_text())["compressor"]["id"] for file in (tmp_path / "a.zarr").rglob(".zarray")
    ]
    assert codecs == ["blosc"] * 4  # two levels, and two tables

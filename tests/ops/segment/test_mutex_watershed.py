import tempfile

import h5py
import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

import volproc as vp
from tests.affinities import OFFSETS, STRIDES, affinities_of, cells, distance, whole_volume
from tests.properties import examples
from tests.runs import QUIET
from volproc.algorithms.labels import renumber
from volproc.cli import main

MODEL = vp.MutexWatershed(OFFSETS, strides=STRIDES)
PLANAR = [(1, 0), (0, 1)]


def segmented(folder, source, model=MODEL, **options):
    vp.run(labels := vp.segment(source, f"{folder}/labels.zarr", model=model, **options), **QUIET)
    return labels.read()


steps = st.tuples(st.integers(-7, 7), st.integers(-7, 7)).filter(any)
strides = st.tuples(st.integers(1, 3), st.integers(1, 3))


@examples(6)
@given(st.lists(st.tuples(steps, strides), min_size=1, max_size=4), st.integers(5, 9), st.integers(0, 99))
def test_blocks_that_see_the_whole_volume_give_exactly_its_labels(channels, block, seed):
    offsets, strides = zip(*channels, strict=True)
    affinities = np.random.default_rng(seed).random((len(offsets), 11, 14))
    expected, _ = renumber(whole_volume(affinities, offsets, [-0.5] * len(offsets), strides))
    model = vp.MutexWatershed(offsets, -0.5, strides)
    with tempfile.TemporaryDirectory() as folder:
        found = segmented(folder, vp.open(affinities, axes="cyx"), model, block=block, halo=14)
    assert np.array_equal(found, expected)
    assert np.array_equal(model(affinities), expected)


def test_strides_count_from_the_origin_of_the_volume(tmp_path):
    offsets, strides = [(-1, 0), (0, 1), (2, -1)], [(2, 3), (3, 2), (2, 2)]
    affinities = np.random.default_rng(0).uniform(0.6, 1, (3, 20, 21))  # all attract, so blocks are exact
    model = vp.MutexWatershed(offsets, -0.5, strides)
    found = segmented(tmp_path, vp.open(affinities, axes="cyx"), model, block=7, halo=4)
    assert np.array_equal(found, renumber(whole_volume(affinities, offsets, [-0.5] * 3, strides))[0])


def test_a_repulsive_edge_in_a_distant_block_keeps_objects_apart(tmp_path):
    """Two rows repel each other at one end. At the other, a weak bridge crosses the face between them."""
    affinities = np.ones((2, 2, 40))
    affinities[0] = 0.45
    affinities[0, 0, 0] = 0.1
    affinities[0, 0, -1] = 0.7
    model = vp.MutexWatershed(PLANAR, bias=-0.5)
    found = segmented(tmp_path, vp.open(affinities, axes="cyx"), model, block=(1, 8), halo=1)
    assert found[:, 0].tolist() == [1, 2] and (found == found[:, :1]).all()


@pytest.mark.parametrize("as_bytes", [False, True])
def test_noisy_cells_are_close_to_those_of_the_whole_volume(tmp_path, as_bytes):
    truth = cells((24, 40, 44), 8)
    affinities = affinities_of(truth, noise=0.1)
    stored = np.round(affinities * 255).astype(np.uint8) if as_bytes else affinities
    found = segmented(tmp_path, vp.open(stored, axes="czyx"), block=24)
    assert distance(found, whole_volume(stored / 255 if as_bytes else stored)) < 0.003
    assert distance(found, truth) < 0.05


def test_affinities_are_read_across_the_chunks_of_a_store(tmp_path):
    affinities = affinities_of(cells((70, 150), 6), PLANAR)
    stored = vp.convert(vp.open(affinities, axes="cyx"), tmp_path / "in.zarr", storage=vp.Storage(chunks=32))
    found = segmented(tmp_path, stored, vp.MutexWatershed(PLANAR))
    assert np.array_equal(found, renumber(whole_volume(affinities, PLANAR, [-0.4] * 2, None))[0])


def test_a_mask_cuts_edges_and_time_points_stay_apart(tmp_path):
    mask = np.ones((8, 16), bool)
    mask[:, 3:9] = False
    source = vp.open(np.ones((2, 2, 8, 16), np.uint8) * 255, axes="tcyx")
    found = segmented(tmp_path, source, vp.MutexWatershed(PLANAR), block=4, mask=mask)
    row = np.repeat([1, 0, 2], [3, 6, 7])
    assert (found[0] == row).all() and (found[1] == np.where(row, row + 2, 0)).all()


def test_affinities_that_all_repel_give_no_object(tmp_path):
    source = vp.open(np.zeros((2, 8, 8)), axes="cyx")
    assert not segmented(tmp_path, source, vp.MutexWatershed(PLANAR), block=4).any()


def test_a_new_min_size_keeps_the_fragments_and_a_new_bias_does_not(tmp_path):
    source = vp.open(affinities_of(np.repeat([[1, 2, 2, 2]], 4, axis=0), PLANAR), axes="cyx")
    segmented(tmp_path, source, vp.MutexWatershed(PLANAR))
    larger = vp.segment(source, tmp_path / "labels.zarr", model=vp.MutexWatershed(PLANAR), min_size=5)
    assert vp.run(larger, on_change="redo", **QUIET).computed == 2
    assert larger[0].tolist() == [0, 1, 1, 1]
    with pytest.raises(vp.StaleOutput, match="bias"):
        segmented(tmp_path, source, vp.MutexWatershed(PLANAR, bias=-0.5), min_size=5)


@pytest.mark.slow
def test_the_command_segments_real_neurons_on_workers(tmp_path, data, db):
    with h5py.File(data / "em/neurons.h5") as file:
        truth = file["stack"][:32, :, :100]
    affinities = affinities_of(truth, noise=0.15)
    np.save(tmp_path / "affinities.npy", affinities)
    flags = {
        "offsets": " ".join(",".join(map(str, each)) for each in OFFSETS),
        "strides": "1 1 1 2 2 2 2 2 2",
    }
    flags |= {"model": "mutex-watershed", "axes": "czyx", "block": 50, "workers": 2, "db": db or "sqlite"}
    words = [tmp_path / "affinities.npy", tmp_path / "out.zarr", *(f"--{k}={v}" for k, v in flags.items())]
    assert CliRunner().invoke(main, ["segment", *map(str, words)]).exit_code == 0
    assert distance(vp.open(tmp_path / "out.zarr").read(), whole_volume(affinities)) < 0.02


@pytest.mark.parametrize("value", [np.nan, 255.0, -8.0])
def test_values_that_are_no_affinities_fail(tmp_path, value):
    with pytest.raises(vp.RunFailed, match="from 0 to 1"):
        segmented(tmp_path, vp.open(np.full((2, 4, 4), value), axes="cyx"), vp.MutexWatershed(PLANAR))


@pytest.mark.parametrize(
    "arguments",
    [
        ([],),
        ([(0, 0)],),
        ([(1, 0), (0, 0, 1)],),
        ([(0.5, 1)],),
        ("1,0",),
        (PLANAR, [1]),
        (PLANAR, None, [0, 1]),
    ],
)
def test_bad_options_are_refused(arguments):
    with pytest.raises(vp.InputError):
        vp.MutexWatershed(*arguments)


@pytest.mark.parametrize(
    ("axes", "channels", "dtype", "options", "message"),
    [
        ("zyx", 2, "f4", {}, "axes="),
        ("cyx", 3, "f4", {}, "2 offsets"),
        ("cyx", 2, "u2", {}, "floats or uint8"),
        ("cyx", 2, "f4", {"merge": "any"}, "no effect"),
    ],
)
def test_a_source_that_does_not_fit_is_refused(tmp_path, axes, channels, dtype, options, message):
    source = vp.open(np.zeros((channels, 4, 4), dtype), axes=axes)
    with pytest.raises(vp.InputError, match=message):
        vp.segment(source, tmp_path / "o.zarr", model=vp.MutexWatershed(PLANAR), **options)

import ast
import functools
import importlib.util
import inspect
import logging
from pathlib import Path

import numpy as np
import pytest
import tifffile
import zarr
from scipy import ndimage

import volproc as vp
from tests.networks import balls, installed, network_class
from volproc import compat
from volproc.algorithms.labels import renumber
from volproc.compat.arguments import workers_for
from volproc.ops.segment.models.cellpose.installed import cellpose_models

DISCS = balls((80, 120), [(20, 20), (40, 60), (60, 100)])
IMAGE = np.where(DISCS > 0, 200, 10).astype(np.uint8)
EVAL = {"diameter": 30, "flow_threshold": 0, "niter": 40}


@pytest.fixture
def evaluate(uphill_weights, tmp_path, monkeypatch):
    """`distributed_eval` in this process, which alone has the stand-in network."""
    monkeypatch.chdir(tmp_path)

    def call(image=IMAGE, write_path="cells.zarr", **arguments):
        usual = {"model_kwargs": {"pretrained_model": str(uphill_weights)}, "eval_kwargs": EVAL}
        usual["cluster_kwargs"] = {"n_workers": 0}
        return compat.distributed_eval(image, (40, 60), write_path, **usual | arguments)

    return call


@pytest.mark.cellpose
def test_the_arguments_are_those_of_cellpose():
    file = (
        Path(importlib.util.find_spec("cellpose").origin).parent / "contrib" / "distributed_segmentation.py"
    )
    theirs = {node.name: node.args for node in ast.parse(file.read_text()).body if hasattr(node, "args")}
    for name in compat.__all__:
        ours = inspect.signature(getattr(compat, name)).parameters
        assert list(ours) == [argument.arg for argument in theirs[name].args]
        assert sum(each.default is not each.empty for each in ours.values()) == len(theirs[name].defaults)


@pytest.mark.cellpose
def test_it_returns_a_bare_array_and_boxes_and_leaves_nothing_else(evaluate, tmp_path):
    (tmp_path / "scratch").mkdir()
    image = compat.numpy_array_to_zarr("raw.zarr", IMAGE, (40, 40))
    labels, boxes = evaluate(image, temporary_directory="scratch")
    assert isinstance(labels, zarr.Array) and labels.dtype == np.uint32
    assert np.array_equal(zarr.open("cells.zarr")[:], DISCS)
    assert boxes == ndimage.find_objects(DISCS)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cells.zarr", "raw.zarr", "scratch"]
    assert not list((tmp_path / "scratch").iterdir())
    evaluate(image, write_path="group.zarr/volumes/cells")
    assert not list(tmp_path.glob("*.volproc"))


@pytest.mark.cellpose
def test_an_earlier_result_is_replaced_but_other_files_are_not(evaluate, tmp_path):
    compat.numpy_array_to_zarr("cells.zarr", np.ones((3, 3)), (3, 3))
    evaluate()
    zarr.open_array("cells.zarr")[:] = 0
    assert np.array_equal(evaluate()[0][:], DISCS)
    with pytest.raises(vp.InputError, match="is an input"):
        evaluate(zarr.open_array("cells.zarr"))
    with pytest.raises(vp.InputError, match="other files"):
        compat.numpy_array_to_zarr(tmp_path, IMAGE, (8, 8))


@pytest.mark.cellpose
@pytest.mark.parametrize(("change", "again"), [({}, 2), ({"niter": 41, "method": "blocks"}, 4)])
def test_an_interrupted_call_continues_unless_its_arguments_changed(evaluate, monkeypatch, change, again):
    real, calls = cellpose_models().CellposeModel.eval, []

    @functools.wraps(real)
    def interrupted_once(*arguments, **options):
        calls.append(None)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return real(*arguments, **options)

    monkeypatch.setattr(cellpose_models().CellposeModel, "eval", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        evaluate(eval_kwargs=EVAL | {"method": "blocks"})
    assert np.array_equal(evaluate(eval_kwargs=EVAL | change)[0][:], DISCS)
    assert len(calls) == 3 + again


@pytest.mark.cellpose
def test_an_interrupted_call_keeps_the_flows(evaluate, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr("volproc.algorithms.flows.following.Follower.find_objects", interrupted)
        evaluate()
    monkeypatch.setattr(network_class(), "forward", pytest.fail)
    assert np.array_equal(evaluate()[0][:], DISCS)


@pytest.mark.cellpose
def test_a_mask_chooses_blocks_and_clips_nothing_in_them(evaluate):
    mask = np.zeros((8, 12), np.uint8)
    mask[0, 0] = 1
    expected = np.zeros_like(DISCS)
    expected[:40, :60] = DISCS[:40, :60]
    assert np.array_equal(evaluate(mask=mask)[0][:], expected)


@pytest.mark.cellpose
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_steps_get_the_crop_and_may_stack_channels_on_any_axis(evaluate, axis):
    def stacked(image, other, crop=None):
        return np.stack([image, other[crop]], axis)

    steps = [(lambda image, top, crop: top - image, {"top": 255}), (stacked, {"other": IMAGE[::-1]})]
    labels, _ = evaluate(255 - IMAGE, preprocessing_steps=steps, eval_kwargs=EVAL | {"channels": [1, 2]})
    assert np.array_equal(labels[:], DISCS)


@pytest.mark.cellpose
def test_one_block_has_its_own_ids_and_is_stored_unless_it_is_a_test(uphill_weights):
    given = [(1, 1), np.s_[10:80, 30:120], IMAGE, {"pretrained_model": uphill_weights}, EVAL, (40, 60), 30]
    segments, boxes, ids = compat.process_block(*given, None, test_mode=True)
    assert np.array_equal(renumber(segments)[0], renumber(DISCS[40:, 60:])[0])
    assert ids == [300_001, 300_002] == np.unique(segments)[1:].tolist()
    assert boxes == [np.s_[40:55, 60:75], np.s_[46:75, 86:115]]
    faces, *_ = compat.process_block(*given, stored := np.zeros(IMAGE.shape, np.uint32))
    assert np.array_equal(stored[40:, 60:], segments)
    assert [face.shape for face in faces] == [(1, 60), (1, 60), (40, 1), (40, 1)]


@pytest.mark.cellpose
def test_arguments_without_effect_get_a_warning(evaluate, uphill_weights, caplog):
    building = {"pretrained_model": uphill_weights, "nchan": 2}
    with caplog.at_level(logging.WARNING, "volproc"):
        evaluate(model_kwargs=building, eval_kwargs=EVAL | {"max_size_fraction": 0.4, "channels": [0, 0]})
    assert "nchan has no effect" in caplog.text and "max_size_fraction" in caplog.text


@pytest.mark.cellpose
def test_model_type_is_read_as_the_installed_cellpose_reads_it(evaluate, uphill_weights):
    good, bad = ("model_type", "pretrained_model")[:: 1 if installed() == 3 else -1]
    assert len(evaluate(model_kwargs={good: str(uphill_weights), bad: "cyto9"})[1]) == 3


def test_a_dask_cluster_is_told_what_to_pass(tmp_path):
    with pytest.raises(vp.InputError, match=r"cluster_kwargs=.*n_workers"):
        compat.distributed_eval(IMAGE, (40, 60), tmp_path / "cells.zarr", cluster=object())


def test_local_cluster_kwargs_become_local_workers(caplog):
    given = {"n_workers": 3, "ncpus": 2, "memory_limit": "64GB", "threads_per_worker": 1}
    with caplog.at_level(logging.WARNING, "volproc"):
        assert workers_for(given, gpu=False) == vp.Local(3, threads=2)
    assert "memory_limit, threads_per_worker have no effect" in caplog.text
    assert workers_for({}, gpu=False) is None


def test_lsf_cluster_kwargs_become_lsf_jobs_with_gpus_only_for_the_model(monkeypatch):
    given = {"ncpus": 2, "min_workers": 1, "max_workers": 9, "queue": "gpu_l4", "project": "lab"}
    given["job_extra_directives"] = ['-gpu "num=1"']
    with pytest.raises(vp.InputError, match="VOLPROC_DB"):
        workers_for(given, gpu=True)
    monkeypatch.setenv("VOLPROC_DB", "mongodb://127.0.0.1:1/volproc")
    workers = workers_for(given, gpu=True)
    expected = vp.LSF(9, cpus=2, memory=30, partition="gpu_l4", account="lab", extra=["-gpu", "num=1"])
    assert workers == {"gpu": expected, "cpu": vp.LSF(9, cpus=1, memory=15, account="lab")}
    assert workers_for(given, gpu=False) == expected
    assert {"num=1:j_exclusive=yes", "span[hosts=1] rusage[mem=30720MB/host]"} <= set(expected.flags())
    assert workers_for(given | {"job_extra_directives": []}, gpu=True)["gpu"].flags() == expected.flags()


@pytest.fixture
def blocks(tmp_path):
    """A volume, and a pattern for the files that hold it."""
    volume = np.random.default_rng(0).integers(0, 999, (10, 12, 21), np.uint16)
    for z, y, x in np.ndindex(2, 2, 3):
        part = volume[5 * z : 5 * z + 5, 6 * y : 6 * y + 6, 7 * x : 7 * x + 7]
        tifffile.imwrite(tmp_path / f"raw_Z{z:03}Y{y:03}X{x:03}.tif", part)
    return volume, str(tmp_path / "*.tif")


def test_a_folder_of_tiffs_is_a_zarr_array_that_workers_can_read(blocks, tmp_path):
    wrapped = compat.wrap_folder_of_tiffs(blocks[1])
    assert isinstance(wrapped, zarr.Array) and wrapped.chunks == (5, 6, 7)
    vp.run(copy := vp.convert(wrapped, tmp_path / "copy.zarr"), workers=1, progress=False)
    assert np.array_equal(copy.read(), blocks[0])


def test_a_missing_misnamed_or_misshapen_tiff_is_an_error(blocks, tmp_path):
    with pytest.raises(vp.InputError, match="does not match"):
        compat.wrap_folder_of_tiffs(blocks[1], r"_(T)(\d+)")
    with pytest.raises(vp.InputError, match="no files"):
        compat.wrap_folder_of_tiffs(blocks[1] + "f")
    tifffile.imwrite(odd := tmp_path / "raw_Z001Y000X002.tif", np.ones((5, 7, 6), np.uint16))
    with pytest.raises(vp.InputError, match=odd.name):
        compat.wrap_folder_of_tiffs(blocks[1])[:]
    odd.unlink()
    with pytest.raises(vp.InputError, match=r"no file for the block \(1, 0, 2\)"):
        compat.wrap_folder_of_tiffs(blocks[1])

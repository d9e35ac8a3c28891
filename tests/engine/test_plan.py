import numpy as np
import pytest
import zarr

import volproc as vp
from tests.runs import IMAGE, QUIET, chain, copy


@pytest.fixture
def huge(tmp_path):
    zarr.create_array(tmp_path / "huge.zarr", shape=(12800,) * 3, chunks=(128,) * 3, dtype="u1")
    return tmp_path / "huge.zarr"


def test_a_plan_shows_stages_blocks_overhead_and_memory_and_writes_nothing(tmp_path):
    plan = vp.plan(chain(tmp_path)[0])
    assert [stage.name for stage in plan.stages] == ["map", "predict", "faces", "agglomerate", "relabel"]
    assert (plan.stages[1].blocks, plan.stages[1].overhead) == (8, pytest.approx((17 / 16) ** 3))
    assert "1.20x" in str(plan) and " MB" in str(plan)
    assert not list(tmp_path.glob("*.zarr*"))


def test_a_million_blocks_are_planned(huge, tmp_path):
    cells = vp.segment(huge, tmp_path / "cells.zarr", model=vp.Threshold(1), block=128)
    assert vp.plan(cells).stages[0].blocks == 1_000_000


@pytest.mark.parametrize(("block", "limit"), [(32, "10,000,000"), (2048, "2,147,483,647 voxels")])
def test_what_is_past_a_limit_is_refused_at_once(huge, tmp_path, block, limit):
    with pytest.raises(vp.InputError, match=limit):
        vp.run(copy(tmp_path, block, source=huge)[0])
    assert not list(tmp_path.glob("copy.zarr*"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"workers": -1}, "workers"),
        ({"workers": "many"}, "workers"),
        ({"workers": {"tpu": 1}}, "cpu, gpu"),
        ({"workers": 0, "timeout": 5}, "timeout"),
        ({"retries": 0.5}, "retries"),
        ({"on_change": "ignore"}, "refuse, redo, keep"),
        ({"db": "ledger.db"}, "mongodb://"),
        ({"workdir": "s3://bucket"}, "workdir"),
        ({"workers": vp.Slurm(2)}, "MongoDB"),
        ({"workers": vp.LSF(2), "host": "127.0.0.1"}, "MongoDB"),
        ({"workers": vp.Command(2, "ssh node {command}")}, "MongoDB"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(tmp_path, options, message):
    with pytest.raises(vp.InputError, match=message):
        vp.run(copy(tmp_path)[0], **options)
    assert not list(tmp_path.glob("*.zarr*"))


def test_outputs_may_not_collide_with_each_other_or_with_inputs(tmp_path):
    with pytest.raises(vp.InputError, match="two operations write"):
        vp.run(copy(tmp_path)[0], copy(tmp_path)[0], **QUIET)
    vp.run(stored := copy(tmp_path)[0], **QUIET)
    onward = copy(tmp_path, name="onward", source=stored.path)[0]
    with pytest.raises(vp.InputError, match="input"):
        vp.run(copy(tmp_path, source=onward)[0], overwrite=True, **QUIET)
    assert np.array_equal(vp.open(stored.path).read(), IMAGE)


def test_an_unfinished_input_is_refused(tmp_path):
    copied, trace = copy(tmp_path)
    trace.tell("raise", "0_0_0")
    with pytest.raises(vp.RunFailed):
        vp.run(copied, **QUIET)
    with pytest.raises(vp.InputError, match="unfinished"):
        vp.run(copy(tmp_path, name="onward", source=copied.path)[0], **QUIET)


@pytest.mark.parametrize("results", [(), ("out.zarr",), (vp.open(IMAGE),)])
def test_a_run_takes_only_results(results):
    with pytest.raises(vp.InputError):
        vp.run(*results)

"""A broken worker is retired, and a bad block is not taken for one."""

import os
import socket
import time

import numpy as np
import pytest

import volproc as vp
from tests import runs
from tests.runs import IMAGE, QUIET, copy
from volproc.engine.errors import is_device_error

slow = pytest.mark.slow
ECC = "CUDA error: uncorrectable ECC error encountered"
TWO_GPUS = vp.Local(2, gpus=["5", "6"])


@pytest.fixture(autouse=True)
def no_inherited_devices(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def on_gpus(folder, error, broken=("6",), seconds=0.15):
    """A copy of 16 blocks that fails at once on some devices. The others begin once one has failed."""

    def network(image):
        if os.environ["CUDA_VISIBLE_DEVICES"] in broken:
            (folder / "failed").touch()
            raise RuntimeError(error)
        while not (folder / "failed").exists():
            time.sleep(0.02)
        time.sleep(seconds)
        return image

    return vp.map_blocks(IMAGE, folder / "out.zarr", fn=network, block=(8, 16, 16), needs="gpu", version=1)


@pytest.mark.parametrize("error", [ECC, pytest.param("libnet.so cannot be opened", marks=slow)])
@pytest.mark.parametrize("retries", [0, pytest.param(2, marks=slow)])
def test_a_broken_worker_is_retired_and_the_others_finish_its_blocks(tmp_path, error, retries, capsys):
    result = on_gpus(tmp_path, error)
    report = vp.run(result, workers=TWO_GPUS, retries=retries)
    assert np.array_equal(result.read(), IMAGE) and 1 <= len(report.retired) <= 2
    assert {(each.host, each.device) for each in report.retired} == {(socket.gethostname(), "6")}
    assert f"{socket.gethostname()}, GPU 6 was retired: RuntimeError: {error}" in capsys.readouterr().err


@slow
def test_a_gpu_that_fails_in_the_setup_is_retired(tmp_path, db):
    class Network(vp.Stage):
        def setup(self):
            if os.environ["CUDA_VISIBLE_DEVICES"] == "6":
                (tmp_path / "failed").touch()
                raise RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable")
            while not (tmp_path / "failed").exists():
                time.sleep(0.02)
            yield lambda block: block.write(self.outputs[0], block.read(self.inputs[0]))

    source = vp.open(IMAGE)
    stage = Network(inputs=[source], outputs=[source.like(tmp_path / "out.zarr")], block=16, needs="gpu")
    vp.run(stage, workers=TWO_GPUS, db=db, progress=False)
    assert np.array_equal(stage.outputs[0].read(), IMAGE)
    assert "GPU 6 was retired" in runs.volproc("status", tmp_path / "out.zarr").stdout


@slow
def test_a_run_ends_soon_if_all_its_gpus_are_broken(tmp_path):
    with pytest.raises(vp.RunFailed, match="every worker was broken") as caught:
        vp.run(on_gpus(tmp_path, ECC, broken=("5", "6")), workers=TWO_GPUS, progress=False)
    assert sorted(each.device for each in caught.value.report.retired) == ["5", "5", "6", "6"]


@slow
def test_a_block_that_breaks_each_gpu_holds_up_no_other_block(tmp_path):
    def network(image, crop):
        if all(part.start == 0 for part in crop):
            raise RuntimeError("CUDA error: device-side assert triggered")
        return image

    result = vp.map_blocks(IMAGE, tmp_path / "out.zarr", fn=network, block=16, needs="gpu")
    with pytest.raises(vp.RunFailed, match=r"block 0 .*device-side assert") as caught:
        vp.run(result, workers=vp.Local(1, gpus=["5"]), progress=False)
    assert [(stage.done, stage.failed) for stage in caught.value.report.stages] == [(7, 1)]


@slow
def test_a_region_of_bad_blocks_retires_no_worker(tmp_path):
    copied, trace = copy(tmp_path, 8)
    trace.tell("dawdle")
    bad = [f"16_{y}_{x}" for y in range(0, 32, 8) for x in range(0, 32, 8)]
    for corner in bad:
        trace.tell("raise", corner)
    with pytest.raises(vp.RunFailed) as caught:
        vp.run(copied, workers=2, retries=1, progress=False)
    report = caught.value.report
    assert (report.stages[0].failed, report.retired) == (len(bad), [])


@pytest.mark.parametrize(
    "error",
    [
        "CUDA out of memory. Tried to allocate 2.00 GiB",
        "CUDA error: out of memory",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate",
        "MPS backend out of memory",
    ],
)
def test_a_full_gpu_is_not_broken_and_a_smaller_batch_is_advised(tmp_path, error):
    def network(image):
        raise RuntimeError(error)

    with pytest.raises(vp.RunFailed, match="a smaller batch") as caught:
        vp.run(vp.map_blocks(IMAGE, tmp_path / "out.zarr", fn=network), retries=0, **QUIET)
    assert "smaller block" not in str(caught.value) and not is_device_error(error)


def test_cpu_workers_see_no_gpu(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    copied, trace = copy(tmp_path)
    vp.run(copied, workers=1, progress=False)
    assert {call["CUDA_VISIBLE_DEVICES"] for call in trace.calls()} == {""}

"""Who asks for a GPU, and which one a worker gets."""

import platform
import shlex
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

import volproc as vp
from tests import runs
from tests.launch import programs
from tests.runs import IMAGE, copy, driver, succeeds
from volproc.cli.workers import workers_from_flags
from volproc.engine.planning.resources import pools_for
from volproc.launch import local
from volproc.launch.batch import Batch
from volproc.ledger import Database
from volproc.ops.segment.models.base import Model

MIG_LISTING = """GPU 0: NVIDIA A100-SXM4-40GB (UUID: GPU-5d5ba0d6)
  MIG 3g.20gb     Device  0: (UUID: MIG-c7384736)
  MIG 1g.5gb      Device  1: (UUID: MIG-a28ad590)
GPU 1: NVIDIA A100-SXM4-40GB (UUID: GPU-e86cb44c)"""
ROCM_LISTING = """=== ID ===
GPU[0]\t\t: Device Name: \t\tAMD Instinct MI210
GPU[0]\t\t: Device ID: \t\t0x740f
GPU[1]\t\t: Device Name: \t\tAMD Instinct MI210"""


@pytest.fixture(autouse=True)
def no_inherited_devices(monkeypatch):
    for vendor in ("CUDA", "HIP", "ROCR"):
        monkeypatch.delenv(f"{vendor}_VISIBLE_DEVICES", raising=False)


def flags_by_class(tmp_path, monkeypatch, launcher, needs):
    monkeypatch.setattr(Batch, "check", lambda self: None)
    stages = [copy(tmp_path, needs=each)[0].operation.stages()[0] for each in needs]
    pools = pools_for(launcher, stages, Database("mongodb://127.0.0.1/x"), "127.0.0.1").by_class
    return {
        name: shlex.join(pool.flags()).replace("-R 'span[hosts=1]'", "").strip()
        for name, pool in pools.items()
    }


@pytest.mark.parametrize(
    ("launcher", "gpu", "cpu"),
    [
        (vp.Slurm(8, gpus="a100:2"), "--gres=gpu:a100:2", ""),
        (vp.Slurm(8, gpus="1g.10gb", extra="--gres ssd:9"), "--gres=gpu:1g.10gb:1,ssd:9", "--gres=ssd:9"),
        (vp.Slurm(8, extra="--gres=gpu:a100:1"), "--gres=gpu:a100:1", ""),
        (vp.Slurm(8, gpus=1, extra="--gres=ssd:1,gpu:2"), "--gres=ssd:1,gpu:2", "--gres=ssd:1"),
        (vp.Slurm(8, extra="-G 1 --qos=gpu"), "-G 1 --qos=gpu", "--qos=gpu"),
        (vp.Slurm(8, extra="-Ga100:1 --mem-per-gpu 9G"), "-Ga100:1 --mem-per-gpu 9G", ""),
        (vp.Slurm(8, extra="--tres-per-task=gres/gpu:1"), "--tres-per-task=gres/gpu:1", ""),
        (vp.LSF(8, gpus="a100:1"), "-gpu num=1:j_exclusive=yes:gmodel=a100", ""),
        (vp.LSF(8, extra="-gpu num=2 -g /gpu"), "-gpu num=2:j_exclusive=yes  -g /gpu", "-g /gpu"),
        (vp.LSF(8, gpus=1, extra="-gpu j_exclusive=no"), "-gpu num=1:j_exclusive=no", ""),
        (vp.LSF(8, extra="-R rusage[tmp=1:ngpus=1]"), "-R 'rusage[tmp=1:ngpus=1]'", "-R 'rusage[tmp=1]'"),
    ],
)
def test_only_the_jobs_of_gpu_stages_ask_for_gpus(tmp_path, monkeypatch, launcher, gpu, cpu):
    assert flags_by_class(tmp_path, monkeypatch, launcher, ["cpu", "gpu"]) == {"cpu": cpu, "gpu": gpu}
    assert flags_by_class(tmp_path, monkeypatch, launcher, ["cpu"]) == {"cpu": cpu}


@pytest.mark.parametrize(
    "launcher",
    [
        *(
            vp.Slurm(8, extra=flags)
            for flags in ("--exclude=gpu01", "-p gpu", "--gres=gpu:0", "--gres=gpufs:1")
        ),
        *(vp.LSF(8, extra=flags) for flags in ("-q gpu", "-m gpu01", "-gpu num=0")),
    ],
)
def test_a_flag_that_only_mentions_gpus_asks_for_none(tmp_path, monkeypatch, launcher):
    with pytest.raises(vp.InputError, match="needs a GPU"):
        flags_by_class(tmp_path, monkeypatch, launcher, ["gpu"])


OTHER_FLAGS = st.lists(st.sampled_from([["--qos=gpu"], ["-C", "gpu"], ["--exclusive"], ["-x", "gpu[1-2]"]]))
GPU_FLAGS = st.sampled_from([["-G1"], ["--gpus", "a:10"], ["--gpus-per-node=2"], ["--gres", "gpu"]])


@given(OTHER_FLAGS, GPU_FLAGS, OTHER_FLAGS)
def test_a_request_for_gpus_is_found_among_any_other_flags(before, request, after):
    launcher = vp.Slurm(1, extra=[word for flag in (*before, request, *after) for word in flag])
    assert launcher.asks_for_gpus()
    assert launcher.without_gpus().flags() == [word for flag in (*before, *after) for word in flag]


def test_the_command_line_takes_a_type_of_gpu():
    workers = workers_from_flags({"cluster": "slurm", "workers": 2, "gpus": "a100:1"})
    assert (workers["gpu"].flags(), workers["cpu"].flags()) == (["--gres=gpu:a100:1"], [])


@pytest.mark.parametrize(
    ("nvidia", "amd", "found"),
    [
        (MIG_LISTING, "", ["MIG-c7384736", "MIG-a28ad590", "GPU-e86cb44c"]),
        ("GPU 0: A40 (UUID: GPU-1)\nGPU 1: A40 (UUID: GPU-2)", "", ["0", "1"]),
        ("NVIDIA-SMI has failed", ROCM_LISTING, ["0", "1"]),
        ("No devices were found", "", []),
    ],
)
def test_slices_and_amd_devices_are_found(tmp_path, monkeypatch, nvidia, amd, found):
    monkeypatch.setattr(platform, "system", lambda: "Linux")
    programs.install(tmp_path, monkeypatch, nvidia_smi=f"echo '{nvidia}'", rocm_smi=f"echo '{amd}'")
    assert local.devices() == found == local.device_ids(range(len(found)))


def test_apple_silicon_has_one_gpu(monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setattr(platform, "machine", lambda: "arm64")
    assert len(local.devices()) == 1


@pytest.mark.parametrize(
    ("variable", "gpus", "resolved"),
    [("CUDA", [1, 0], ["7", "4"]), ("CUDA", [4, 7], ["4", "7"]), ("HIP", [1], ["7"]), ("ROCR", [1], ["1"])],
)
def test_device_ids_count_among_the_inherited_ones(monkeypatch, variable, gpus, resolved):
    monkeypatch.setenv(f"{variable}_VISIBLE_DEVICES", "4,7")
    assert local.device_ids(gpus) == resolved


def test_a_worker_never_gets_a_gpu_that_the_driver_was_not_given(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,7")
    copied, trace = copy(tmp_path, needs="gpu")
    with pytest.raises(vp.InputError, match=r"gpus=\[2\].*4, 7"):
        vp.run(copied, workers=vp.Local(1, gpus=[2]))
    vp.run(copied, workers=vp.Local(1, gpus=[1]), progress=False)
    assert {call["CUDA_VISIBLE_DEVICES"] for call in trace.calls()} == {"7"}


class PrefersGpu(Model):
    """A threshold that leaves a trace, and takes a GPU if there is one."""

    gpu = None

    def __init__(self, folder):
        self.trace = runs.Trace(folder)

    def halo(self, voxel_size):
        return (1, 1, 1)

    def recipe(self):
        return {"model": "prefers a GPU"}

    def load(self, context):
        yield lambda patch: ndimage.label(self.trace(patch.data, patch.crop) > runs.THRESHOLD)[0]


def preferring(folder):
    return vp.segment(IMAGE, f"{folder}/cells.zarr", model=PrefersGpu(f"{folder}/trace"))


@pytest.mark.slow
def test_a_command_serves_a_model_that_prefers_a_gpu(tmp_path):
    workers = vp.Command(1, "CUDA_VISIBLE_DEVICES=3 {command}")
    vp.run(cells := preferring(tmp_path), workers=workers, host="127.0.0.1", progress=False)
    assert {call["CUDA_VISIBLE_DEVICES"] for call in runs.Trace(tmp_path / "trace").calls()} == {"3"}
    assert np.array_equal(cells.read(), runs.components())


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "device"), [([], "3"), (["--needs=gpu"], "3"), (["--needs=cpu"], "")])
def test_external_workers_serve_a_model_that_prefers_a_gpu(tmp_path, flags, device):
    code = f"from {__name__} import preferring; vp.run(preferring({str(tmp_path)!r}), workers=vp.External())"
    worker = [
        "env",
        "CUDA_VISIBLE_DEVICES=3",
        sys.executable,
        "-m",
        "volproc",
        "worker",
        tmp_path / "cells.zarr",
    ]
    with driver(code) as run, runs.started(*worker, *flags) as first:
        succeeds(first)
        assert runs.volproc("worker", tmp_path / "cells.zarr").returncode == 0  # for the later stages
        succeeds(run)
    assert {call["CUDA_VISIBLE_DEVICES"] for call in runs.Trace(tmp_path / "trace").calls()} == {device}

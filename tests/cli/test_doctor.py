"""`volproc doctor`, with stand-ins for a scheduler whose jobs lack one thing each."""

import os
import re
import socket

import pytest
from click.testing import CliRunner

import volproc as vp
from tests import runs, services
from tests.launch import programs
from volproc.cli import main

slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    yield
    assert not os.listdir()


def doctor(*words):
    """The exit status, the failed checks, and all that was said."""
    result = CliRunner().invoke(main, ["doctor", *map(str, words)], catch_exceptions=False)
    return result.exit_code, re.findall(r"FAILED +(\w+)", result.output), result.output


@pytest.fixture
def on_slurm(tmp_path, monkeypatch, mongod):
    """Flags for a Slurm that runs each job to its end while it is submitted."""
    programs.install(tmp_path, monkeypatch, sbatch="bash; echo 1", squeue="echo 1 FAILED x", scancel="")
    monkeypatch.setattr(vp.Slurm, "poll_seconds", 0)
    return ["--cluster=slurm", "--host=127.0.0.1", f"--db={mongod.url}"]


def with_code(folder, code):
    """The flag that makes each job run `code` first."""
    (folder / "sitecustomize.py").write_text(code)
    return f"--setup=export PYTHONPATH={folder}:{runs.ROOT}"


def test_this_machine_passes():
    status, _, said = doctor(runs.ROOT / "README.md")
    assert status == 0 and f"cpu worker on {socket.gethostname()}" in said
    assert re.findall(r"ok +(\w+)", said)[-5:] == ["code", "paths", "locks", "database", "route"]


def test_what_the_driver_lacks_is_said_before_any_job_starts():
    status, failed, said = doctor("absent.zarr", "--cluster=slurm")
    assert (status, failed) == (1, ["workers", "paths"]) and "use MongoDB" in said and "worker on" not in said


@slow
@pytest.mark.mongo
def test_each_thing_that_a_worker_lacks_is_named_with_its_remedy(tmp_path, on_slurm):
    (tmp_path / "raw.tif").write_bytes(b"voxels")
    code = f"""
import errno, fcntl, socket, volproc.version
def refuse(*_): raise OSError(errno.ENOSYS, "refused")
volproc.version.VERSION = "9.9"
open({str(tmp_path / "raw.tif")!r}, "w").write("another file")
fcntl.lockf = socket.socket.connect = refuse
"""
    status, failed, said = doctor(tmp_path / "raw.tif", *on_slurm, with_code(tmp_path, code))
    assert (status, failed) == (1, ["code", "paths", "locks", "database", "route"])
    assert all(remedy in said for remedy in ("--setup", "same path", "--workdir", "--bind_ip", "--port"))


@slow
@pytest.mark.mongo
def test_a_gpu_job_without_a_gpu_fails_and_the_cpu_job_passes(on_slurm):
    status, failed, said = doctor(*on_slurm, "--gpus=a100:1", f"--port={services.free_port()}")
    assert (status, failed) == (1, ["gpu"]) and "cpu worker on" in said and "--gpu-partition" in said


@slow
@pytest.mark.mongo
@pytest.mark.parametrize(
    ("scripts", "flag", "remedy"),
    [
        ({}, "--setup=module load nothing", r"(?s)check --setup.*module: command not found"),
        ({"sbatch": "echo invalid partition >&2; exit 1"}, "--partition=x", "invalid partition; check the"),
        ({"sbatch": "echo 1"}, "--cpus=1", "a folder that the nodes can write"),
        (
            {"sbatch": "echo 1", "squeue": "echo 1 PENDING QOSMaxWall"},
            "--wait=1.5",
            "QOSMaxWall.*ask for less",
        ),
    ],
)
def test_a_job_that_never_reports_is_explained(tmp_path, monkeypatch, on_slurm, scripts, flag, remedy):
    calls = programs.install(tmp_path, monkeypatch, **scripts)
    status, failed, said = doctor(*on_slurm, flag)
    assert (status, failed) == (1, ["start"]) and re.search(remedy, said)
    assert ("scancel 1" in calls()) == ("partition" not in flag)

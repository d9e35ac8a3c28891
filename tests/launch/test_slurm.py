"""Against a real Slurm, whose one node has two fake GPUs."""

import contextlib
import os
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest

import volproc as vp
from tests import runs, services
from tests.runs import IMAGE, chain, components, copy, driver, succeeds, until
from volproc.launch.base import Ended, Waiting

pytestmark = [pytest.mark.slow, pytest.mark.slurm, pytest.mark.mongo, pytest.mark.usefixtures("slurm")]


def jobs(folder):
    """The ids of the queued and running jobs that were submitted from `folder`."""
    listing = subprocess.run(["squeue", "-h", "-t", "PD,R", "-o", "%i %Z"], capture_output=True, text=True)
    return [line.split()[0] for line in listing.stdout.splitlines() if line.endswith(f" {folder}")]


def test_gpu_jobs_end_with_their_blocks_and_cpu_jobs_queue_once(tmp_path, mongod, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = tmp_path / 'it\'s a "b" $(touch pwned) %j'
    on_gpu, gpu = copy(folder, 8, "gpu", needs="gpu")
    on_cpu, cpu = copy(folder, 16, "cpu", on_gpu)

    def alone(labels):
        until(lambda: not {call["SLURM_JOB_ID"] for call in gpu.calls()} & set(jobs(tmp_path)), 20)
        assert os.environ["GREETING"] == "hello there"
        return labels

    cells = vp.segment(on_cpu, folder / "cells.zarr", model=vp.Threshold(runs.THRESHOLD), block=8)
    last = vp.map_blocks(cells, folder / "last.zarr", fn=alone, block=32, version=1)
    workers = {
        "gpu": vp.Slurm(3, gpus=1),
        "cpu": vp.Slurm(1, memory=1, time=9, setup="export GREETING='hello there'"),
    }
    vp.run(last, workers=workers, db=mongod.url, host="127.0.0.1", retries=0, progress=False)
    assert np.array_equal(last.read(), components())
    assert {call["CUDA_VISIBLE_DEVICES"] for call in gpu.calls()} <= {"0", "1"}
    assert {call["CUDA_VISIBLE_DEVICES"] for call in cpu.calls()} <= {None, "", "NoDevFiles"}
    assert len(list(folder.glob("*.volproc/logs/*-cpu-*"))) == 1
    assert not jobs(tmp_path) and not (tmp_path / "pwned").exists()


def test_a_preempted_job_is_replaced_and_the_password_shows_nowhere(tmp_path):
    trace = runs.Trace(tmp_path / "copy-trace")
    trace.tell("wait", "16_0_0")
    code = f"vp.run(runs.chain({str(tmp_path)!r})[0], workers=vp.Slurm(1), host='127.0.0.1')"
    with (
        services.protected_mongod(tmp_path / "db") as url,
        driver(code, cwd=tmp_path, env=os.environ | {"VOLPROC_DB": url}) as run,
    ):
        until(lambda: "16_0_0" in trace.corners("begun"))
        (job,) = jobs(tmp_path)
        seen = subprocess.check_output(["scontrol", "write", "batch_script", job, "-"], text=True)
        seen += subprocess.check_output(["scontrol", "show", "job", job], text=True)
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                seen += " ".join(process.cmdline())
        subprocess.run(["scancel", job], check=True)
        until(lambda: job not in jobs(tmp_path))
        trace.untell("wait", "16_0_0")
        seen += succeeds(run)
    assert np.array_equal(vp.open(tmp_path / "cells.zarr").read(), components())
    files = [file for file in tmp_path.glob("*.zarr*/**/*") if file.is_file()]
    password = (tmp_path / "db/password").read_text()
    assert password not in seen and not [file for file in files if password.encode() in file.read_bytes()]


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_cancels_running_and_queued_jobs(tmp_path, mongod, ending):
    flags = ["--cluster=slurm", "--workers=3", "--setup=sleep 100", f"--db={mongod.url}", "--host=127.0.0.1"]
    vp.run(vp.convert(IMAGE, tmp_path / "image.zarr"), **runs.QUIET)
    command = [
        "segment",
        "image.zarr",
        "cells.zarr",
        "--model=threshold",
        "--block=16",
        "--memory=6G",
        *flags,
    ]
    with runs.started(sys.executable, "-m", "volproc", *command, cwd=tmp_path) as run:
        until(lambda: len(jobs(tmp_path)) == 3)
        run.send_signal(ending)
        assert run.wait(60) == 130
    assert not jobs(tmp_path)


def test_a_job_that_slurm_refuses_is_explained(tmp_path, mongod):
    with pytest.raises(vp.InputError, match=r"(?i)invalid partition"):
        vp.run(chain(tmp_path)[0], workers=vp.Slurm(1, partition="none"), db=mongod.url, host="127.0.0.1")


def test_the_job_scripts_run_a_driver_and_an_array_of_workers(tmp_path, mongod):
    vp.run(vp.convert(IMAGE, tmp_path / "image.zarr"), **runs.QUIET)
    scripts = runs.ROOT / "scripts/cluster"
    command = ["volproc", "segment", "image.zarr", "cells.zarr", "--model=threshold", "--block=16"]
    command += [f"--threshold={runs.THRESHOLD}", "--cluster=external", "--host=127.0.0.1"]
    path = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    for words in (
        [scripts / "driver.sbatch", *command],
        ["--array=1-2", scripts / "workers.sbatch", "cells.zarr"],
    ):
        env = os.environ | {"VOLPROC_DB": mongod.url, "PATH": path}
        subprocess.run(["sbatch", "--mem=1G", *words], cwd=tmp_path, env=env, check=True)
    until(lambda: not jobs(tmp_path), 200)
    assert np.array_equal(vp.open(tmp_path / "cells.zarr").read(), components())


def test_a_job_that_can_never_start_has_a_reason_and_a_suspended_one_is_noticed(tmp_path):
    waiting, launcher = vp.Slurm(1, extra="--hold"), vp.Slurm(1)
    held, running = (each.start(0, ["sleep", "100"], tmp_path / "log", {}) for each in (waiting, launcher))
    try:
        until(lambda: launcher.poll([held, running]) == [Waiting("JobHeldUser"), "running"], 30)
        subprocess.run(["scontrol", "suspend", running], check=True)
        assert launcher.poll([running])[0].suspended and launcher.poll(["999999"])[0].lost
    finally:
        launcher.stop([held, running])
    until(lambda: all(isinstance(state, Ended) for state in launcher.poll([held, running])), 30)


def test_the_only_node_gets_another_job_after_its_worker_was_retired(tmp_path, mongod, monkeypatch):
    def breaks_once(image):
        if not (tmp_path / "broke").exists():
            (tmp_path / "broke").touch()
            raise RuntimeError("CUDA error: unspecified launch failure")
        return image

    monkeypatch.setattr(vp.Slurm, "poll_seconds", 0.5)
    result = vp.map_blocks(IMAGE, tmp_path / "out.zarr", fn=breaks_once, needs="gpu")
    report = vp.run(result, workers=vp.Slurm(1, extra="-G 1"), db=mongod.url, host="127.0.0.1", retries=0)
    assert np.array_equal(result.read(), IMAGE) and len(report.retired) == 1

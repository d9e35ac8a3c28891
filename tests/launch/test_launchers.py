import doctest
import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import volproc as vp
from tests import runs, services
from tests.runs import chain, components, succeeds
from volproc.cli.workers import workers_from_flags
from volproc.launch.base import Launcher

AWKWARD = 'it\'s a "b" $(touch pwned) %j; é'


def test_slurm_flags():
    options = {
        "gpus": 1,
        "cpus": 4,
        "memory": "1.5G",
        "time": "1-02:00:00",
        "partition": "a b",
        "account": "x",
    }
    assert vp.Slurm(2, **options, extra="--qos='very high'").flags() == [
        "--gres=gpu:1",
        "--cpus-per-task=4",
        "--mem=1536M",
        "--time=1560",
        "--partition=a b",
        "--account=x",
        "--qos=very high",
    ]


def test_lsf_flags():
    flags = vp.LSF(2, gpus=1, cpus=4, memory=2, time="4h", partition="q", account="p").flags()
    assert (
        shlex.join(flags)
        == "-n 4 -gpu num=1:j_exclusive=yes -M 2048MB -R 'span[hosts=1] rusage[mem=2048MB/host]' "
        "-W 240 -q q -P p"
    )


@pytest.mark.parametrize(
    "make",
    [
        lambda: vp.Slurm(0),
        lambda: vp.Slurm(1, cpus=2.0),
        lambda: vp.Slurm(1, gpus=[0]),
        lambda: vp.Slurm(1, gpus="gpu:a100:1"),
        lambda: vp.LSF(1, gpus="a100:1:mode=shared"),
        lambda: vp.Slurm(1, memory="lots"),
        lambda: vp.LSF(1, time="soon"),
        lambda: vp.Local(2, gpus=2),
        lambda: vp.Command(1, "ssh node"),
    ],
)
def test_bad_settings_are_refused(make):
    with pytest.raises(vp.InputError):
        make()


def test_the_command_line_has_separate_settings_for_gpu_jobs():
    flags = {"cluster": "slurm", "workers": 30, "memory": "4G", "gpu_workers": 2, "gpu_partition": "gpu"}
    assert workers_from_flags(flags) == {
        "cpu": vp.Slurm(30, memory="4G", extra=[]),
        "gpu": vp.Slurm(2, gpus=1, memory="4G", partition="gpu", extra=[]),
    }


@pytest.mark.parametrize("template", ["env A={index} {command}", "sh -c {command}"])
def test_a_command_starts_workers_whatever_the_path(tmp_path, template, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cells, _ = chain(tmp_path / AWKWARD)
    vp.run(cells, workers=vp.Command(1, template), host="127.0.0.1", progress=False)
    assert np.array_equal(cells.read(), components()) and not (tmp_path / "pwned").exists()


def test_the_launcher_in_the_docstring_of_the_interface_works(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (example,) = doctest.DocTestFinder(recurse=False).find(Launcher, globs={"__name__": "__main__"})
    assert doctest.DocTestRunner().run(example).failed == 0


@pytest.mark.slow
@pytest.mark.mongo
def test_lsf_jobs_are_submitted_and_replaced(tmp_path, mongod, monkeypatch, caplog):
    (home := tmp_path / "lsf").mkdir()
    for tool in ("bsub", "bjobs", "bkill"):
        command = shlex.join([sys.executable, str(Path(__file__).with_name("lsf_stand_in.py")), tool])
        (home / tool).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        (home / tool).chmod(0o755)
    monkeypatch.setenv("PATH", f"{home}:{os.environ['PATH']}")
    monkeypatch.setenv("LSF_STAND_IN", str(home))
    monkeypatch.setattr(vp.LSF, "poll_seconds", 0.5)
    cells, trace = chain(tmp_path / AWKWARD)
    trace.tell("once-die", "16_0_0")
    vp.run(cells, workers=vp.LSF(1, cpus=3, memory=1), db=mongod.url, host="127.0.0.1", progress=False)
    assert np.array_equal(cells.read(), components())
    assert {(call["LSB_JOBID"], call["OMP_NUM_THREADS"]) for call in trace.calls()} == {
        ("100", "3"),
        ("101", "3"),
    }
    assert json.loads((home / "100.json").read_text())["M"] == "1024MB"
    assert len(list(home.glob("*.status"))) == 2 and "if it ran out of memory" in caplog.text


@pytest.fixture
def namespaces():
    """Two hosts, 10.77.0.1 and 10.77.0.2, joined by one cable and by nothing else."""
    names = [f"volproc-{os.getpid()}-{side}" for side in "ab"]
    if (
        not shutil.which("ip")
        or subprocess.run(["ip", "netns", "add", names[0]], capture_output=True).returncode
    ):
        pytest.skip("only root can make network namespaces")
    steps = [
        f"netns add {names[1]}",
        f"link add name near netns {names[0]} type veth peer name far netns {names[1]}",
    ]
    for number, (name, cable) in enumerate(zip(names, ("near", "far"), strict=True), 1):
        steps += [f"-n {name} addr add 10.77.0.{number}/24 dev {cable}"]
        steps += [f"-n {name} link set dev {device} up" for device in (cable, "lo")]
    try:
        for step in steps:
            subprocess.run(["ip", *step.split()], check=True)
        yield [["ip", "netns", "exec", name] for name in names]
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name])


@pytest.mark.slow
@pytest.mark.mongo
def test_driver_and_workers_in_separate_networks(tmp_path, namespaces):
    near, far = namespaces
    with services.protected_mongod(tmp_path / "db", "10.77.0.1", near) as url:
        # The workers get no environment, as over ssh, so the password has to reach them in another way.
        workers = f"vp.Command(2, {shlex.join([*far, 'env', '-u', 'VOLPROC_DB']) + ' {command}'!r})"
        code = f"vp.run(runs.chain({str(tmp_path)!r})[0], workers={workers}, host='10.77.0.1')"
        with runs.driver(code, near, env=os.environ | {"VOLPROC_DB": url}) as run:
            succeeds(run)
    assert np.array_equal(vp.open(tmp_path / "cells.zarr").read(), components())

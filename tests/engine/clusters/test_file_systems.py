"""Old SQLite, and file systems whose locks are missing or stay on each host."""

import os
import shutil
import socket
import sqlite3
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import volproc as vp
from tests import runs
from tests.runs import IMAGE, QUIET, components, copy, done, driver, succeeds, until

ON_NODE_7 = "import socket; socket.gethostname = lambda: 'node7'\n"


@pytest.fixture(scope="module")
def cluster_locks(tmp_path_factory):
    """A function that returns the environment in which a folder has such locks."""
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("the stand-in for a cluster's locks needs Linux and a C compiler")
    library = tmp_path_factory.mktemp("locks") / "locks.so"
    source = Path(__file__).with_name("cluster_locks.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
    return lambda kind, folder: {"LD_PRELOAD": str(library), "LOCKS": kind, "LOCKS_BELOW": str(folder)}


@pytest.mark.slow
@pytest.mark.old_sqlite
@pytest.mark.parametrize("version", ["3.26", "3.34"])
def test_the_sqlite_of_rhel_8_and_9_will_do(tmp_path, version):
    library = Path(os.environ.get("VOLPROC_TEST_SQLITE", ""), version, "lib/libsqlite3.so.0")
    if not library.exists():
        pytest.skip(f"no SQLite {version}: set VOLPROC_TEST_SQLITE as .ci/run does")
    assert not sqlite3.sqlite_version.startswith(version)
    code = (
        f"import sqlite3, pytest; assert sqlite3.sqlite_version.startswith({version!r})\n"
        f"vp.run(runs.chain({str(tmp_path)!r})[0], workers=1)\n"
        "sys.exit(pytest.main(['tests/ledger', '-k', 'sqlite', '-p', 'no:cacheprovider']))"
    )
    # Python was built against a newer release, which supplies the two functions that the old one lacks.
    (newer,) = {each.path for each in psutil.Process().memory_maps() if "libsqlite3" in each.path}
    with driver(code, cwd=runs.ROOT, env=os.environ | {"LD_PRELOAD": f"{library} {newer}"}) as run:
        succeeds(run)
    assert np.array_equal(vp.open(tmp_path / "cells.zarr").read(), components())


@pytest.mark.slow
def test_the_advice_for_a_file_system_without_locks_works(tmp_path, cluster_locks):
    vp.run(vp.convert(IMAGE, tmp_path / "lustre/image.zarr"), **QUIET)
    env = os.environ | cluster_locks("none", tmp_path / "lustre")
    command = ["segment", "lustre/image.zarr", "lustre/cells.zarr", "--model=threshold", "--block=16"]
    command += [f"--threshold={runs.THRESHOLD}", "--workers=1"]
    refused = runs.volproc(*command, cwd=tmp_path, env=env)
    assert refused.returncode == 2 and "has no locks" in refused.stderr and "--workdir" in refused.stderr
    advised = runs.volproc(*command, "--workdir=home", cwd=tmp_path, env=env)
    assert advised.returncode == 0, advised.stderr
    assert np.array_equal(vp.open(tmp_path / "lustre/cells.zarr").read(), components())


def test_the_unfinished_chunk_of_a_killed_worker_does_not_stay(tmp_path):
    copied, trace = copy(tmp_path)
    trace.tell("raise", "16_16_16")
    with pytest.raises(vp.RunFailed):
        vp.run(copied, retries=0, **QUIET)
    chunk = next(file for file in Path(copied.path).glob("**/c/**/0") if file.is_file())
    chunk.with_name("0_74dfeefea3aac561.__lock").touch()
    trace.untell("raise", "16_16_16")
    vp.run(copied, **QUIET)
    assert not list(Path(copied.path).rglob("*.__lock"))


@pytest.mark.slow
def test_a_login_node_names_the_host_of_a_run_and_leaves_its_ledger_alone(tmp_path, cluster_locks):
    copied, trace = copy(tmp_path)
    trace.tell("wait", "0_16_16")
    login_node = os.environ | cluster_locks("local", tmp_path)

    def ledger_files():
        files = tmp_path.glob("*.volproc/ledger.sqlite*")
        return {file.name: (file.stat().st_ino, file.stat().st_mtime_ns, file.read_bytes()) for file in files}

    with driver(f"{ON_NODE_7}vp.run(runs.copy({str(tmp_path)!r})[0], workers=0)") as run:
        until(lambda: "0_16_16" in trace.corners("begun"))
        before = ledger_files()
        shown = runs.volproc("status", copied.path, env=login_node).stdout
        assert "running on node7" in shown and shown.splitlines()[-1].split()[:4] == ["map", "3", "0", "5"]
        assert runs.volproc("resume", copied.path, "--dry-run", env=login_node).returncode == 0
        second_run = runs.volproc("resume", copied.path, env=login_node)
        assert second_run.returncode == 2 and "another run is writing" in second_run.stderr
        assert len(before) == 3 and ledger_files() == before
        trace.untell("wait", "0_16_16")
        succeeds(run)
    assert np.array_equal(copied.read(), IMAGE)


def test_a_run_that_was_killed_on_another_host_is_taken_over(tmp_path, monkeypatch):
    copied, trace = copy(tmp_path)
    trace.tell("raise", "16_16_16")
    with monkeypatch.context() as patch, pytest.raises(vp.RunFailed):
        patch.setattr(socket, "gethostname", lambda: "node7")
        vp.run(copied, retries=0, **QUIET)
    files = sorted(tmp_path.glob("*.volproc/*"))
    assert done(copied.path) == 7 and sorted(tmp_path.glob("*.volproc/*")) == files
    (tmp_path / "copy.zarr.volproc/lock").write_text(f"process 1 on node7\n{time.time() - 29:.0f}\n")
    trace.untell("raise", "16_16_16")
    assert vp.run(copied, **QUIET).computed == 1

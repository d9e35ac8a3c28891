"""All that a release left in a folder, its plans included, still works with this code.

`tests/stored/make.py` makes the archives. These tests use only the public interface and the stored formats.
"""

import contextlib
import io
import itertools
import json
import logging
import re
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import volproc as vp
from tests.stored.archive import ARCHIVES, copy_run, environment, finished_blocks, list_runs
from volproc.cli import main

CHECKOUT = Path(vp.__file__).parents[1]
RUNS = [(archive, run) for archive in sorted(ARCHIVES.glob("*.tar.xz")) for run in list_runs(archive)]
OLDEST = "0.1.0.tar.xz"
ADVICE = "run the script again"

# The runs of the oldest release that are tried by default. All others are slow.
QUICK = {
    "every_operation_script/finished",
    "captures_script/finished",
    "cells_script/finished",
    "cells_script/predict",
    "segment_command/finished",
    "segment_command/predict",
    "segment_command/relabel",
    "workdir_command/finished",
    "stitch_command/finished",
    "pyramid_command/finished",
    "pyramid_command/levels_1_2",
    "convert_command/finished",
    "resample_command/finished",
    "measure_command/finished",
}


def for_runs(wanted, quick=QUICK):
    """Repeat a test for each stored run that `wanted` accepts. The test gets it as the fixture `run`."""
    cases = []
    for archive, run in RUNS:
        marks = [] if run.name in quick and archive.name == OLDEST else [pytest.mark.slow]
        if run.job.startswith("cellpose"):
            marks = [pytest.mark.slow, pytest.mark.cellpose(version=3)]
        if wanted(run):
            release = archive.name.removesuffix(".tar.xz")
            cases.append(pytest.param(archive, run, marks=marks, id=f"{release}/{run.name}"))
    return pytest.mark.parametrize(("unpacked", "run"), cases, indirect=["unpacked"])


@pytest.fixture(scope="session")
def unpacked_archives():
    return {}


@pytest.fixture
def unpacked(request, unpacked_archives, tmp_path_factory):
    """The folder into which an archive is unpacked, once. Tests work on copies of its runs."""
    archive = request.param
    if archive not in unpacked_archives:
        unpacked_archives[archive] = tmp_path_factory.mktemp("unpacked")
        with tarfile.open(archive) as packed:
            packed.extractall(unpacked_archives[archive], filter="data")
    return unpacked_archives[archive]


@pytest.fixture
def folder(unpacked, run, tmp_path, monkeypatch):
    """A copy of the run. The current folder is another, so a stored command must find its own."""
    copy_run(unpacked, run.name, tmp_path / "run")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))  # loading a plan extends it
    return tmp_path / "run"


@pytest.fixture
def reference(unpacked, run):
    """The folder in which the release finished the same script or command."""
    return unpacked / run.job / "finished"


def volproc(*words, status=0):
    """Run a command in this process, and check its exit status."""
    result = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def run_again(run, folder):
    """Repeat a script or command, as it was typed."""
    if run.is_script:
        options = {"cwd": folder, "env": environment(CHECKOUT, folder), "capture_output": True, "text": True}
        ended = subprocess.run(run.command_line(), **options)
        assert ended.returncode == 0, ended.stderr
    else:
        with contextlib.chdir(folder):
            volproc(*run.words[1:])


def status_of(output):
    return json.loads(volproc("status", output, "--json").stdout)


def audit_of(output):
    return json.loads(volproc("audit", output, "--windows", 2, "--json").stdout)


def report_of(output):
    """Write a report. Return its slices, and the command's warnings."""
    warnings = io.StringIO()  # pytest keeps the logger from reaching standard error
    handler = logging.StreamHandler(warnings)
    logging.getLogger("volproc").addHandler(handler)
    try:
        volproc("report", output, "--html", "report.html")
    finally:
        logging.getLogger("volproc").removeHandler(handler)
    slices = re.findall(r'<img src="([^"]+)" alt="Slice', Path("report.html").read_text())
    return slices, warnings.getvalue()


def assert_same_results(run, folder, reference):
    for output in run.outputs:
        found, expected = folder / output, reference / output
        if found.suffix == ".json":
            assert np.allclose(vp.Layout(found).positions, vp.Layout(expected).positions)
        elif found.suffix in (".csv", ".parquet"):
            read = pd.read_csv if found.suffix == ".csv" else pd.read_parquet
            pd.testing.assert_frame_equal(read(found), read(expected))
        elif found.name == "meshes":
            assert mesh_files(found) == mesh_files(expected) != {}
        elif found.name == "plate.ome.zarr":
            for name in vp.open_images(expected):
                assert_same_levels(found / name, expected / name)
        elif found.name != "record":  # that of a daisy task holds no result
            assert_same_levels(found, expected)


def mesh_files(folder):
    return {file.name: file.read_bytes() for file in folder.glob("*:*")}


def assert_same_levels(found, expected):
    for level in itertools.count():
        try:
            expected_level = vp.open(expected, level=level)
        except vp.InputError:
            assert level > 0
            return
        assert np.array_equal(vp.open(found, level=level).read(), expected_level.read()), (found, level)


def assert_only_the_rest_was_computed(before, folder, reference):
    after = finished_blocks(folder)
    assert before < after
    assert len(after) == len(finished_blocks(reference))


def test_there_are_stored_runs():
    assert {run.name for _, run in RUNS} >= QUICK


@for_runs(lambda run: run.is_finished)
def test_a_finished_run_computes_nothing_when_it_is_run_again(run, folder, reference):
    run_again(run, folder)
    assert finished_blocks(folder) == finished_blocks(reference) != set()
    assert_same_results(run, folder, reference)


@for_runs(lambda run: not run.is_script and not run.is_finished)
def test_a_killed_command_computes_only_the_rest_when_it_is_run_again(run, folder, reference):
    before = finished_blocks(folder)
    run_again(run, folder)
    assert_only_the_rest_was_computed(before, folder, reference)
    assert_same_results(run, folder, reference)


@for_runs(lambda run: run.is_finished)
def test_status_shows_a_finished_output_as_complete(run, folder):
    for output in run.outputs:
        status = status_of(folder / output)
        assert status["complete"]
        assert status["stages"]
    for output in run.segmentations:
        assert len(vp.open(folder / output).boxes()) >= 5


@for_runs(lambda run: not run.is_finished)
def test_status_shows_how_far_a_killed_run_came(run, folder):
    statuses = {output: status_of(folder / output) for output in run.outputs}
    assert not any(status["running"] for status in statuses.values())

    killed = statuses[run.killed_output]
    shown_name = run.killed_stage.removesuffix(" level 1")  # the levels of a daisy task are shown as one
    (stage,) = [stage for stage in killed["stages"] if stage["name"] == shown_name]
    assert not killed["complete"]
    assert 0 < stage["done"] < stage["total"]


@for_runs(lambda run: not run.is_script and not run.is_finished)
def test_resume_finishes_a_killed_command_at_once(run, folder, reference):
    before = finished_blocks(folder)
    volproc("resume", folder / run.killed_output)
    assert_only_the_rest_was_computed(before, folder, reference)
    assert_same_results(run, folder, reference)


@for_runs(lambda run: not run.is_script and run.is_finished)
def test_resume_has_nothing_to_do_for_a_finished_command(run, folder, reference):
    for output in run.outputs:
        assert "nothing to do" in volproc("resume", folder / output).stderr
    assert finished_blocks(folder) == finished_blocks(reference)


@for_runs(lambda run: not run.is_script and run.is_finished and run.segmentations)
def test_audit_works_at_once_on_the_output_of_a_command(run, folder, reference):
    for output in run.segmentations:
        assert audit_of(folder / output)["objects"] > 0
    assert finished_blocks(folder) == finished_blocks(reference)


@for_runs(lambda run: not run.is_script)
def test_report_works_at_once_on_the_output_of_a_command(run, folder):
    before = finished_blocks(folder)
    for output in run.outputs:
        _, said = report_of(folder / output)
        assert "again" not in said
    assert finished_blocks(folder) == before


@for_runs(lambda run: not run.is_script and run.is_finished and run.segmentations)
def test_report_shows_the_labels_of_a_command_over_their_image(run, folder):
    (output,) = run.segmentations
    with_plan, _ = report_of(folder / output)

    for file in list(folder.rglob("plan.*")):
        file.unlink()
    labels_alone, _ = report_of(folder / output)
    assert with_plan
    assert with_plan != labels_alone


@for_runs(lambda run: run.is_script and not run.is_finished)
def test_resume_asks_for_a_killed_script_which_then_computes_only_the_rest(run, folder, reference):
    before = finished_blocks(folder)
    assert ADVICE in volproc("resume", folder / run.killed_output, status=2).stderr
    assert finished_blocks(folder) == before

    run_again(run, folder)
    assert_only_the_rest_was_computed(before, folder, reference)
    assert_same_results(run, folder, reference)
    assert "nothing to do" in volproc("resume", folder / run.killed_output).stderr
    for output in run.segmentations:
        assert audit_of(folder / output)["objects"] > 0


@for_runs(
    lambda run: run.is_script and run.is_finished and run.segmentations, quick={"cells_script/finished"}
)
def test_audit_and_report_ask_for_the_script_until_it_has_been_run_again(run, folder):
    labels_alone = {}
    for output in run.segmentations:
        assert ADVICE in volproc("audit", folder / output, status=2).stderr
        labels_alone[output], said = report_of(folder / output)
        assert labels_alone[output]
        assert ADVICE in said

    run_again(run, folder)
    for output in run.segmentations:
        over_the_image, said = report_of(folder / output)
        assert over_the_image != labels_alone[output]
        assert ADVICE not in said
        assert audit_of(folder / output)["objects"] > 0
        assert "nothing to do" in volproc("resume", folder / output).stderr


@for_runs(lambda run: run.is_script, quick={"cells_script/finished", "cells_script/predict"})
def test_report_writes_a_page_for_any_output_of_a_script(run, folder):
    for output in run.outputs:
        report_of(folder / output)
        assert Path(output).name in Path("report.html").read_text()

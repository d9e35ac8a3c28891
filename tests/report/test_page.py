import os
import re
import shutil
import subprocess

import pytest

import volproc as vp
from tests.runs import IMAGE, QUIET, THRESHOLD, chain, volproc
from volproc.engine.workfolder.clean import clean
from volproc.report.page import write_page

HOSTILE = "<img src=x onerror=document.body.remove()> & 'co'"


@pytest.fixture
def table(tmp_path):
    cells = vp.segment(IMAGE, tmp_path / f"{HOSTILE}.zarr", model=vp.Threshold(THRESHOLD), block=16)
    vp.run(table := vp.measure(cells, tmp_path / "cells.csv"), **QUIET)
    return table


def test_the_page_is_self_contained_and_keeps_names_as_text(table):
    page = write_page(table.path, None, None, None).read_text()
    for part in ("measure: cells.csv", "Slices", "Object sizes", "Block times", "agglomerate", "min_iou"):
        assert part in page
    assert "&lt;img src=x" in page and "<img src=x" not in page
    assert all(url.startswith("data:image/png") for url in re.findall(r'(?:src|href)="([^"]*)', page))


def test_failures_show_and_a_cleaned_output_still_has_a_page(tmp_path):
    cells, trace = chain(tmp_path)
    trace.tell("raise", "0_0_16")
    with pytest.raises(vp.RunFailed):
        vp.run(cells, **QUIET)
    page = write_page(cells.path, None, None, None).read_text()
    assert "(unfinished)" in page and "no good at 0_0_16" in page
    trace.untell("raise", "0_0_16")
    vp.run(cells, **QUIET)
    clean(cells.path)
    assert "Object sizes" in write_page(cells.path, None, None, None).read_text()


def test_the_page_replaces_only_html_files(table):
    with pytest.raises(vp.InputError, match="html"):
        write_page(table.path, table.path, None, None)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on the PATH")
def test_a_browser_shows_the_page_with_its_audit(table, tmp_path):
    assert volproc("audit", tmp_path / f"{HOSTILE}.zarr").returncode == 0
    page = volproc("report", table.path).stdout.strip()
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-sync"
    flags += " disable-component-update dump-dom" + " no-sandbox" * (os.geteuid() == 0)
    command = [
        "chromium",
        *(f"--{flag}" for flag in flags.split()),
        f"--user-data-dir={tmp_path / 'profile'}",
    ]
    shown = subprocess.run([*command, f"file://{page}"], capture_output=True, text=True, timeout=120).stdout
    assert "segment: &lt;img src=x" in shown and "0 wrong of" in shown and "<rect" in shown

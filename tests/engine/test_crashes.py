"""A seeded sample of the stops of `tests/crashes.py`."""

import subprocess
import sys

import pytest

from tests.runs import ROOT

SCENARIOS = ["fresh", "redo", "overwrite", "overwrite-then-not", "clean"]


@pytest.mark.slow
@pytest.mark.parametrize("format", ["ome-zarr-0.5", "ome-zarr-0.4", "plate"])
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_the_same_script_finishes_after_a_stop_at_any_file_operation(tmp_path, scenario, format):
    command = [sys.executable, "-m", "tests.crashes", tmp_path, scenario, "--sample=4", f"--format={format}"]
    ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    assert not ended.stdout.startswith(f"{scenario}: 0 stops")

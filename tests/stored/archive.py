"""What the tests and the generator both know about an archive of runs with their plans.

An archive has a folder for each run, with its inputs, its script and all that the release wrote there.
The file `runs.json` lists the runs.
"""

import contextlib
import hashlib
import json
import os
import re
import shutil
import sqlite3
import sys
import tarfile
from dataclasses import dataclass
from pathlib import Path

ARCHIVES = Path(__file__).with_name("with_plans")
ORIGIN = Path("/tmp/volproc-stored")  # the folder in which every archive is made
DONE = 1  # the state of a finished block in a ledger


@dataclass(frozen=True)
class Run:
    """A script or command that a release finished, or in which it was killed."""

    job: str
    words: list[str]  # as typed in the run's folder, beginning with "python" or "volproc"
    outputs: list[str]
    segmentations: list[str]  # those of the outputs that can be audited
    killed_output: str | None = None
    killed_stage: str | None = None

    @property
    def name(self):
        """The run's folder in the archive."""
        return f"{self.job}/{self.ending}"

    @property
    def ending(self):
        """The stage in which the run was killed, spelled as in a ledger; or else "finished"."""
        return re.sub(r"\W", "_", self.killed_stage or "finished")

    @property
    def is_script(self):
        return self.words[0] == "python"

    @property
    def is_finished(self):
        return self.killed_stage is None

    def command_line(self):
        program = [sys.executable] if self.is_script else [sys.executable, "-m", "volproc"]
        return program + self.words[1:]


def list_runs(archive):
    with tarfile.open(archive) as packed:
        listing = next(member for member in packed if member.name == "runs.json")
        return [Run(**fields) for fields in json.load(packed.extractfile(listing))]


def environment(checkout, folder):
    """The environment in which a run in `folder` uses the volproc of `checkout`."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("VOLPROC_")}
    return inherited | {"PYTHONPATH": str(checkout), "CELLPOSE_LOCAL_MODELS_PATH": str(folder / "models")}


def finished_blocks(folder):
    """The ledger rows of all finished blocks under `folder`, as (stage name, output id, block, time).

    A block that is computed again gets another time.
    """
    return {row for ledger in folder.rglob("ledger.sqlite") for row in finished_in_ledger(ledger)}


def finished_in_ledger(path):
    with contextlib.closing(sqlite3.connect(path)) as ledger:
        rows = ledger.execute("SELECT stage, output, block, time FROM blocks WHERE state = ?", [DONE])
        return [(stage.rpartition("-")[0], *rest) for stage, *rest in rows]


def json_files(folder):
    return [*folder.rglob("*.json"), *folder.rglob(".zattrs")]


def copy_run(unpacked, name, folder):
    """Copy a run of an unpacked archive to `folder`, and make it look as if it had been made there.

    The pickles are left alone, since no later release loads them.
    """
    shutil.copytree(unpacked / name, folder)
    origin = ORIGIN / name

    # A recipe holds only the digest of text that a function captures, such as the path of weights.
    old_weights, new_weights = (_digest(home / "models" / "cyto3")[:16] for home in (origin, folder))
    for file in json_files(folder):
        text = file.read_text()
        if "volproc_layout" in text:  # its record holds its digest, and it finds moved tiles by name
            continue
        file.write_text(text.replace(str(origin), str(folder)).replace(old_weights, new_weights))

    # Under workdir=, the name of a work folder holds a digest of its output's path.
    for work_folder in list(folder.glob("work/*.volproc")):
        output = work_folder.name.rpartition("-")[0]
        work_folder.rename(work_folder.with_name(f"{output}-{_digest(folder / output)[:8]}.volproc"))


def _digest(path):
    return hashlib.sha256(os.fsencode(path)).hexdigest()

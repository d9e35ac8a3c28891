"""Make the archive of a release's runs, with their plans: `python -m tests.stored.make CHECKOUT`.

CHECKOUT is a checkout of the release, and this Python needs its requirements and Cellpose 3. The release
runs in subprocesses, through its public interface alone. Never replace the archive of a release with one
that later code made.

1. Each job runs once to its end, and once for each stage in which it is killed.
2. The names of this machine and of its folders are removed.
3. The folders are packed as `with_plans/VERSION.tar.xz`.
"""

import compileall
import contextlib
import dataclasses
import json
import pickletools
import re
import shutil
import socket
import sqlite3
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import psutil

from tests.stored import inputs
from tests.stored.archive import (
    ARCHIVES,
    ORIGIN,
    Run,
    environment,
    finished_in_ledger,
    json_files,
)

SCRIPTS = Path(__file__).with_name("scripts")
RELEASE = ORIGIN / "release"  # a copy of the package, so that no traceback or pickle names the checkout
INPUTS = ORIGIN / "inputs"
ATTEMPTS = 10  # at killing a run before its stage ends


@dataclasses.dataclass(frozen=True)
class Job:
    """A script or command. Lists of names are separated by spaces."""

    name: str
    typed: str
    inputs: str
    segmentations: str = ""
    other_outputs: str = ""
    kills: dict[str, str] = dataclasses.field(default_factory=dict)  # a stage, and the output that it is for

    def runs(self):
        """Yield the finished run, and then the killed ones."""
        segmentations = self.segmentations.split()
        outputs = segmentations + self.other_outputs.split()
        finished = Run(self.name, self.typed.split(), outputs, segmentations)
        yield finished
        for stage, output in self.kills.items():
            yield dataclasses.replace(finished, killed_stage=stage, killed_output=output)


JOBS = [
    Job(
        "every_operation_script",
        "python every_operation.py",
        inputs="tiles stack.tif cutoff.txt",
        segmentations="nuclei.ome.zarr raw.ome.zarr/labels/cells spots.ome.zarr",
        other_outputs="layout.json fused.ome.zarr raw.ome.zarr bright.ome.zarr detail.ome.zarr above.zarr "
        "elsewhere.ome.zarr levels.n5 sharded.ome.zarr coarse.ome.zarr matched.ome.zarr cells.parquet "
        "spots.csv",
        kills={"contrast": "detail.ome.zarr", "predict": "nuclei.ome.zarr"},
    ),
    Job(
        "captures_script",
        "python captures.py",
        inputs="channels.ome.zarr tiles",
        other_outputs="threshold.zarr automatic_threshold.zarr watershed.zarr automatic_watershed.zarr "
        "model_as_function.zarr model_in_attribute.zarr model_class.zarr input_volume.zarr "
        "computed_volume.zarr storage.zarr tiles.zarr tiles_on_a_grid.zarr computed_layout.zarr "
        "stored_layout.zarr table.zarr",
    ),
    Job(
        "cells_script",
        "python cells.py",
        inputs="channels.ome.zarr",
        segmentations="cells.ome.zarr",
        other_outputs="cells.csv",
        kills={"predict": "cells.ome.zarr", "relabel": "cells.ome.zarr"},
    ),
    Job(
        "large_slices_script",
        "python large_slices.py",
        inputs="large_slices.zarr",
        other_outputs="cubes.ome.zarr",
        kills={"split": "cubes.ome.zarr", "copy": "cubes.ome.zarr"},
    ),
    Job(
        "segment_command",
        "volproc segment channels.ome.zarr cells.ome.zarr --channel 1 --model watershed --diameter 10 "
        "--block 32 --workers 0",
        inputs="channels.ome.zarr",
        segmentations="cells.ome.zarr",
        kills={
            "statistics": "cells.ome.zarr",
            "predict": "cells.ome.zarr",
            "faces": "cells.ome.zarr",
            "relabel": "cells.ome.zarr",
        },
    ),
    Job(
        "workdir_command",
        "volproc segment stack.tif cells.ome.zarr --model threshold --threshold 90 --block 16 "
        "--workers 1 --workdir work",
        inputs="stack.tif",
        segmentations="cells.ome.zarr",
        kills={"predict": "cells.ome.zarr"},
    ),
    Job(
        "stitch_command",
        "volproc stitch tiles fused.ome.zarr --elastic on --workers 0",
        inputs="tiles",
        other_outputs="fused.layout.json fused.ome.zarr",
        kills={"pairs": "fused.layout.json", "patches": "fused.layout.json"},
    ),
    Job(
        "pyramid_command",
        "volproc pyramid sparse.ome.zarr --factors 2 --factors 2 --workers 0",
        inputs="sparse.ome.zarr",
        other_outputs="sparse.ome.zarr",
        kills={"levels 1-2": "sparse.ome.zarr"},
    ),
    Job(
        "convert_command",
        "volproc convert stack.tif raw.n5 --voxel-size 40,4,4 --unit nm --roi 2:10,0:48,8:64 --workers 0",
        inputs="stack.tif",
        other_outputs="raw.n5",
    ),
    Job(
        "resample_command",
        "volproc resample channels.ome.zarr coarse.ome.zarr --channel 0 --voxel-size 0.8 --workers 0",
        inputs="channels.ome.zarr",
        other_outputs="coarse.ome.zarr",
    ),
    Job(
        "measure_command",
        "volproc measure labels.tif table.parquet --voxel-size 0.5 --intensity channels.ome.zarr "
        "--intensity-channel 1 --workers 0",
        inputs="labels.tif channels.ome.zarr",
        other_outputs="table.parquet",
    ),
    Job(
        "cellpose_script",
        "python cellpose_cells.py",
        inputs="channels.ome.zarr models",
        segmentations="cells.ome.zarr",
        kills={"follow": "cells.ome.zarr"},
    ),
    Job(
        "cellpose_captures_script",
        "python cellpose_captures.py",
        inputs="channels.ome.zarr models",
        other_outputs="defaults.zarr by_name.zarr percentiles.zarr fixed_range.zarr unscaled.zarr",
    ),
    Job(
        "cellpose_command",
        "volproc segment channels.ome.zarr cells.ome.zarr --channel 1 --model cellpose "
        "--weights models/cyto3 --no-gpu --eval flow_threshold=0 --block 32 --workers 0",
        inputs="channels.ome.zarr models",
        segmentations="cells.ome.zarr",
        kills={"follow": "cells.ome.zarr"},
    ),
    Job(
        "cellpose_flows_command",
        "volproc flows channels.ome.zarr flows.ome.zarr --channel 1 --weights models/cyto3 --no-gpu "
        "--workers 0",
        inputs="channels.ome.zarr models",
        other_outputs="flows.ome.zarr",
    ),
    Job(
        "objects_script",
        "python objects.py",
        inputs="stack.tif",
        other_outputs="regions.ome.zarr cells.parquet left.ome.zarr tips.csv meshes left.ome.tif",
        kills={
            "faces": "regions.ome.zarr",
            "measure": "cells.parquet",
            "mesh": "meshes",
            "detect": "tips.csv",
        },
    ),
    Job(
        "daisy_script",
        "python daisy_task.py",
        inputs="",
        other_outputs="record copy.ome.zarr",
        kills={"fill level 1": "record"},
    ),
    Job(
        "plate_command",
        "volproc segment fields plate.ome.zarr --pattern {well}_s{field} --model threshold --block 16 "
        "--workers 0",
        inputs="fields",
        other_outputs="plate.ome.zarr",
        kills={"predict": "plate.ome.zarr"},
    ),
    Job(
        "shading_command",
        "volproc stitch tiles even.ome.zarr --flat auto --block 16 --workers 0",
        inputs="tiles",
        other_outputs="even.layout.json even.ome.zarr",
        kills={"fuse": "even.ome.zarr"},
    ),
]


def main(checkout):
    ORIGIN.mkdir()  # this fails if another generator is at work there
    try:
        shutil.copytree(
            checkout / "volproc", RELEASE / "volproc", ignore=shutil.ignore_patterns("__pycache__")
        )
        # A plan holds a digest of the source. With this file, even the same code counts as another release.
        (RELEASE / "volproc" / "stored.py").write_text("# This copy made the stored runs.\n")
        compileall.compile_dir(RELEASE, quiet=True)
        INPUTS.mkdir()
        inputs.write_all(INPUTS)
        for job in JOBS:
            store(job)
            scrub(ORIGIN / job.name)
            check_anonymous(ORIGIN / job.name, checkout)
        print(pack(release_version()))
    finally:
        shutil.rmtree(ORIGIN)


def release_version():
    """Ask the release for its version, and check that the subprocesses import no other volproc."""
    command = [sys.executable, "-c", "import volproc; print(volproc.__version__, volproc.__file__)"]
    printed = subprocess.check_output(command, cwd=INPUTS, env=environment(RELEASE, INPUTS), text=True)
    version, file = printed.split()
    assert Path(file).is_relative_to(RELEASE), f"the runs used {file}"
    return version


def store(job):
    finished, *killed = job.runs()
    process = start(job, finished)
    assert process.wait() == 0, f"{finished.name} failed"
    for run in killed:
        total = count_in_killed_stage(run, ORIGIN / finished.name)
        for _ in range(ATTEMPTS):
            kill_in_stage(start(job, run), run, after=max(total // 4, 1))
            if 0 < count_in_killed_stage(run, ORIGIN / run.name) < total:
                break
        else:
            raise RuntimeError(f"{run.name} could not be killed between the first and last of {total} blocks")


def start(job, run):
    """Start a run in a new folder that holds its inputs and its script."""
    print(f"--- {run.name}", flush=True)
    folder = ORIGIN / run.name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for name in job.inputs.split():
        copy = shutil.copytree if (INPUTS / name).is_dir() else shutil.copy
        copy(INPUTS / name, folder / name)
    if run.is_script:
        shutil.copy(SCRIPTS / run.words[1], folder)
    return psutil.Popen(run.command_line(), cwd=folder, env=environment(RELEASE, folder))


def kill_in_stage(process, run, after):
    """Kill the driver and its workers as soon as the ledger shows `after` blocks of the run's stage."""
    while process.poll() is None and count_in_killed_stage(run, ORIGIN / run.name) < after:
        time.sleep(0.002)
    assert process.poll() in (None, 0), f"{run.name} failed"
    with contextlib.suppress(psutil.NoSuchProcess):
        process.suspend()
        children = process.children(recursive=True)
        for each in [process, *children]:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()
        psutil.wait_procs(children, timeout=5)
    process.wait()


def count_in_killed_stage(run, folder):
    """Count the blocks that the run in `folder` has finished, in the stage in which `run` is killed."""
    work_folders = [folder / f"{run.killed_output}.volproc", *folder.glob(f"work/{run.killed_output}-*")]
    count = 0
    for work_folder in work_folders:
        # Levels that are added in place have their ledger one folder down.
        for ledger in [*work_folder.glob("ledger.sqlite"), *work_folder.glob("*/ledger.sqlite")]:
            with contextlib.suppress(sqlite3.OperationalError):  # its tables are not there yet
                count += sum(stage == run.ending for stage, *_ in finished_in_ledger(ledger))
    return count


def scrub(folder):
    """Remove this machine's name and the folders of its Python."""
    for file in folder.rglob("ledger.sqlite"):
        with contextlib.closing(sqlite3.connect(file)) as ledger:
            ledger.executescript("UPDATE blocks SET host = 'host'; VACUUM")
    for file in folder.rglob("plan.json"):
        plan = json.loads(file.read_text())
        plan["path"] = [entry for entry in plan["path"] if Path(entry).is_relative_to(folder)]
        file.write_text(json.dumps(plan, indent=1))
    for file in [*folder.rglob("lock"), *folder.rglob("logs/*"), *folder.rglob("board.json")]:
        text = host_pattern().sub("host", file.read_text())
        file.write_text(text.replace(sys.prefix, "/python").replace(sys.base_prefix, "/python"))


def check_anonymous(folder, checkout):
    """Fail if a file still names this machine or one of its folders."""
    private = [sys.prefix, sys.base_prefix, Path.home(), Path(__file__).parents[2], checkout]
    for file in filter(Path.is_file, folder.rglob("*")):
        content = file.read_bytes()
        for path in private:
            assert f"{path}/".encode() not in content, f"{file} names {path}"
        assert not host_pattern().search(file.name), f"the name of {file} holds that of this machine"

    # A short host name occurs by chance in binary data, so it is looked for only in text.
    texts = {file: file.read_text() for file in json_files(folder)}
    for file in folder.rglob("plan.pickle"):
        values = [value for _, value, _ in pickletools.genops(file.read_bytes())]
        texts[file] = " ".join(value for value in values if isinstance(value, str))
    for file, text in texts.items():
        assert not host_pattern().search(text), f"{file} names this machine"


def host_pattern():
    """Match this machine's name, but not within a word or within base64."""
    return re.compile(rf"(?<![\w+/]){re.escape(socket.gethostname())}(?![\w+/])")


def pack(version):
    runs = [dataclasses.asdict(run) for job in JOBS for run in job.runs()]
    (ORIGIN / "runs.json").write_text(json.dumps(runs, indent=1))
    ARCHIVES.mkdir(exist_ok=True)
    archive = ARCHIVES / f"{version}.tar.xz"
    with tarfile.open(archive, "w:xz", preset=9, format=tarfile.GNU_FORMAT) as packed:
        for name in ["runs.json", *(job.name for job in JOBS)]:
            packed.add(ORIGIN / name, name, filter=without_owner)
    return archive


def without_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())

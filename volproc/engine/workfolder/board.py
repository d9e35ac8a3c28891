"""The board: the file through which the driver tells its workers what to do.

It lies in the work folder of the run's first unfinished output. Workers follow it from one phase to the
next, so a job has to queue, import and connect only once.
"""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Any

from volproc.engine.workfolder.folder import WorkFolder
from volproc.storage.manifest import Manifest

HEARTBEAT = 30  # seconds between two touches of the file, which show that the driver lives
BOARD_FILE = "board.json"
StageReference = tuple[int, str]  # the operation's position in the saved plan, and the name of its stage
ANY_CLASS = "any"  # of a stage that prefers a GPU, if nothing tells whether the workers have one
_MANIFEST_FIELDS = ("id", "revision", "tokens", "workdir")  # all that a worker needs of a manifest


@dataclass(frozen=True)
class PostedStage:
    """A stage that workers should compute now."""

    stage: StageReference
    counts: list[int]  # `Grid.counts` on the driver, so that a worker can check its own
    links: list[StageReference]  # the running stages whose blocks it reads


@dataclass(frozen=True)
class PostedTask:
    """A daisy task. If it has several stages, their blocks are numbered one after another."""

    id: str  # new in each phase
    stages: list[PostedStage]
    needs: str  # the class of worker, or ANY_CLASS
    blocks: int  # how many are left
    timeout: float | None  # seconds for one block


@dataclass(frozen=True)
class Board:
    """What the driver has posted. The names of the fields are the keys that are stored."""

    run: str  # the token of the run
    ended: bool
    driver: str  # the name of the driver's host
    db: str  # without its password
    retries: int
    address: tuple[str, int] | None  # of daisy's server; None between two phases
    needs: list[str]  # the classes of worker that the rest of the run needs
    outputs: dict[
        int, Manifest
    ]  # of the operations that the tasks touch, by their position in the saved plan
    tasks: list[PostedTask]
    dismissed: list[str]  # the names of the jobs that the driver has written off
    keeps_gpus: bool  # true if outputs that wait for their turn need the GPU jobs soon

    def post(self, folder: WorkFolder) -> None:
        outputs = {
            position: {name: getattr(manifest, name) for name in _MANIFEST_FIELDS}
            for position, manifest in self.outputs.items()
        }
        tasks = [vars(task) | {"stages": list(map(vars, task.stages))} for task in self.tasks]
        folder.write("board", **vars(self) | {"outputs": outputs, "tasks": tasks})

    @classmethod
    def read(cls, folder: WorkFolder) -> Board | None:
        """Return None if there is no board, or one that another release has left."""
        stored = folder.read("board")
        if stored is None or stored.keys() != {"format", *(each.name for each in fields(cls))}:
            return None
        values: dict[str, Any] = {key: value for key, value in stored.items() if key != "format"}
        outputs = stored["outputs"].items()
        values["outputs"] = {int(position): Manifest(operation="", **output) for position, output in outputs}
        values["tasks"] = [PostedTask(**task | {"stages": _read_stages(task)}) for task in stored["tasks"]]
        return cls(**values)


def _read_stages(task: dict[str, Any]) -> list[PostedStage]:
    return [
        PostedStage(tuple(each["stage"]), each["counts"], list(map(tuple, each["links"])))
        for each in task["stages"]
    ]

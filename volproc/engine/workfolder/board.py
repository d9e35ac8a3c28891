"""The board: the file through which the driver tells its workers what to do.

It lies in the work folder of the run's first unfinished output. Workers follow it from one phase to the
next, so a job has to queue, import and connect only once.
"""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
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

    id: str  # the name of its daisy task, which is new in each phase
    stage: StageReference
    needs: str  # the class of worker, or ANY_CLASS
    counts: list[int]  # `Grid.counts` on the driver, so that a worker can check its own
    links: list[StageReference]  # the running stages whose blocks it reads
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
    outputs: list[Manifest]  # one for each operation of the saved plan
    tasks: list[PostedStage]
    dismissed: list[str] = field(
        default_factory=list
    )  # the names of the jobs that the driver has written off

    def post(self, folder: WorkFolder) -> None:
        outputs = [{name: getattr(manifest, name) for name in _MANIFEST_FIELDS} for manifest in self.outputs]
        tasks = [asdict(task) for task in self.tasks]
        folder.write("board", **vars(self) | {"outputs": outputs, "tasks": tasks})

    @classmethod
    def read(cls, folder: WorkFolder) -> Board | None:
        stored = folder.read("board")
        if stored is None:
            return None
        values: dict[str, Any] = {key: value for key, value in stored.items() if key != "format"}
        values["outputs"] = [Manifest(operation="", **output) for output in stored["outputs"]]
        values["tasks"] = [PostedStage(**task) for task in stored["tasks"]]
        return cls(**values)

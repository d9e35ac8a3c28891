"""The manifest of an output: which output it is, how it was made, and whether it is complete."""

from __future__ import annotations

import uuid
from dataclasses import dataclass, field, fields
from typing import Any

from volproc.errors import InputError
from volproc.storage.conventions import CURRENT, FIRST
from volproc.version import VERSION

FORMAT = 1
Recipe = dict[str, dict[str, Any]]  # by the name of each stage, all that decides its result
InputFiles = dict[str, dict[str, Any]]  # the `FileState` of each input, by stage and by key in its recipe
_REQUIRED_KEYS = {"format", "operation", "id", "revision"}


def new_token() -> str:
    """Return a short random name."""
    return uuid.uuid4().hex[:16]


@dataclass(frozen=True)
class Manifest:
    """What an output says of itself. The names of the fields are the keys that are stored."""

    operation: str
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    revision: str = field(default_factory=new_token)  # changes whenever finished blocks are redone
    complete: bool = False
    recipe: Recipe | None = None  # None until the shapes of the inputs are known
    # For each stage, a token that names its ledger rows and its folder. A redone stage gets a new one.
    tokens: dict[str, str] = field(default_factory=dict)
    inputs: dict[str, str | None] = field(default_factory=dict)  # their paths; no part of the recipe
    # The id and revision of each tile, and of each volume among kwargs. A recipe may hold only their digest.
    input_ids: dict[str, dict[str, Any]] = field(default_factory=dict)
    input_files: InputFiles = field(default_factory=dict)
    made_at: str | None = None  # the path of the first output, when `inputs` was written
    kept: list[str] = field(default_factory=list)  # the changes that were accepted with on_change="keep"
    findings: list[str] = field(default_factory=list)
    workdir: str | None = None
    edition: int = 0  # counts the writes, so that a work folder can tell an older copy of its output
    # For the later outputs of an operation: the path to its first output, whose work folder they share.
    lead: str | None = None
    position: int = 0  # the place of this output among those of its operation
    collection: str | None = None  # for an image of a collection: the path to that, whose work folder it has
    void: bool = False  # true while what is stored is being deleted, to make way for a new output
    volproc: str = VERSION
    conventions: int = CURRENT  # by which its inputs are read; see `storage.conventions`

    @classmethod
    def from_json(cls, stored: Any, path: str | None) -> Manifest:
        """Parse the manifest that is stored with the output at `path`."""
        if not isinstance(stored, dict) or not _REQUIRED_KEYS.issubset(stored):
            raise InputError(f"the volproc manifest of {path} is damaged; delete the output to start over")
        require_format(stored["format"], FORMAT, f"the manifest of {path}")
        stored = {"conventions": FIRST} | stored  # release 0.1.0 does not state them
        if stored["conventions"] not in (FIRST, CURRENT):
            raise InputError(
                f"{path} was begun by a later release, whose conventions differ: upgrade volproc"
            )
        known = [each.name for each in fields(cls) if each.name in stored]
        return cls(**{name: stored[name] for name in known})

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT, **vars(self)}

    @property
    def ledger_id(self) -> str | None:
        """The id under which the ledger has the output's rows. Images use that of their work folder."""
        return self.id if self.collection is None else None

    def identity(self) -> dict[str, Any]:
        """Return what stands for the output in the recipes of the operations that read it."""
        return {"id": self.id, "revision": self.revision}

    def stage_key(self, stage_name: str) -> str:
        """Return the name of a stage's rows in the ledger, and of its folder."""
        safe_name = "".join(letter if letter.isalnum() else "_" for letter in stage_name[:40])
        return f"{safe_name}-{self.tokens[stage_name]}"

    def require_complete(self, path: str | None) -> None:
        if not self.complete:
            raise InputError(f"{path} is unfinished; continue it with vp.run or `volproc resume`")


def require_format(found: Any, known: int, what: str) -> None:
    """Refuse a stored format whose version this release does not know."""
    if found != known:
        raise InputError(f"{what} has format {found!r}, but this volproc reads {known}: upgrade volproc")

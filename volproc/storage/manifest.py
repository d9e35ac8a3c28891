"""The record that an output carries: which one it is, how it was made, and whether it is complete."""

from __future__ import annotations

import uuid
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from volproc.errors import InputError
from volproc.version import VERSION

FORMAT = 1
Recipe = dict[str, dict[str, Any]]


def new_token() -> str:
    return uuid.uuid4().hex[:16]


@dataclass(frozen=True)
class Manifest:
    """An output's record. Ledger rows and intermediates belong to a stage's token."""

    operation: str
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    revision: str = field(default_factory=new_token)  # new whenever finished blocks are redone
    complete: bool = False
    recipe: Recipe | None = None  # by stage; None until the shapes of the inputs are known
    tokens: dict[str, str] = field(default_factory=dict)  # by stage
    inputs: dict[str, str | None] = field(default_factory=dict)  # paths, for readers; never compared
    kept: list[str] = field(default_factory=list)  # changes accepted with on_change="keep"
    findings: list[str] = field(default_factory=list)
    workdir: str | None = None
    edition: int = 0  # times stored; by it, the work folder knows an older copy of the output
    lead: str | None = None  # the way to the first output of the same stage, whose work folder this shares
    volproc: str = VERSION

    @classmethod
    def from_json(cls, stored: Any, path: str | None) -> Manifest:
        if not isinstance(stored, dict) or not {"format", "operation", "id", "revision"} <= stored.keys():
            raise InputError(f"the volproc record of {path} is damaged; delete the output to start over")
        require_format(stored["format"], FORMAT, f"the record of {path}")
        return cls(**{f.name: stored[f.name] for f in fields(cls) if f.name in stored})

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT, **asdict(self)}

    def identity(self) -> dict[str, Any]:
        return {"id": self.id, "revision": self.revision}

    def require_complete(self, path: str | None) -> None:
        if not self.complete:
            raise InputError(f"{path} is unfinished; continue it with vp.run or `volproc resume`")


def require_format(found: Any, known: int, what: str) -> None:
    if found != known:
        raise InputError(f"{what} has format {found!r}, but this volproc reads {known}: upgrade volproc")

"""Which database a run uses."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from pathlib import Path

from volproc.errors import InputError
from volproc.ledger.base import Ledger

SQLITE, SQLITE_FILE = "sqlite", "ledger.sqlite"
_SECRETS = re.compile(r"(?<=[?&])(\w*password|authMechanismProperties)=[^&]*&?", re.IGNORECASE)


@dataclass(frozen=True)
class Database:
    """SQLite, with a file in each work folder, or a MongoDB URL. It prints without its password."""

    url: str = field(default=SQLITE, repr=False)

    def __post_init__(self) -> None:
        if self.url != SQLITE and not re.match(r"mongodb(\+srv)?://.", str(self.url)):
            raise InputError(f'db must be a URL such as mongodb://host/volproc, or "sqlite", not {self}')

    @property
    def shared(self) -> bool:
        """Whether other hosts can use it."""
        return self.url != SQLITE

    def open(self, output: str, folder: Path) -> Ledger:
        """The ledger of one output."""
        if not self.shared:
            from volproc.ledger.sqlite import SQLiteLedger

            return SQLiteLedger(folder / SQLITE_FILE, output)
        from volproc.ledger.mongo import MongoLedger

        return MongoLedger(self.url, str(self), output)

    def __str__(self) -> str:
        return _SECRETS.sub("", re.sub(r"^((?:[\w+]+://)?[^:@/]*):(?!//).*@", r"\1@", str(self.url))).rstrip(
            "?&"
        )

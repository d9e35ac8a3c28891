"""The choice of a database for a run's ledgers, as given by `db=`."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from pathlib import Path

from volproc.errors import InputError
from volproc.ledger.base import Ledger

SQLITE = "sqlite"  # the value of `db=` that stands for SQLite
SQLITE_FILE = "ledger.sqlite"  # in the work folder

_MONGODB_URL = re.compile(r"mongodb(\+srv)?://.")
# The password reaches to the last @, so that all of it is hidden even if it holds an @ that is not escaped.
_USER_AND_PASSWORD = re.compile(r"^(?P<scheme_and_user>(?:[\w+]+://)?[^:@/]*):(?!//).*@")
# Options are separated by & or by ;. What follows a ; still belongs to the value unless it has an =.
_SECRET_OPTION = re.compile(
    r"(?<=[?&;])(\w*password|authMechanismProperties)=[^&;]*(;[^&;=]*(?=[&;]|$))*[&;]?", re.IGNORECASE
)


@dataclass(frozen=True)
class Database:
    """Where ledgers are kept: in an SQLite file in each work folder, or on a MongoDB server.

    `url` is "sqlite" or the server's URL. It may hold a password, so use `str(database)` for anything that
    is shown or stored.
    """

    url: str = field(default=SQLITE, repr=False)

    def __post_init__(self) -> None:
        if self.url != SQLITE and not _MONGODB_URL.match(str(self.url)):
            raise InputError(f'db must be a URL such as mongodb://host/volproc, or "sqlite", not {self}')

    @property
    def shared(self) -> bool:
        """Whether workers on other hosts can use this database."""
        return self.url != SQLITE

    @property
    def has_password(self) -> bool:
        """Whether `url` holds a secret that `str(database)` leaves out."""
        return self.url != str(self)

    def open(self, output: str, folder: Path, *, from_afar: bool = False) -> Ledger:
        """Open the ledger of the output whose id is `output`, and whose work folder is `folder`.

        `from_afar` says that the ledger will only be read, and that its run is on another host.
        """
        if self.url == SQLITE:
            from volproc.ledger.sqlite import SQLiteLedger

            return SQLiteLedger(folder / SQLITE_FILE, output, from_afar=from_afar)
        from volproc.ledger.mongo import MongoLedger

        return MongoLedger(self.url, str(self), output)

    def __str__(self) -> str:
        """Return the URL without its password, and without any option that holds a secret."""
        url = _SECRET_OPTION.sub("", str(self.url)).rstrip("?&;")
        return _USER_AND_PASSWORD.sub(r"\g<scheme_and_user>@", url)

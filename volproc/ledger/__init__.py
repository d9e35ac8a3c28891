"""The record of finished blocks: one interface, on SQLite and on MongoDB."""

from volproc.ledger.base import DONE, FAILED, OPEN, Ledger, LedgerUnavailable, Row
from volproc.ledger.database import Database
from volproc.ledger.records import BlockRecord

__all__ = ["DONE", "FAILED", "OPEN", "BlockRecord", "Database", "Ledger", "LedgerUnavailable", "Row"]

"""The ledger: a database of the blocks that are finished, from which an interrupted run resumes.

It has one `Row` for each block that a worker has begun. A finished block's row can also hold a record, which
is the dict that the block function returned. Later stages read those records.

1. `Database.open` opens the `Ledger` of one output: a `sqlite.SQLiteLedger` or a `mongo.MongoLedger`.
2. A worker stores a row in the state OPEN when it begins a block, with `Ledger.put`.
3. Once the block's voxels are written, the worker stores the row as DONE, together with the record, which
   `records.encode` turns into bytes. After an error, it stores the row as FAILED.
4. The driver reads `Ledger.done` to skip the finished blocks, and stages read `Ledger.records`.

To add a kind of database, subclass `Ledger`, open it in `Database`, and run tests/ledger on it.
"""

from volproc.ledger.base import DONE, FAILED, OPEN, Ledger, LedgerUnavailable, Row
from volproc.ledger.database import Database
from volproc.ledger.records import BlockRecord

__all__ = ["DONE", "FAILED", "OPEN", "BlockRecord", "Database", "Ledger", "LedgerUnavailable", "Row"]

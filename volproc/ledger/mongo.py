"""The ledger in MongoDB, for workers on many hosts.

All outputs share three collections:

- volproc_outputs has one document for each output, with its marker.
- volproc_blocks has one document for each row. Its field "record" holds the encoded record, or, if that is
  too long for a document, a random name.
- volproc_parts has the parts of those long records, under their names.
"""

from __future__ import annotations

import logging
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import fields
from functools import partial
from typing import Any, ClassVar, TypeVar

import numpy as np
import pymongo
from numpy.typing import NDArray
from pymongo import errors

from volproc.ledger.base import (
    DONE,
    FAILED,
    FORMAT,
    PAGE_BYTES,
    PAGE_ROWS,
    Ledger,
    LedgerUnavailable,
    Row,
    check_format,
    done_and_failed,
    in_batches,
)

T = TypeVar("T")
Document = dict[str, Any]
log = logging.getLogger("volproc")

_CONNECT_TIMEOUT_MS = 4000
_RECONNECT_SECONDS = 3600  # how long a run waits for a server that went away
_RETRY_PAUSE_SECONDS = 0.5
_PART_BYTES = 2**23  # a document is limited to 16 MiB, so a record longer than this is stored in parts
_BLOCKS_PER_GROUP = 100_000

# The fields that a query returns.
_ROW_FIELDS = {"_id": 0} | {field.name: 1 for field in fields(Row)}
_RECORD_FIELDS = {"_id": 0, "block": 1, "record": 1}

# MongoDB's error codes.
_DUPLICATE_KEY = 11000
_SERVER_STOPS_OR_STEPS_DOWN = {43, 91, 175, 189, 11600, 11602}


class _SharedClient:
    """One client for all ledgers that a process has open on a server, since each has its own threads."""

    _open: ClassVar[dict[tuple[str, int], _SharedClient]] = {}  # by URL and process
    _lock = threading.Lock()

    def __init__(self, url: str) -> None:
        self.client: Any = pymongo.MongoClient(
            url, serverSelectionTimeoutMS=_CONNECT_TIMEOUT_MS, connectTimeoutMS=_CONNECT_TIMEOUT_MS
        )
        self._key = (url, os.getpid())
        self._users = 0

    @classmethod
    def of(cls, url: str) -> _SharedClient:
        """Return the client for a URL. The caller must `release` it."""
        with cls._lock:
            shared = cls._open.get((url, os.getpid())) or cls(url)
            cls._open[shared._key] = shared
            shared._users += 1
            return shared

    def release(self) -> None:
        with self._lock:
            self._users -= 1
            if self._users == 0:
                del self._open[self._key]
                self.client.close()


class MongoLedger(Ledger):
    """The ledger of the output with the id `output`, on the server at `url`.

    `public_url` is the same URL without its password, for messages.
    """

    def __init__(self, url: str, public_url: str, output: str) -> None:
        self._public_url = public_url
        self._output = output
        self._reconnect_seconds = 0
        try:
            self._shared: _SharedClient | None = _SharedClient.of(url)
        except (errors.PyMongoError, ValueError):
            names_only_a_user = url == public_url and "@" in url
            if names_only_a_user:
                raise LedgerUnavailable(
                    f"MongoDB at {public_url} needs a password; put the whole URL in VOLPROC_DB"
                ) from None
            # The original error is left out, because its text may quote the password.
            raise LedgerUnavailable(
                f"{public_url} is not a usable MongoDB URL; in a password, write @ : / % as %40 %3A %2F %25"
            ) from None

        database = self._shared.client.get_default_database("volproc")
        # Writes wait for the journal. If a crash of the server took back the row of a finished block, a
        # later stage would miss its record. The rows of unfinished blocks may be lost, and so need not wait.
        durable = pymongo.WriteConcern(w="majority", j=True)
        self._outputs = database.get_collection("volproc_outputs", write_concern=durable)
        self._parts = database.get_collection("volproc_parts", write_concern=durable)
        self._blocks = database.get_collection("volproc_blocks", write_concern=durable)
        self._blocks_without_waiting = database.get_collection("volproc_blocks")

        # The client connects only when it is used, so use it now to report a wrong address or password.
        try:
            self.marker()
        except LedgerUnavailable:
            self.close()
            raise

    def retry_on_disconnect(self) -> None:
        self._reconnect_seconds = _RECONNECT_SECONDS

    def marker(self) -> str | None:
        document = self._retrying(lambda: self._outputs.find_one({"_id": self._output}))
        if not document:
            return None
        check_format(document["format"], self._public_url)
        return document["marker"]

    def set_marker(self, token: str) -> None:
        def store() -> None:
            by_stage = [("output", 1), ("stage", 1)]
            self._blocks.create_index([*by_stage, ("block", 1)], unique=True)
            self._blocks.create_index([*by_stage, ("state", 1), ("block", 1), ("time", 1)])
            self._parts.create_index([*by_stage, ("record", 1), ("part", 1)])
            self._outputs.replace_one({"_id": self._output}, {"marker": token, "format": FORMAT}, upsert=True)

        self._retrying(store)

    def put(self, stage: str, rows: Iterable[tuple[Row, bytes | None]]) -> None:
        for batch in in_batches(rows):
            self._retrying(partial(self._put_batch, stage, batch))

    def row(self, stage: str, block: int) -> Row | None:
        query = self._in_stage(stage, block=int(block))
        document = self._retrying(lambda: self._blocks.find_one(query, _ROW_FIELDS))
        return Row(**document) if document else None

    def rows(self, stage: str, state: int) -> Iterator[Row]:
        query = self._in_stage(stage, state=state)
        return (Row(**document) for document in self._find_in_block_order(query, _ROW_FIELDS))

    def done(self, stage: str) -> NDArray[np.int64]:
        # The indices arrive several times sooner in groups that the server makes than as a document each.
        group_number = {"$trunc": {"$divide": ["$block", _BLOCKS_PER_GROUP]}}
        pipeline = [
            {"$match": self._in_stage(stage, state=DONE)},
            {"$group": {"_id": group_number, "blocks": {"$push": "$block"}}},
        ]

        def fetch() -> list[NDArray[np.int64]]:
            groups = self._blocks.aggregate(pipeline, allowDiskUse=True)
            return [np.array(group["blocks"], np.int64) for group in groups]

        return np.concatenate([np.empty(0, np.int64), *self._retrying(fetch)])

    def count(self, stage: str, state: int, among: Sequence[int] | None = None) -> int:
        query = self._in_stage(stage, state=state)
        if among is not None:
            query["block"] = {"$in": [int(block) for block in among]}
        return self._retrying(lambda: self._blocks.count_documents(query))

    def counts(self, stages: Sequence[str]) -> dict[str, tuple[int, int]]:
        if len(stages) == 1:  # for millions of rows, the server counts far sooner than it groups
            return {stages[0]: (self.count(stages[0], DONE), self.count(stages[0], FAILED))}
        pipeline: list[Document] = [
            {"$match": {"output": self._output, "stage": {"$in": list(stages)}}},
            {"$group": {"_id": {"stage": "$stage", "state": "$state"}, "count": {"$sum": 1}}},
        ]
        groups = self._retrying(lambda: list(self._blocks.aggregate(pipeline)))
        return done_and_failed((each["_id"]["stage"], each["_id"]["state"], each["count"]) for each in groups)

    def recent(self, stage: str, since: float) -> int:
        query = self._in_stage(stage, state=DONE, time={"$gt": since})
        return self._retrying(lambda: self._blocks.count_documents(query))

    def encoded(self, stage: str, block: int | None = None) -> Iterator[tuple[int, bytes]]:
        query = self._in_stage(stage, record={"$exists": True})
        documents: Iterable[Document]
        if block is None:
            documents = self._find_in_block_order(query, _RECORD_FIELDS)
        else:
            query["block"] = int(block)
            documents = self._retrying(lambda: list(self._blocks.find(query, _RECORD_FIELDS)))
        for document in documents:
            record = document["record"]
            if isinstance(record, str):  # the name of a long record
                record = self._retrying(partial(self._read_parts, stage, record))
            yield document["block"], record

    def forget_unfinished(self, stage: str) -> None:
        query = self._in_stage(stage, state={"$ne": DONE})
        self._retrying(lambda: self._blocks.delete_many(query))

    def forget(self, stage: str, blocks: Iterable[int]) -> None:
        for batch in in_batches(map(int, blocks)):
            query = self._in_stage(stage, block={"$in": batch})
            self._retrying(partial(self._blocks.delete_many, query))

    def forget_stages(self, stages: Sequence[str]) -> None:
        if stages:
            self._delete_stages({"$in": list(stages)})

    def keep_only(self, stages: Sequence[str]) -> None:
        self._delete_stages({"$nin": list(stages)})

    def _delete_stages(self, condition: Document) -> None:
        query = {"output": self._output, "stage": condition}

        def delete() -> None:
            self._blocks.delete_many(query)
            self._parts.delete_many(query)

        self._retrying(delete)

    def drop(self) -> None:
        self._retrying(lambda: self._outputs.delete_one({"_id": self._output}))
        self.keep_only([])

    def close(self) -> None:
        if self._shared is not None:
            self._shared.release()
            self._shared = None

    def _in_stage(self, stage: str, **more: Any) -> Document:
        """Return a query or a document for one stage of this output, with `more` as its other fields."""
        return {"output": self._output, "stage": stage, **more}

    def _put_batch(self, stage: str, batch: list[tuple[Row, bytes | None]]) -> None:
        changes = []
        for row, record in batch:
            document = self._in_stage(stage, **row.as_dict())
            if record is not None:
                fits = len(record) <= _PART_BYTES
                document["record"] = record if fits else self._write_parts(stage, record)
            unless_done = self._in_stage(stage, block=document["block"], state={"$ne": DONE})
            changes.append(pymongo.ReplaceOne(unless_done, document, upsert=True))

        has_finished_block = any(row.state == DONE for row, _ in batch)
        collection = self._blocks if has_finished_block else self._blocks_without_waiting
        try:
            collection.bulk_write(changes, ordered=False)
        except errors.BulkWriteError as error:
            # For a block that is done, `unless_done` matches nothing, so MongoDB tries to insert a second
            # document. The unique index rejects that, which leaves the block as it is, as intended.
            for failure in error.details["writeErrors"] + error.details["writeConcernErrors"]:
                if failure["code"] != _DUPLICATE_KEY:
                    raise errors.OperationFailure(failure["errmsg"], failure["code"]) from None

    def _write_parts(self, stage: str, record: bytes) -> str:
        """Store a long record in parts, and return the name that `_read_parts` finds them by."""
        name = uuid.uuid4().hex
        for offset in range(0, len(record), _PART_BYTES):
            data = record[offset : offset + _PART_BYTES]
            self._parts.insert_one(self._in_stage(stage, record=name, part=offset, data=data))
        return name

    def _read_parts(self, stage: str, name: str) -> bytes:
        parts = self._parts.find(self._in_stage(stage, record=name)).sort("part")
        return b"".join(part["data"] for part in parts)

    def _find_in_block_order(self, query: Document, wanted: dict[str, int]) -> Iterator[Document]:
        """Yield the `wanted` fields of the rows that match a query.

        Each page is a query of its own, so that it can be tried again if the connection is lost.
        """
        last_block = -1
        while page := self._retrying(partial(self._find_page, query, wanted, last_block)):
            yield from page
            last_block = page[-1]["block"]

    def _find_page(self, query: Document, wanted: dict[str, int], after_block: int) -> list[Document]:
        query = query | {"block": {"$gt": after_block}}
        page = []
        size = 0
        with self._blocks.find(query, wanted, limit=PAGE_ROWS).sort("block") as cursor:
            for document in cursor:
                page.append(document)
                size += len(document.get("record", ""))
                if size >= PAGE_BYTES:
                    break
        return page

    def _retrying(self, action: Callable[[], T]) -> T:
        """Return the result of `action`, and raise pymongo's errors as `LedgerUnavailable`.

        After `retry_on_disconnect`, the action is repeated while the server is away. So it must be harmless
        to repeat an action that was partly done.
        """
        deadline = None
        while True:
            try:
                return action()
            except errors.PyMongoError as error:
                if not _is_disconnect(error):
                    reason = str(error).split(", full error")[0]
                    raise LedgerUnavailable(
                        f"MongoDB at {self._public_url} refused: {reason}. If it needs a password, "
                        "put the whole URL in VOLPROC_DB"
                    ) from None
            if deadline is None:
                deadline = time.monotonic() + self._reconnect_seconds
                if self._reconnect_seconds:
                    log.warning("MongoDB at %s does not answer; waiting", self._public_url)
            if time.monotonic() >= deadline:
                raise LedgerUnavailable(
                    f"cannot reach MongoDB at {self._public_url}; check that it runs, and its host and port"
                ) from None
            time.sleep(_RETRY_PAUSE_SECONDS)


def _is_disconnect(error: errors.PyMongoError) -> bool:
    """Return whether an error means that the server is away, so that waiting may help."""
    if isinstance(error, errors.ConnectionFailure):
        return True
    return getattr(error, "code", None) in _SERVER_STOPS_OR_STEPS_DOWN

"""The ledger in MongoDB, for workers on many hosts."""

from __future__ import annotations

import itertools
import logging
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import fields
from functools import partial
from typing import Any, TypeVar

import numpy as np
import pymongo
from numpy.typing import NDArray
from pymongo import errors

from volproc.ledger.base import DONE, FORMAT, Ledger, LedgerUnavailable, Row

T = TypeVar("T")
PATIENCE = 3600  # seconds for which a run waits for a server that went away
_CONNECT_MS = 4000
_PART = 2**23  # a document ends at 16 MiB, so a longer record is stored in parts
_PAGE, _PAGE_BYTES = 2000, 2**24
_ROW = {"_id": 0} | {field.name: 1 for field in fields(Row)}
_DUPLICATE, _PASSING = 11000, {43, 91, 175, 189, 11600, 11602}  # passing: a server that stops or steps down
_KEY = [("output", 1), ("stage", 1)]


class MongoLedger(Ledger):
    """`shown` is the URL without its password, for messages."""

    def __init__(self, url: str, shown: str, output: str) -> None:
        self._shown, self._output, self._patience = shown, output, 0
        try:
            self._client: Any = pymongo.MongoClient(
                url, serverSelectionTimeoutMS=_CONNECT_MS, connectTimeoutMS=_CONNECT_MS
            )
        except (errors.PyMongoError, ValueError):  # their text may quote the password
            raise LedgerUnavailable(
                f"{shown} is not a usable MongoDB URL; in a password, write @ : / % as %40 %3A %2F %25"
            ) from None
        database = self._client.get_default_database("volproc")
        # A row that a crash of the server took back would leave a later stage short of a record.
        self._journal = pymongo.WriteConcern(w="majority", j=True)
        self._blocks, self._parts, self._outputs = (
            database.get_collection(name, write_concern=self._journal)
            for name in ("volproc_blocks", "volproc_parts", "volproc_outputs")
        )
        self._quick = database["volproc_blocks"]
        try:
            self.marker()
        except LedgerUnavailable:
            self.close()
            raise

    def retry_on_disconnect(self) -> None:
        self._patience = PATIENCE

    def marker(self) -> str | None:
        found = self._call(lambda: self._outputs.find_one({"_id": self._output}))
        if found and found["format"] != FORMAT:
            raise LedgerUnavailable(
                f"{self._shown} has format {found['format']}, but this volproc reads {FORMAT}: upgrade"
            )
        return found["marker"] if found else None

    def set_marker(self, token: str) -> None:
        def store() -> None:
            self._blocks.create_index([*_KEY, ("block", 1)], unique=True)
            self._blocks.create_index([*_KEY, ("state", 1), ("block", 1), ("time", 1)])
            self._parts.create_index([*_KEY, ("record", 1), ("part", 1)])
            self._outputs.replace_one({"_id": self._output}, {"marker": token, "format": FORMAT}, upsert=True)

        self._call(store)

    def put(self, stage: str, rows: Iterable[tuple[Row, bytes | None]]) -> None:
        remaining = iter(rows)
        while page := list(itertools.islice(remaining, 200)):
            self._call(partial(self._put, stage, page))

    def row(self, stage: str, block: int) -> Row | None:
        found = self._call(lambda: self._blocks.find_one(self._where(stage, block=int(block)), _ROW))
        return Row(**found) if found else None

    def rows(self, stage: str, state: int) -> Iterator[Row]:
        return (Row(**found) for found in self._paged(self._where(stage, state=state), _ROW))

    def done(self, stage: str) -> NDArray[np.int64]:
        # Grouped on the server, the indices arrive several times sooner than as a document each.
        steps = [
            {"$match": self._where(stage, state=DONE)},
            {"$group": {"_id": {"$trunc": {"$divide": ["$block", 100_000]}}, "blocks": {"$push": "$block"}}},
        ]

        def fetch() -> list[NDArray[np.int64]]:
            return [np.array(g["blocks"], np.int64) for g in self._blocks.aggregate(steps, allowDiskUse=True)]

        return np.concatenate([np.empty(0, np.int64), *self._call(fetch)])

    def count(self, stage: str, state: int, among: Sequence[int] | None = None) -> int:
        some = {} if among is None else {"block": {"$in": list(map(int, among))}}
        return self._call(lambda: self._blocks.count_documents(self._where(stage, state=state, **some)))

    def recent(self, stage: str, since: float) -> int:
        return self._call(
            lambda: self._blocks.count_documents(self._where(stage, state=DONE, time={"$gt": since}))
        )

    def encoded(self, stage: str, block: int | None = None) -> Iterator[tuple[int, bytes]]:
        where, wanted = self._where(stage, record={"$exists": True}), {"_id": 0, "block": 1, "record": 1}
        if block is None:
            documents: Iterable[Any] = self._paged(where, wanted)
        else:
            documents = self._call(lambda: list(self._blocks.find(where | {"block": int(block)}, wanted)))
        for found in documents:
            record = found["record"]
            yield (
                found["block"],
                self._call(partial(self._join, stage, record)) if isinstance(record, str) else record,
            )

    def forget_unfinished(self, stage: str) -> None:
        self._call(lambda: self._blocks.delete_many(self._where(stage, state={"$ne": DONE})))

    def keep_only(self, stages: Sequence[str]) -> None:
        where = {"output": self._output, "stage": {"$nin": list(stages)}}
        self._call(lambda: (self._blocks.delete_many(where), self._parts.delete_many(where)))

    def drop(self) -> None:
        self._call(lambda: self._outputs.delete_one({"_id": self._output}))
        self.keep_only([])

    def close(self) -> None:
        self._client.close()

    def _where(self, stage: str, **more: Any) -> dict[str, Any]:
        return {"output": self._output, "stage": stage, **more}

    def _put(self, stage: str, page: list[tuple[Row, bytes | None]]) -> None:
        changes = []
        for row, record in page:
            document = self._where(stage, **row.plain())
            if record is not None:
                document["record"] = record if len(record) <= _PART else self._split(stage, record)
            unless_done = self._where(stage, block=document["block"], state={"$ne": DONE})
            changes.append(pymongo.ReplaceOne(unless_done, document, upsert=True))
        collection = self._blocks if any(row.state == DONE for row, _ in page) else self._quick
        try:
            collection.bulk_write(changes, ordered=False)
        except errors.BulkWriteError as error:
            # A block that is done matches nothing, and the unique index then rejects its twin.
            found = error.details["writeErrors"] + error.details["writeConcernErrors"]
            if others := [each for each in found if each["code"] != _DUPLICATE]:
                raise errors.OperationFailure(others[0]["errmsg"], others[0]["code"]) from None

    def _split(self, stage: str, record: bytes) -> str:
        name = uuid.uuid4().hex
        for at in range(0, len(record), _PART):
            self._parts.insert_one(self._where(stage, record=name, part=at, data=record[at : at + _PART]))
        return name

    def _join(self, stage: str, name: str) -> bytes:
        return b"".join(
            part["data"] for part in self._parts.find(self._where(stage, record=name)).sort("part")
        )

    def _paged(self, where: dict[str, Any], wanted: dict[str, int]) -> Iterator[Any]:
        """Documents in block order. Each page is a query of its own, which can be tried again."""

        def fetch(last: int) -> list[Any]:
            page, size = [], 0
            with self._blocks.find(where | {"block": {"$gt": last}}, wanted, limit=_PAGE).sort(
                "block"
            ) as found:
                while size < _PAGE_BYTES and (document := next(found, None)):
                    page.append(document)
                    size += len(document.get("record", ""))
            return page

        last = -1
        while page := self._call(partial(fetch, last)):
            yield from page
            last = page[-1]["block"]

    def _call(self, action: Callable[[], T]) -> T:
        deadline = None
        while True:
            try:
                return action()
            except errors.PyMongoError as error:
                if (
                    not isinstance(error, errors.ConnectionFailure)
                    and getattr(error, "code", 0) not in _PASSING
                ):
                    reason = str(error).split(", full error")[0]
                    raise LedgerUnavailable(
                        f"MongoDB at {self._shown} refused: {reason}. If it needs a password, "
                        "put the whole URL in VOLPROC_DB"
                    ) from None
                if deadline is None and self._patience:
                    logging.getLogger("volproc").warning(
                        "MongoDB at %s does not answer; waiting", self._shown
                    )
                deadline = deadline or time.monotonic() + self._patience
                if time.monotonic() >= deadline:
                    raise LedgerUnavailable(
                        f"cannot reach MongoDB at {self._shown}; check that it runs, and its host and port"
                    ) from None
                time.sleep(0.5)

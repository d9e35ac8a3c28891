import uuid

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from tests.services import free_port
from volproc.errors import InputError, VolprocError
from volproc.ledger import DONE, FAILED, OPEN, Database, LedgerUnavailable, Row
from volproc.ledger.records import decode, encode


@pytest.fixture
def opener(db, tmp_path):
    return lambda output=None: Database(db or "sqlite").open(output or uuid.uuid4().hex, tmp_path)


@pytest.fixture
def ledger(opener):
    with opener() as ledger:
        ledger.set_marker("m")
        yield ledger


def test_rows_come_back_by_state_in_block_order(ledger):
    rows = [Row(np.int64(block), block % 3, attempts=1, host="h", time=block) for block in range(5000)]
    ledger.put("s", ((row, None) for row in reversed(rows)))
    assert list(ledger.rows("s", FAILED)) == rows[FAILED::3]
    assert sorted(ledger.done("s")) == list(range(DONE, 5000, 3))
    assert ledger.count("s", DONE, np.arange(6)) == 2
    assert ledger.count("s", DONE, range(3000)) == 1000
    assert ledger.recent("s", 4990) == 3
    assert (ledger.row("s", 7), ledger.row("s", 5000), ledger.row("t", 7)) == (rows[7], None, None)


def test_many_stages_are_counted_and_forgotten_at_once(ledger):
    stages = [f"stage {number}" for number in range(1100)]
    for stage in (stages[0], stages[-1], "another"):
        ledger.put(stage, [(Row(block, block % 3), None) for block in range(5)])
    assert ledger.counts(stages) == {stages[0]: (2, 1), stages[-1]: (2, 1)}
    ledger.forget_stages(stages)
    assert ledger.counts([*stages, "another"]) == {"another": (2, 1)}


def test_a_finished_block_stays_as_it_is(ledger):
    ledger.put("s", [(Row(3, DONE), encode({"n": 1}))])
    ledger.put("s", [(Row(3, OPEN), None), (Row(4, FAILED), None)])
    ledger.put("s", [(Row(3, DONE), encode({"n": 2}))])
    ledger.forget_unfinished("s")
    assert (ledger.record("s", 3), ledger.row("s", 4)) == ({"n": 1}, None)


def test_adjacencies_keep_64_bit_ids_and_may_outgrow_a_document(ledger):
    ids = np.arange(2**63, 2**63 + 2_500_000, dtype=np.uint64)
    ledger.put("faces", [(Row(0, DONE), encode({"a": ids})), (Row(1, DONE), None)])
    ((block, record),) = ledger.records("faces")
    assert block == 0 and record["a"].dtype == np.uint64 and np.array_equal(record["a"], ids)


def test_outputs_and_stages_are_kept_apart(ledger, opener):
    with opener() as other:
        other.set_marker("o")
        for each in (ledger, other):
            each.put("s", [(Row(0, DONE), None)])
            each.put("'; DROP TABLE blocks; --$ne", [(Row(0, DONE), None)])
        ledger.keep_only(["s"])
        assert [ledger.count(stage, DONE) for stage in ("s", "'; DROP TABLE blocks; --$ne")] == [1, 0]
        ledger.drop()
        assert (ledger.marker(), ledger.count("s", DONE)) == (None, 0)
        assert (other.marker(), other.count("s", DONE)) == ("o", 1)


def test_finished_blocks_copy_to_another_ledger(ledger, tmp_path):
    ledger.put("s", [(Row(0, DONE), None), (Row(1, FAILED), None), (Row(2, DONE), encode({"n": 2}))])
    with Database().open("other", tmp_path) as other:
        ledger.copy_to(other, "s")
        assert (sorted(other.done("s")), list(other.records("s"))) == ([0, 2], [(2, {"n": 2})])


@given(
    arrays.arrays(arrays.integer_dtypes() | arrays.floating_dtypes(), arrays.array_shapes(min_side=0)),
    st.recursive(st.none() | st.integers() | st.text(), st.lists, max_leaves=5),
)
def test_records_round_trip(array, value):
    record = decode(encode({"array": array.T, "value": value}))
    np.testing.assert_array_equal(record["array"], array.T, strict=True)
    assert record["value"] == value


def test_a_record_is_never_pickled():
    with pytest.raises(VolprocError, match="arrays and JSON"):
        encode({"thing": object()})


def test_an_unreachable_server_is_an_error_that_hides_the_password(tmp_path):
    with pytest.raises(LedgerUnavailable, match="cannot reach MongoDB") as caught:
        Database(f"mongodb://me:hunter2@127.0.0.1:{free_port()}/x").open("o", tmp_path)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    "url",
    [
        "mongodb://me:hunter2@h/d",
        "mongodb://me:a@hunter2@h/d",
        "mongodb://h/?tlsKeyFilePassword=hunter2",
        "mongodb://h/?tls=true;tlsCertificateKeyFilePassword=hunter2;w=1",
        "mongodb://h:1/?proxyPassword=a@hunter2",
        "mongodb://h/?proxyPassword=a;hunter2&w=1",
    ],
)
def test_a_database_prints_without_its_password(url):
    assert "hunter2" not in f"{Database(url)} {Database(url)!r}"


def test_the_options_around_a_password_stay():
    assert str(Database("mongodb://me:a@h/?tls=true;proxyPassword=b;w=1")) == "mongodb://me@h/?tls=true;w=1"


def test_a_url_that_lacks_its_password_asks_for_it(tmp_path):
    with pytest.raises(LedgerUnavailable, match=r"needs a password.*VOLPROC_DB"):
        Database("mongodb://me@127.0.0.1:1/x").open("o", tmp_path)


def test_another_kind_of_database_is_refused():
    with pytest.raises(InputError, match="postgres://me@host"):
        Database("postgres://me:hunter2@host")

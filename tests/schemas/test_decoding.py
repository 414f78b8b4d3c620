"""Any bytes become a row or a refusal, and never an exception."""

import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fraudstream.offline.driver import FastPath
from fraudstream.settings import Settings
from fraudstream_schemas.codecs.arrow import InvalidBatch, read_batch, to_arrow
from fraudstream_schemas.codecs.json import decode_labels, decode_transactions, encode, to_structs
from fraudstream_schemas.columns import LABELS, TRANSACTIONS, times_ms
from fraudstream_schemas.events import Transaction
from fraudstream_schemas.limits import MAX_ATTRIBUTES, MAX_NESTING, MAX_RECORD_BYTES, MAX_TEXT_LENGTH
from fraudstream_schemas.time import to_date
from tests.support.rows import NOW_MS, batch_of, payment

GOOD = payment("good", attributes={"a": 1.5, "b": True, "c": None})
LABEL = {"transaction_id": "good", "is_fraud": True, "reported_at": "2026-03-09T00:00:00Z"}

texts = st.text(st.characters(exclude_categories=()), max_size=5)
scalars = st.none() | st.booleans() | st.integers(-(10**400), 10**400) | st.integers() | st.floats() | texts
times = st.builds(
    "{}{}".format, st.datetimes().map(lambda time: time.isoformat()), st.sampled_from(["", "Z", "+23:59", "-23:59"])
)
edges = st.sampled_from(["0001-01-01T00:00:00+14:00", "9999-12-31T23:59:59.9999999-14:00", "2016-12-31T23:59:60Z"])
values = scalars | times | edges | st.lists(scalars, max_size=2) | st.dictionaries(texts, scalars, max_size=3)


def records(good, names):
    changed = st.dictionaries(st.sampled_from(names), values, max_size=2).map(
        lambda new: json.dumps(good | new).encode()
    )
    whole = json.dumps(good).encode()
    spliced = st.builds(
        lambda at, new: whole[:at] + new + whole[at + 1 :], st.integers(0, len(whole)), st.binary(max_size=2)
    )
    return st.lists(st.none() | st.binary() | changed | spliced, max_size=8).map(lambda some: [*some, whole])


def _assert_each_accounted_for(rows, inputs):
    assert sorted([*rows.positions, *(refusal.position for refusal in rows.rejections)]) == list(range(len(inputs)))
    assert rows.positions[-1] == len(inputs) - 1


@given(records(GOOD, TRANSACTIONS.names))
def test_any_transaction_is_refused_alone_or_can_be_aggregated_and_written(inputs):
    rows = decode_transactions(inputs, NOW_MS)
    _assert_each_accounted_for(rows, inputs)
    assert len(FastPath(Settings()).features(rows.batch)) >= 1
    assert decode_transactions(encode(to_structs(Transaction, rows.batch)), NOW_MS).rejections == []


@given(records(LABEL, LABELS.names))
def test_any_label_is_refused_alone_or_has_a_date(inputs):
    rows = decode_labels(inputs)
    _assert_each_accounted_for(rows, inputs)
    assert all(to_date(time) >= "1970" for time in times_ms(rows.batch, "reported_at"))


@given(st.integers(0), st.binary(min_size=1, max_size=4))
def test_a_damaged_batch_is_refused_or_can_be_read(at, new):
    whole = to_arrow(batch_of([GOOD, payment("other")]))
    at %= len(whole)
    with suppress(InvalidBatch):
        assert len(read_batch(whole[:at] + new + whole[at + len(new) :]).to_pylist()) <= 2


@pytest.mark.parametrize(
    ("limit", "record"),
    [
        (MAX_RECORD_BYTES, lambda size: json.dumps(GOOD).ljust(size)),
        (MAX_NESTING, lambda depth: f'{json.dumps(GOOD)[:-1]}, "x": {"[" * (depth - 1)}{"]" * (depth - 1)}}}'),
        (MAX_ATTRIBUTES, lambda count: json.dumps(GOOD | {"attributes": dict.fromkeys(range(count), 1)})),
        (MAX_TEXT_LENGTH, lambda length: json.dumps(GOOD | {"merchant_id": "é" * length})),
    ],
    ids=["bytes", "nesting", "attributes", "text"],
)
def test_a_record_at_a_limit_is_taken_and_one_past_it_is_refused(limit, record):
    rows = decode_transactions([record(limit).encode(), record(limit + 1).encode()], NOW_MS)
    assert rows.positions.tolist() == [0] and [refusal.position for refusal in rows.rejections] == [1]

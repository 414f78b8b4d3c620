"""Debezium's change events, and amounts in parts, on a topic of JSON."""

import json
from base64 import b64encode
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fraudstream_core.mapping.config import FieldMapping
from fraudstream_core.mapping.records import MappedRecords
from tests.mapping.test_records import mapped
from tests.support.rows import NOON_MS

NOON = datetime(2026, 3, 2, 12, tzinfo=UTC)
ROW = {"id": 1, "created_at": "2026-03-02T12:00:00Z", "amount": "42.50", "card_id": "c", "risk": 0.25}
CENTS = {"type": "bytes", "name": "org.apache.kafka.connect.data.Decimal", "parameters": {"scale": "2"}}


def change(op="c", after=ROW, before=None):
    source = {"connector": "postgresql", "lsn": 33_554_432, "txId": 7, "snapshot": "false", "ts_ms": NOON_MS + 1000}
    return {"before": before, "after": after, "source": source, "op": op, "ts_ms": NOON_MS + 2000, "transaction": None}


def wrapped(payload, **types):
    columns = [{"field": name} | kind for name, kind in types.items()]
    fields = [{"type": "struct", "field": side, "fields": columns} for side in ("before", "after")]
    return {"schema": {"type": "struct", "fields": fields + columns}, "payload": payload}


def base64_of(number, length=4):
    return b64encode(number.to_bytes(length, signed=True)).decode()


def only_row(record, **mapping):
    rows = mapped([record], **mapping)
    assert not rows.rejections
    return rows.batch.to_pylist()[0]


@pytest.mark.parametrize(
    "record",
    [
        change(),
        change("r"),
        change("u", before=ROW | {"risk": 1}),
        wrapped(change()),
        wrapped(ROW),
        ROW | {"__deleted": "false", "__op": "c", "__lsn": 5},
    ],
)
def test_a_change_event_reads_as_its_row(record):
    assert only_row(record) == only_row(ROW)
    assert only_row(record)["attributes"] == [("risk", 0.25)]


@pytest.mark.parametrize(("prefix", "wrap"), [("", dict), ("after.", dict), ("payload.after.", wrapped), ("", wrapped)])
def test_a_mapping_may_name_a_column_with_or_without_its_envelope(prefix, wrap):
    columns = {"amount": f"{prefix}cents", "event_time": f"{prefix.removesuffix('after.')}source.ts_ms"}
    record = wrap(change(after={"id": 1, "cents": 4250, "risk": 1, "age": 30}))
    row = only_row(record, columns=columns, ignore=[f"{prefix}age"], minor_units=2, time_unit="ms")
    assert (row["amount"], row["event_time"].second, row["attributes"]) == (42.5, 1, [("risk", 1)])


def test_deletes_give_neither_a_row_nor_a_refusal():
    deletes = [change("d", None, ROW), change("t", None), {"op": "m", "source": {"connector": "postgresql"}}]
    deletes += [wrapped(deletes[0]), {"schema": None, "payload": None}, ROW | {"__deleted": "true"}]
    rows = mapped([*deletes, change(), change(after=None)])
    assert (rows.positions.tolist(), [each.position for each in rows.rejections]) == ([6], [7])
    assert len(mapped(deletes).batch) == len(mapped(deletes).rejections) == 0


def test_a_record_with_an_op_of_its_own_is_no_change_event():
    row = only_row(ROW | {"op": "d", "before": 100, "after": 57.5, "source": "web"})
    assert dict(row["attributes"]) == {"risk": 0.25, "before": 100, "after": 57.5}
    row = only_row(ROW | {"op": "d", "before": {"balance": 100}, "after": {"balance": 57.5}})
    assert (row["amount"], dict(row["attributes"])["after_balance"]) == (42.5, 57.5)


@given(st.integers(-(10**9), 10**9))
def test_a_decimal_is_the_number_that_its_digits_spell(cents):
    expected, text = float(f"{cents}e-2"), base64_of(cents)
    units, nanos = (sign * part for sign in [-1 if cents < 0 else 1] for part in divmod(abs(cents) * 10**7, 10**9))
    records = [
        wrapped(change(after=ROW | {"amount": text}), amount=CENTS),
        change(after=ROW | {"amount": {"scale": 2, "value": text}}),
        ROW | {"amount": {"currencyCode": "EUR", "units": str(units), "nanos": nanos}},
    ]
    assert mapped(records).batch["amount"].to_pylist() == [expected] * 3


def test_money_keeps_its_currency_and_may_leave_out_a_part_that_is_zero():
    record = ROW | {"amount": {"currency_code": "JPY", "units": 4250}, "stock": {"units": 3}}
    row = only_row(record, columns={"currency": "amount.currency_code"})
    assert (row["amount"], row["currency"], dict(row["attributes"])["stock_units"]) == (4250, "JPY", 3)
    for nanos, amount in ((500_000_000, 42.5), (None, 42)):
        record = ROW | {"amount": {"currency": "EUR", "units": 42, "nanos": nanos}}
        assert only_row(record, columns={"amount": "amount.units"})["amount"] == amount


def test_a_decimal_card_number_keeps_every_digit():
    card = {"scale": 0, "value": base64_of(6_011_000_990_139_424_123, 9)}
    assert only_row(change(after=ROW | {"card_id": card}))["card_id"] == "6011000990139424123"


@pytest.mark.parametrize(
    "record",
    [
        ROW | {"amount": {"value": "4250", "scale": 2}},
        ROW | {"amount": {"value": "EJo=", "scale": -(10**9)}},
        ROW | {"amount": {"units": 42, "nanos": -5}},
        ROW | {"amount": {"units": 42, "nanos": 10**9}},
        wrapped(ROW | {"amount": "not base64"}, amount=CENTS),
        wrapped(ROW, amount=CENTS | {"parameters": {}}),
        {"schema": {"type": "struct", "fields": 7}, "payload": ROW},
        change(after=ROW | {"created_at": 1000 * NOON_MS}),
    ],
)
def test_what_would_be_a_guess_is_refused_alone(record):
    rows = mapped([record, change()])
    assert (rows.positions.tolist(), len(rows.rejections)) == ([1], 1)


@pytest.mark.parametrize("text", ["B88=", "AIJ1", "AIi4", "AMA1", "AMN1", "ARFx", "1ABC"])
def test_base64_with_no_schema_is_not_read_as_a_currency_and_a_number(text):
    rows = mapped([ROW | {"amount": text}, change(after=ROW | {"amount": text}), ROW | {"amount": "EUR 1"}])
    assert (rows.batch["amount"].to_pylist(), sorted(each.position for each in rows.rejections)) == ([1], [0, 1])


@pytest.mark.parametrize(
    ("name", "count", "hour"),
    [
        ("io.debezium.time.Timestamp", NOON_MS, 11),
        ("io.debezium.time.MicroTimestamp", 10**3 * NOON_MS, 11),
        ("io.debezium.time.NanoTimestamp", 10**6 * NOON_MS, 11),
        ("io.debezium.time.ZonedTimestamp", "2026-03-02T12:00:00.000000Z", 12),
        ("org.apache.kafka.connect.data.Timestamp", NOON_MS, 12),
    ],
)
def test_a_time_has_the_unit_of_its_type_and_the_mappings_zone_if_it_has_none(name, count, hour):
    infinity = {"name": "io.debezium.time.MicroTimestamp"}
    record = wrapped(
        change(after=ROW | {"created_at": count, "until": 2**63 - 1}), created_at={"name": name}, until=infinity
    )
    row = only_row(record, time_zone="Europe/Berlin")
    assert (row["event_time"], row["attributes"]) == (NOON.replace(hour=hour), [("risk", 0.25)])


def test_a_date_and_a_time_of_day_make_one_time():
    after = {"id": 1, "amount": 1, "date": NOON_MS // 86_400_000, "time": 12 * 3_600 * 10**6}
    types = {"date": {"name": "io.debezium.time.Date"}, "time": {"name": "io.debezium.time.MicroTime"}}
    assert only_row(wrapped(change(after=after), **types))["event_time"] == NOON


def test_labels_come_as_change_events_too():
    label = {"transaction_id": 1, "is_fraud": True, "reported_at": "2026-03-02T12:00:00Z"}
    values = [json.dumps(each).encode() for each in (change("d", None, label), change(after=label))]
    rows = MappedRecords(FieldMapping()).labels(values)
    assert (rows.rejections, [tuple(row.values()) for row in rows.batch.to_pylist()]) == (
        [],
        [("1", True, NOON, "bank")],
    )


WORDS = st.sampled_from(
    [
        "schema",
        "payload",
        "op",
        "after",
        "before",
        "source",
        "units",
        "nanos",
        "value",
        "scale",
        "fields",
        "field",
        "type",
        "name",
    ]
)
LEAVES = st.sampled_from(
    [None, True, 2, 1.5, 10**30, "c", "d", "struct", "EJo=", "io.debezium.data.VariableScaleDecimal"]
)
ANY = st.recursive(LEAVES, lambda inner: st.dictionaries(WORDS, inner, max_size=4) | st.lists(inner, max_size=2))


@given(ANY, ANY)
def test_no_shape_of_envelope_harms_another_record(first, second):
    shapes = [{"schema": first, "payload": second}, {"op": first, "after": second}, ROW | {"amount": first}]
    assert 3 in mapped([*shapes, change()]).positions

"""One mapping reads the bank's files and its topics alike."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fraudstream.settings import load_settings
from fraudstream_core.mapping.config import FieldMapping
from fraudstream_core.mapping.records import MappedRecords
from fraudstream_schemas.columns import TRANSACTIONS, times_ms
from fraudstream_schemas.errors import BadFile, BadSetting
from tests.support.files import read, with_column
from tests.support.rows import NOON_MS, NOW_MS

BANK = {
    "columns": {"transaction_id": "auth.ref", "event_time": "auth.at", "amount": "money.cents", "card_id": "holder.no"},
    "time_format": "%d.%m.%Y %H:%M:%S.%f",
    "time_zone": "Europe/Berlin",
    "minor_units": 2,
}


def record(ref=1, at="02.03.2026 13:00:00.000", cents=4250, **others):
    return {"auth": {"ref": ref, "at": at}, "money": {"cents": cents}, "holder": {"no": 77}, **others}


def mapped(records, **mapping):
    values = [each if isinstance(each, bytes) else json.dumps(each).encode() for each in records]
    return MappedRecords(FieldMapping(**mapping)).transactions(values, np.full(len(values), NOW_MS))


def test_a_topic_gives_the_rows_that_its_export_does():
    records = [
        record(1, mcc=5411, risk={"score": 0.5, "3ds": True}, order_id=9, fraud_type=1),
        record("b", cents="-100", risk={"score": "0.25", "3ds": "no"}, note="text", lat=48, lon=2.5),
    ]
    rows = mapped(records, **BANK).batch.to_pylist()
    assert rows == read("\n".join(map(json.dumps, records)), **BANK).whole().select(TRANSACTIONS.names).to_pylist()
    first = rows[0]
    assert (first["transaction_id"], first["amount"], first["card_id"], first["category"]) == ("1", 42.5, "77", "5411")
    assert first["event_time"].isoformat() == "2026-03-02T12:00:00+00:00"
    assert dict(first["attributes"]) == {"risk_score": 0.5, "risk_3ds": 1}


def test_a_cards_secrets_are_no_attributes_but_the_results_of_their_checks_are():
    secrets = {"cvv2": "123", "cardCvc": 123, "security code": 123, "pin": 1234, "pinBlock": "0412", "track2": "12"}
    card = {"card": secrets | {"pan": 4012888888881881}, "cvv_match": True, "chip_and_pin": False}
    (row,) = mapped([record(**secrets, **card)], **BANK).batch.to_pylist()
    assert dict(row["attributes"]) == {"cvv_match": 1, "chip_and_pin": 0}


def test_a_field_may_lie_under_the_name_attributes():
    records = [{"id": "a", "time": "2026-03-02T12:00:00Z", "attributes": {"amount": 5, "risk": 1}}]
    (row,) = mapped(records, columns={"amount": "attributes.amount"}).batch.to_pylist()
    assert (row["amount"], row["attributes"]) == (5, [("risk", 1)])


@pytest.mark.parametrize(
    ("faulty", "words"),
    [
        (record(at="31.11.2026 13:00:00.0"), "auth.at '31.11.2026 13:00:00.0' is not a real time in the format"),
        (record(at="25.10.2026 02:30:00.0"), "came twice"),
        (record(at="02.03.2099 13:00:00.0"), "in the future"),
        (record(cents=42.5), "is not a whole number of minor units"),
        (record(cents=True), "is not a number"),
        (record(cents={"value": 1}), "money.cents is empty"),
        (record(ref=None), "auth.ref is empty"),
        (record(ref=4.1e18), "has lost digits"),
        (record(lat=91), "is outside"),
        (record(a_b=1, a={"b": 2}), "two columns"),
        (record(**{f"v{n}": n for n in range(1_001)}), "the limit is 1,000"),
        ({}, "is empty"),
        (b"[]", "Expected `object`"),
        (b'{"a":' * 600 + b"1" + b"}" * 600, "nested more than"),
    ],
)
def test_a_bad_record_is_refused_alone_in_the_banks_words(faulty, words):
    rows = mapped([record(), faulty, record(3)], **BANK)
    ((position, _, detail),) = rows.rejections
    assert (position, rows.positions.tolist(), words in detail) == (1, [0, 2], True), detail
    assert len(mapped([faulty], **BANK).rejections) == 1


@pytest.mark.parametrize(
    ("time", "setting", "value"), [(NOON_MS // 1000, "time_unit", "s"), ("03/02/2026 12:00", "date_order", "mdy")]
)
def test_a_topics_times_are_never_guessed(time, setting, value):
    records = [{"id": "a", "time": time, "amt": 1}]
    assert f"mapping.{setting} is not set" in mapped(records).rejections[0].detail
    assert times_ms(mapped(records, **{setting: value}).batch).tolist() == [NOON_MS]


VALUES = st.sampled_from(
    [None, True, 0, 7, 2**70, 1.5, 1.234, 1e300, "", "7", "1,5", "1.234", "nan", "x", "12.0", [1], {"b": 1}]
)
TIMES = st.sampled_from(["2026-03-02T12:00:00Z", "2026-03-02 13:00", "13/02/2026", "20260302", 1772452800, 60, "x"])


@settings(max_examples=60)
@given(
    st.lists(
        st.fixed_dictionaries(
            {"id": VALUES | st.just("a"), "date": TIMES, "amt": VALUES | st.just(1.0)},
            optional={"time": st.just("10:30"), "card": VALUES, "lat": VALUES, "other": VALUES},
        ),
        min_size=2,
        max_size=6,
    ),
    st.sampled_from([{}, {"decimal": "comma", "date_order": "dmy"}, {"time_unit": "s", "time_zone": "Asia/Tokyo"}]),
)
def test_a_record_reads_the_same_in_any_batch(records, mapping):
    def rows(some):
        return [row | {"attributes": row["attributes"] or None} for row in mapped(some, **mapping).batch.to_pylist()]

    assert rows(records) == [row for each in records for row in rows([each])]


def test_labels_have_names_of_their_own_and_share_their_topic_with_verdicts():
    mapping = FieldMapping(
        **BANK, label_columns={"transaction_id": "case.ref", "reported_at": "opened", "is_fraud": ""}
    )
    chargeback = {"case": {"ref": 1}, "opened": "02.03.2026 13:00:00.0"}
    verdict = {"transaction_id": "b", "is_fraud": False, "reported_at": "2026-03-02T12:00:00Z", "source": "analyst"}
    rows = MappedRecords(mapping).labels([json.dumps(each).encode() for each in (chargeback, verdict, {"case": 1})])
    assert [tuple(row.values()) for row in rows.batch.drop_columns("reported_at").to_pylist()] == [
        ("1", True, "bank"),
        ("b", False, "analyst"),
    ]
    assert (times_ms(rows.batch, "reported_at").tolist(), len(rows.rejections)) == ([NOON_MS] * 2, 1)


def test_files_follow_the_mapping_unless_told_otherwise():
    Path("fraudstream.toml").write_text(
        '[mapping]\nminor_units = 2\ntime_zone = "Asia/Tokyo"\ncolumns = {amount = "a", card_id = "c"}\n'
        '[files]\nminor_units = 0\ncolumns = {amount = "b"}\n'
    )
    form = load_settings(files={"sheet": "May"}).files
    assert (form.minor_units, form.time_zone, form.columns) == (0, "Asia/Tokyo", {"amount": "b", "card_id": "c"})


def test_a_time_format_is_held_to():
    with pytest.raises(BadFile, match=r"row 3: event_time '13/01/2024' is not a real time in the format %m/%d/%Y"):
        read(with_column("event_time", "01/13/2024", "13/01/2024"), time_format="%m/%d/%Y")
    with pytest.raises(BadSetting, match="not a format with a year"):
        load_settings(mapping={"time_format": "dd/MM/yyyy"})

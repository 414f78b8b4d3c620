"""Text attributes are the same whichever way a payment comes in."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fraudstream_aggregator.state.layout import CONTENT, Events
from fraudstream_core.mapping.config import FieldMapping
from fraudstream_core.mapping.records import MappedRecords
from fraudstream_core.serde.own_records import own_transactions
from fraudstream_producer.files.reader import read_file, read_table
from fraudstream_schemas.codecs.json import encode, to_structs
from fraudstream_schemas.columns import TRANSACTIONS, text_attribute
from fraudstream_schemas.events import Transaction
from tests.support.files import read, rows_of, with_column
from tests.support.rows import NOW_MS, batch_of, payment


def decoded(records, read_records=own_transactions):
    values = [each if isinstance(each, bytes) else json.dumps(each).encode() for each in records]
    return read_records(values, np.full(len(values), NOW_MS))


def mapped(records, **mapping):
    return decoded(records, MappedRecords(FieldMapping(**mapping)).transactions)


def maps(batch):
    return [tuple(dict(row[name] or ()) for name in ("attributes", "texts")) for row in batch.to_pylist()]


# A cell, its number and its text.
CELLS = [
    ("a@b.example", None, "a@b.example"),
    (" Zu\N{COMBINING DIAERESIS}rich ", None, "Zürich"),
    ("Oslo\0\0", None, "Oslo"),
    ("0", 0, None),
    ("00", 0, "00"),
    ("17", 17, None),
    ("17.0", 17, None),
    ("-1.50", -1.5, None),
    ("1e3", 1000, None),
    ("007", 7, "007"),
    ("+4930123", 4930123, "+4930123"),
    ("99999999999", 99999999999, None),
    ("100000000000000000001", 1e20, "100000000000000000001"),
    ("True", 1, None),
    ("NO", 0, "NO"),
    ("inf", None, "inf"),
    ("N/A", None, None),
    ("NA", None, None),
    ("", None, None),
]


def test_a_cell_gives_the_same_number_and_text_in_a_file_on_a_mapped_topic_and_among_attributes():
    expected = [tuple({} if each is None else {"x": each} for each in pair) for _, *pair in CELLS]
    cells = [cell for cell, _, _ in CELLS]
    assert maps(read(with_column("x", *cells)).whole()) == expected
    flat, nested = [payment("t", x=cell) for cell in cells], [payment("t", attributes={"x": cell}) for cell in cells]
    assert maps(mapped(flat).batch) == maps(decoded(nested).batch) == expected
    assert [maps(mapped([each]).batch)[0] for each in flat] == expected
    assert [maps(decoded([each]).batch)[0] for each in nested] == expected


def test_na_is_namibia_in_a_column_of_countries():
    assert maps(read(with_column("ip_country", "NA")).whole()) == [({}, {"ip_country": "NA"})]
    assert maps(mapped([payment("t", ip_country="NA", x="NA")]).batch) == [({}, {"ip_country": "NA"})]


@pytest.mark.parametrize("suffix", ["csv", "parquet", "jsonl", "xlsx"])
def test_every_file_format_and_its_replay_give_the_same_columns(suffix):
    others = [
        {"email": "a@b.example", "user_id": 17, "zip": "01234", "risk": 0.5, "phone": 491511234567},
        {"email": None, "user_id": None, "zip": "SW1A", "risk": 2.0, "phone": 491511234568},
    ]
    frame = pd.DataFrame([payment(at, at, card="536518******2108", **each) for at, each in enumerate(others)])
    path = Path(f"file.{suffix}")
    if suffix == "jsonl":
        frame.to_json(path, orient="records", lines=True)
    else:
        getattr(frame, "to_excel" if suffix == "xlsx" else f"to_{suffix}")(path, index=False)
    rows = read_file(path, NOW_MS).whole().select(TRANSACTIONS.names)
    assert maps(rows) == [
        ({"risk": 0.5}, {"email": "a@b.example", "user_id": "17", "zip": "01234", "phone": "491511234567"}),
        ({"risk": 2.0}, {"zip": "SW1A", "phone": "491511234568"}),
    ]
    assert decoded(encode(to_structs(Transaction, rows))).batch.to_pylist() == rows.to_pylist()
    assert rows_of(read(b"\n".join(encode(to_structs(Transaction, rows)))))[0]["texts"] == rows["texts"][0].as_py()


def test_a_column_may_turn_to_text_after_many_blocks_of_numbers():
    codes = [*map(str, range(70_000)), "A1"]
    table = pa.table({"time": np.arange(len(codes)), "amount": np.ones(len(codes)), "code": codes})
    stream = read_table("table", table, NOW_MS)
    assert text_attribute(stream.whole(), "code").to_pylist() == codes
    assert "row 70,001: code 'A1' is not a number" in stream.notes[0]


def test_a_whole_number_keeps_every_digit_on_a_topic():
    numbers = [2**53 + 1, 10**30 + 1, 123456789012]
    for batch in (
        decoded([payment("t", attributes={"user": each}) for each in numbers]).batch,
        mapped([payment("t", user=each) for each in numbers]).batch,
        mapped([payment("t", user_id=each) for each in numbers], columns={"attributes.user": "user_id"}).batch,
    ):
        assert text_attribute(batch, "user").to_pylist() == list(map(str, numbers))


def test_text_that_gives_the_label_away_or_is_no_key_is_left_out_with_the_reason():
    labels = [row < 10 for row in range(200)]
    columns = {"time": np.arange(200), "amount": np.ones(200), "is_fraud": labels, "city": ["Oslo", "Rome"] * 100}
    columns |= {"closed_as": ["stolen" if each else None for each in labels], "dispute_reason": ["a", "b"] * 100}
    stream = read_table("table", pa.table(columns | {"ssn": ["078-05-1120"] * 200, "index": range(200)}), NOW_MS)
    assert {name for _, texts in maps(stream.whole()) for name in texts} == {"city"}
    assert stream.left_out == {
        "closed_as": "it gives the label away",
        "dispute_reason": "not a number",
        "ssn": "a person's secret",
        "index": "a row number",
    }


def test_text_past_the_limits_is_cut_where_it_was_always_accepted_and_refused_among_attributes(caplog):
    note, many = "x" * 245 + " 4012888888881881", {f"t{at}x": "a" for at in range(101)}
    stream = read(with_column("note", note))
    assert maps(stream.whole()) == [({}, {"note": "x" * 245 + " "})]
    assert "Some text of 'note' was cut short" in stream.notes[0]
    large = {f"t{at}x": "€" * 256 for at in range(50)}
    for batch in (
        mapped([payment("t", note=note), payment("u", **many), payment("v", **large)]).batch,
        decoded([payment("t", texts={"note": note}), payment("u", texts=many), payment("v", texts=large)]).batch,
    ):
        assert [len(texts) for _, texts in maps(batch)] == [1, 100, 42]
        assert maps(batch)[0] == maps(stream.whole())[0]
    assert "was cut short or left out" in caplog.text

    rows = decoded([payment("t", attributes={"note": note}), payment("u", attributes=many), payment("v")])
    assert [(each.position, each.cause) for each in rows.rejections] == [(0, "too_large"), (1, "too_large")]
    assert rows.positions.tolist() == [2]


@pytest.mark.parametrize("field", ["kind", "outcome", "original_id", "bin", "texts"])
def test_a_record_with_any_value_in_a_new_field_is_still_accepted_and_is_a_repeat_of_one_without(field):
    plain = payment("t", attributes={"a": 1, "long": 2**53 + 1, "none": None})
    start = json.dumps(plain).encode()[:-1] + f', "{field}": '.encode()
    values = [b'"x"', b'""', b"7", b"1e999", b"[1]", b'{"a": {"b": 1}, "c": 2}', b'"\xff"', b'"%s"' % (b"y" * 999)]
    rows = decoded([start + value + b"}" for value in values])
    assert not rows.rejections
    assert set(Events.of(rows.batch).narrow[CONTENT]) == set(Events.of(batch_of([plain])).narrow[CONTENT])


VALUES = st.sampled_from([None, 1, 0.5, True, "a", "007", "2", "", 10**12, 10**400, [1]])
RECORDS = st.fixed_dictionaries(
    {},
    optional={
        "attributes": st.dictionaries(st.sampled_from("ab"), VALUES),
        "texts": st.dictionaries(st.sampled_from("bc"), VALUES),
        "kind": st.sampled_from(["refund", "Sale", "other", 3]),
        "original_id": st.sampled_from([" a ", 5, "null", ""]),
        "lat": st.sampled_from([1.5, 900]),
    },
)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(RECORDS, min_size=2, max_size=5))
def test_a_record_is_read_alike_whichever_others_share_its_batch(others):
    def contents(batch):
        return [
            row | {"attributes": row["attributes"] or None, "texts": row["texts"] or None} for row in batch.to_pylist()
        ]

    records = [payment(at, **each) for at, each in enumerate(others)]
    together, alone = decoded(records), [decoded([each]) for each in records]
    assert contents(together.batch) == [row for each in alone for row in contents(each.batch)]
    assert sorted(each.position for each in together.rejections) == [
        at for at, each in enumerate(alone) if each.rejections
    ]


@pytest.mark.parametrize("first", [1, 1_500])
def test_a_field_that_the_first_records_lack_is_read_in_a_large_batch(first):
    batch = batch_of(payment(at, device_id="d" if at == first else None) for at in range(2_500))
    assert batch.schema == TRANSACTIONS and batch["transaction_id"].to_pylist() == list(map(str, range(2_500)))
    assert [at for at, each in enumerate(batch["device_id"].to_pylist()) if each] == [first]

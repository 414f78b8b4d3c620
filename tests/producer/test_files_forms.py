"""A file as people really save it reads as a clean one does."""

import gzip
import io
import json
import os
import random
import tempfile
from datetime import UTC, date, datetime, time
from decimal import Decimal
from uuid import UUID

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fraudstream_producer.files import delimited, spool
from fraudstream_producer.files.reader import read_table
from fraudstream_schemas.errors import BadFile
from tests.support.files import read, rows_of, values_of
from tests.support.rows import NOW_MS, batch_of, payment

HEADER = ["transaction_id", "event_time", "amount", "card_id", "merchant_id", "risk_score", "is_fraud"]
ROWS = [
    ["001", datetime(2024, 1, 2, 9, 5), 1234.5, "0042", "Café, Bar", 0.25, 0],
    ["002", datetime(2024, 1, 13, 18, 30, 15), -20.0, "12345678901234567890", "m-2", 1.125, 1],
    ["003", datetime(2024, 2, 1), 7.25, "0042", "m-2", None, 0],
]


def text(separator=",", header=HEADER, rows=ROWS, **spellings):
    def cell(name, value):
        spelled = "" if value is None else spellings.get(name, str)(value)
        return f'"{spelled}"' if separator.strip(" ") in spelled else spelled

    lines = [header, *([cell(*pair) for pair in zip(HEADER, row, strict=True)] for row in rows)]
    return "".join(separator.join(line) + "\n" for line in lines)


def dated(pattern):
    return text(event_time=lambda time: time.strftime(pattern))


def counted(per_second):
    return text(event_time=lambda time: str(int(time.replace(tzinfo=UTC).timestamp()) * per_second))


def comma(number):
    return str(number).replace(".", ",")


def workbook(**sheets):
    book, saved = openpyxl.Workbook(), io.BytesIO()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(saved)
    return saved.getvalue()


def parquet(table):
    pq.write_table(table, saved := io.BytesIO())
    return saved.getvalue()


def records():
    return [{name: cell for name, cell in zip(HEADER, row, strict=True) if cell is not None} for row in ROWS]


OFFSETS = iter(["2024-01-02T10:05:00+01:00", "2024-01-13 13:30:15-0500", "2024-02-01T00:00:00"])
FORMS = {
    "semicolons and decimal commas": lambda: text(";", amount=comma, risk_score=comma),
    "tabs": lambda: text("\t"),
    "bars": lambda: text("|"),
    "a space after each comma": lambda: text(", "),
    "a byte-order mark": lambda: "\ufeff" + text(),
    "CRLF": lambda: text().replace("\n", "\r\n"),
    "CR": lambda: text().replace("\n", "\r"),
    "gzip": lambda: gzip.compress(text().encode()),
    "a workbook": lambda: workbook(Notes=[["Made in May"]], Data=[["Payments"], [], HEADER, ROWS[0], [], *ROWS[1:]]),
    "Parquet": lambda: parquet(pa.Table.from_pylist(records())),
    "JSON Lines": lambda: "\n\n".join(json.dumps(record, default=str) for record in records()),
    "a JSON array": lambda: json.dumps(records(), default=str, indent=2),
    "a title": lambda: 'Card payments, "all\nDate,1 May\n\n' + text(),
    "a line that names the separator": lambda: "sep=;\n" + text(";"),
    "empty rows": lambda: text().replace("\n", "\n\n  \n,,,,,,\n,,\n"),
    "an unnamed index": lambda: "".join(f"{n or ''},{line}\n" for n, line in enumerate(text().splitlines())),
    "a separator after each row": lambda: text().replace("\n", ",\n").replace(",\n", "\n", 1),
    "headers in capitals": lambda: text(header=[name.upper() for name in HEADER]),
    "headers with spaces": lambda: text(header=[f" {name.replace('_', ' ').title()} " for name in HEADER]),
    "other names": lambda: text(
        header=["TxnID", "Timestamp", "Amount ($)", "Card Number", "Merchant", "risk_score", "Fraud?"]
    ),
    "dollars": lambda: text(amount=lambda amount: f"{'-' * (amount < 0)}${abs(amount):,.2f}"),
    "labels in words": lambda: text(is_fraud=["No", "Yes"].__getitem__),
    "labels as booleans": lambda: text(is_fraud=["FALSE", "TRUE"].__getitem__),
    "labels as floats": lambda: text(is_fraud=["0.0", "1.0"].__getitem__),
    "day first": lambda: dated("%d/%m/%Y %H:%M:%S"),
    "month first": lambda: dated("%m/%d/%Y %I:%M:%S %p"),
    "short years": lambda: dated("%m/%d/%y %H:%M:%S"),
    "dotted dates": lambda: dated("%d.%m.%Y %H:%M:%S"),
    "month names": lambda: dated("%a, %d %b %Y %H:%M:%S GMT"),
    "month names first": lambda: dated("%B %d, %Y %H:%M:%S"),
    "compact dates": lambda: dated("%Y%m%d%H%M%S"),
    "mixed offsets": lambda: text(event_time=lambda _: next(OFFSETS)),
    "epoch seconds": lambda: counted(1),
    "epoch milliseconds": lambda: counted(1000),
    "newest first": lambda: text(rows=ROWS[::-1]),
    "accents as separate characters": lambda: text().replace("é", "e\u0301"),
}


def test_a_clean_file_keeps_long_ids_and_leading_zeros():
    stream = read(text())
    assert values_of(stream, "transaction_id") == ["001", "002", "003"]
    assert values_of(stream, "card_id") == ["0042", "12345678901234567890", "0042"]
    assert values_of(stream, "event_time") == [row[1].replace(tzinfo=UTC) for row in ROWS]
    assert values_of(stream, "amount") == [1234.5, -20, 7.25]
    assert values_of(stream, "attributes") == [[("risk_score", 0.25)], [("risk_score", 1.125)], []]
    assert values_of(stream, "is_fraud") == [False, True, False]


@pytest.mark.parametrize("form", FORMS)
def test_each_form_reads_as_the_clean_file(form):
    assert rows_of(read(FORMS[form](), "any name")) == rows_of(read(text()))


def test_json_lines_read_as_the_same_records_on_kafka():
    payments = [
        payment("a", attributes={"riskScore": 1.5, "device_id": 3, "chip": True}, lat=48.8, lon=2.3, country="NA"),
        payment("b", 1.25, -3, card=None, attributes={"V1": -2}),
    ]
    stream = read("\n".join(map(json.dumps, payments)))
    expected = batch_of(payments)
    assert stream.whole().select(expected.schema.names).to_pylist() == expected.to_pylist()
    assert rows_of(read(parquet(pa.table(expected)))) == rows_of(stream)


def test_another_encoding_is_named_by_its_flag():
    for encoding in ("cp1252", "utf-16"):
        with pytest.raises(BadFile, match="--encoding"):
            read(text().encode(encoding))
        assert rows_of(read(text().encode(encoding), encoding=encoding)) == rows_of(read(text()))


def test_two_sheets_of_transactions_need_the_flag():
    book = workbook(May=[HEADER, *ROWS], June=[HEADER, ROWS[0]])
    with pytest.raises(BadFile, match="--sheet one of 'May', 'June'"):
        read(book)
    assert len(read(book, sheet="June")) == 1


def test_a_workbook_names_the_row_that_its_user_sees():
    with pytest.raises(BadFile, match="row 5: amount 'free'"):
        read(workbook(Data=[[], [], [None, *HEADER], [None, *ROWS[0]], [None, *ROWS[1][:2], "free", *ROWS[1][3:]]]))


def without_ids(rows=ROWS, **spellings):
    return values_of(read(text(rows=rows, **spellings), columns={"transaction_id": ""}), "transaction_id")


def test_generated_ids_follow_the_content_in_any_order_and_spelling():
    assert without_ids() == without_ids(ROWS[::-1], amount=lambda amount: f"{amount:.2f} EUR")
    assert without_ids(ROWS[1:]) == without_ids()[1:]


def test_identical_rows_get_different_ids():
    first, second, third, _ = without_ids([ROWS[0], ROWS[1], ROWS[0], ROWS[0]])
    assert [second, third] == [f"{first}-2", f"{first}-3"]


def test_files_that_start_at_the_same_time_share_no_generated_id():
    one, other = (read(f"Time,V1,Amount\n0,{v1},5\n1,{v1},5\n") for v1 in (0.5, 0.75))
    assert len({*values_of(one, "transaction_id"), *values_of(other, "transaction_id")}) == 4


def test_a_file_larger_than_the_sorting_memory_is_sorted_stably(monkeypatch):
    monkeypatch.setattr(spool, "SORT_BYTES", 20_000)
    monkeypatch.setattr(delimited, "_BLOCK_BYTES", 4_096)
    seconds = random.Random(1).choices(range(200), k=3_000)
    stream = read("id,Time,amount\n" + "".join(f"{row},{second},1\n" for row, second in enumerate(seconds)))
    expected = [str(row) for row in sorted(range(len(seconds)), key=seconds.__getitem__)]
    assert values_of(stream, "transaction_id") == values_of(stream, "transaction_id") == expected
    assert ((stream.times - stream.times[0]) // 1000).tolist() == sorted(seconds)


def test_evidence_far_down_a_file_settles_its_first_rows(monkeypatch):
    monkeypatch.setattr(delimited, "_BLOCK_BYTES", 1_024)
    stream = read("date;amount\n" + "01/02/2024;1.234\n" * 500 + "13/02/2024;2,5\n")
    assert (rows_of(stream)[0]["event_time"].month, rows_of(stream)[0]["amount"]) == (2, 1234)


def test_rows_are_numbered_across_blocks_and_empty_lines(monkeypatch):
    monkeypatch.setattr(delimited, "_BLOCK_BYTES", 1_024)
    with pytest.raises(BadFile, match="row 903: amount 'x'"):
        read("Title\ndate,amount\n" + "2024-01-01,1\n \n\n" * 300 + "2024-01-01,x\n")


def test_the_spool_is_never_visible_in_the_temporary_folder(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", tempfile.mkdtemp(dir=tmp_path))
    stream = read(text(rows=ROWS[::-1]))
    assert len(rows_of(stream)) == 3
    assert not list(os.scandir(tempfile.tempdir))


def test_any_arrow_type_is_read_or_left_out():
    columns = {
        "id": pa.array([UUID(int=200).bytes], pa.uuid()),
        "date": [date(2024, 1, 31)],
        "time": [time(18, 5)],
        "payment": [{"amount": Decimal("19.99")}],
        "category": pa.array(["fuel"]).dictionary_encode(),
        "photo": [b"\xff"],
        "tags": [["a"]],
        "nothing": [None],
    }
    stream = read(parquet(pa.table(columns)), columns={"amount": "payment.amount"})
    expected = [str(UUID(int=200)), datetime(2024, 1, 31, 18, 5, tzinfo=UTC), 19.99, None, None, "fuel"]
    assert list(rows_of(stream)[0].values())[:6] == expected
    assert set(stream.left_out) == {"photo", "tags", "nothing"}


def test_ids_that_a_data_frame_made_floats_are_whole_numbers_again():
    def table(*cards):
        return pa.table({"id": [1e15, 12.0], "Time": [0, 1], "amount": [1, 2], "card_id": cards})

    stream = read_table("frame", table(7.0, float("nan")), NOW_MS)
    assert values_of(stream, "transaction_id") == ["1000000000000000", "12"]
    assert values_of(stream, "card_id") == ["7", None]
    with pytest.raises(BadFile, match=r"row 2: card_id .* has lost digits"):
        read_table("frame", table(7.0, 1.2345678901234567e18), NOW_MS)

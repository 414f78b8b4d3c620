"""Where rows and columns begin and end: quotes, headers, short rows, fields of several columns, folders and limits."""

import csv
import io
import json
import random
from datetime import UTC, datetime
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fraudstream_producer.files import delimited
from fraudstream_producer.files.reader import read_file
from fraudstream_schemas.errors import BadFile
from tests.producer.test_files_forms import workbook
from tests.support.files import read, rows_of, values_of, with_column
from tests.support.rows import NOW_MS


def described(*cells, index=2, end="\n"):
    rows = [["id", "date", "amount", "card"], *([f"t{n}", "2024-03-14", f"{n}.50", f"c{n}"] for n in range(len(cells)))]
    return "".join(
        ",".join([*row[:index], cell, *row[index:]]) + end for row, cell in zip(rows, ["note", *cells], strict=True)
    )


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("index", [0, 2, 4])
@pytest.mark.parametrize(
    "cells",
    [
        ('"Monitor 27""', '"Fuel"'),
        ('"Monitor 27\\""', '"Fuel"'),
        ('"Monitor', 'Pipe 3"'),
        ('"Sale:\nMonitor 27""', '"Fuel"'),
        ('"Monitor', "Fuel"),
        ('"', '"'),
        ('"Monitor', "Fuel", '"Books"'),
    ],
)
def test_a_stray_quote_never_joins_rows(cells, index, end):
    with pytest.raises(BadFile, match="row 3: a quote in it is never closed"):
        read(described("Shop", *cells, "Last", index=index, end=end), skip_bad_rows=True)


def test_harmless_quotes_and_cells_of_several_lines_are_read():
    cells = [
        '27" screen',
        '"Joe\'s "Best" Pizza"',
        '"27"" screen"',
        '"Flat 2,\n12, High St, Town, Kent, UK"',
        '"Paid 2024-03-01, a, b, c,\nBob"',
    ]
    assert values_of(read(described(*cells)), "amount") == [0.5, 1.5, 2.5, 3.5, 4.5]


def test_with_quotes_put_anywhere_no_row_is_lost_or_changed_unnoticed():
    chance = random.Random(1)
    for _ in range(150):
        rows = [[f"t{n}", "2024-03-14", "Shop", f"{n}.50", "Note"] for n in range(5)]
        csv.writer(saved := io.StringIO(), quoting=chance.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])).writerows(rows)
        text = saved.getvalue()
        for word in chance.choices(["Shop", "Note"], k=2):
            at = text.find(word, chance.randrange(len(text) - 8)) + chance.choice([0, 4])
            text = f'{text[:at]}"{text[at:]}' if at > 3 else text
        try:
            stream = read("id,date,payee,amount,note\n" + text, skip_bad_rows=True)
        except BadFile as error:
            assert "a quote" in str(error), text
            continue
        assert len(stream) + stream.skipped.count == 5, text
        assert all(row["amount"] == int(row["transaction_id"][1]) + 0.5 for row in rows_of(stream)), text


def test_rows_may_leave_out_their_last_cells(monkeypatch):
    assert values_of(read("Date,Amount,Currency,Note,Code\n2024-03-14,12.50,EUR\n2024-03-15,7,EUR"), "amount") == [
        12.5,
        7,
    ]
    monkeypatch.setattr(delimited, "_BLOCK_BYTES", 1_024)
    rows = [f"{n},2024-03-14,{n}" + ",note" * (n < 300 or n % 2) + ",x" * (n in (5, 400)) for n in range(600)]
    stream = read("id,date,amount,note\n" + "\n".join([*rows[:400], rows[400] + ",x", *rows[401:]]), skip_bad_rows=True)
    assert values_of(stream, "amount") == [n for n in range(600) if n not in (5, 400)]
    assert [reason.split(":")[0] for reason in stream.skipped.reasons] == ["row 7", "row 402"]


@pytest.mark.parametrize(
    "content",
    [
        "date,payee,amount,balance\n2024-03-14,A,1.50,100\n2024-03-15,2.50,98\n",
        "date,amount,card\n2024-03-14,1.50,c1\n2024-03-15,2.50\n",
        "date,amount,note\n2024-03-14,1.50,A\n2024-03-15,2",
    ],
)
def test_a_row_that_may_have_lost_a_value_is_not_filled_up(content):
    with pytest.raises(BadFile, match=r"row 3: it has \d cells"):
        read(content)


HEADERLESS = [["14.03.2024", "Card", "12,50", "7"], ["15.03.2024", "Shop B", "7,20", "8"]]


@pytest.mark.parametrize("form", ["text", "titled", "workbook"])
def test_a_file_without_a_header_is_read_by_position(form):
    text = "".join(";".join(row) + "\n" for row in HEADERLESS)
    content = {"text": text, "titled": "Statement\n\n" + text, "workbook": workbook(Data=HEADERLESS)}[form]
    with pytest.raises(BadFile, match=r"has no header.*--column event_time=#1 --column amount=#3") as raised:
        read(content)
    assert "12,50" not in str(raised.value)
    stream = read(content, columns={"event_time": "#1", "amount": "3", "merchant_id": "#2"})
    assert [(row["amount"], row["merchant_id"], row["attributes"]) for row in rows_of(stream)] == [
        (12.5, "Card", None),
        (7.2, "Shop B", None),
    ]


@pytest.mark.parametrize(
    "content",
    ["0,12,c\n5,13,c\n", '"March 14, 2024",12\n"March 15, 2024",13\n', "2024-03-14,12\n2024-03-15,13,a,b,c\n"],
)
def test_the_first_row_of_a_file_without_a_header_is_never_lost(content):
    with pytest.raises(BadFile, match="has no header"):
        read(content)
    stream = read(content, columns={"event_time": "1", "amount": "2"}, time_unit="s", skip_bad_rows=True)
    assert (values_of(stream, "amount")[0], len(stream) + stream.skipped.count) == (12, 2)


def test_a_name_in_the_header_may_have_two_lines():
    assert values_of(read('date,amount,"Card\nID"\n2024-03-14,5,c\n'), "card_id") == ["c"]


def test_a_header_of_unknown_names_is_listed():
    content = "Periode;01/02/2024;29/02/2024\nKonto;Datum;Bedrag;Saldo\n" + "A1;28/02/2024;3,40;219,95\n" * 2
    with pytest.raises(BadFile, match="Its columns are 'Konto', 'Datum', 'Bedrag', 'Saldo'"):
        read(content)
    assert values_of(read(content, columns={"event_time": "Datum", "amount": "#3"}), "amount") == [3.4, 3.4]
    with pytest.raises(BadFile, match="no column '#5'"):
        read(content, columns={"event_time": "Datum", "amount": "#5"})


def test_a_position_tells_two_columns_of_one_name_apart():
    assert values_of(read("date,amount,amount\n2024-03-14,1,2\n", columns={"amount": "#3"}), "amount") == [2]


def test_a_card_that_is_numbered_within_its_holder_is_asked_about():
    content = (
        "User,Card,Year,Month,Day,Time,Amount\n0,0,2020,1,2,10:00,$1\n1,0,2020,1,2,10:05,$2\n1,1,2020,1,2,11:00,$3\n"
    )
    with pytest.raises(BadFile, match=r"--column card_id=User\+Card"):
        read(content)
    stream = read(content, columns={"card_id": "User+Card"})
    assert values_of(stream, "card_id") == ["0|0", "1|0", "1|1"]
    assert (rows_of(stream)[1]["event_time"], rows_of(stream)[1]["attributes"]) == (
        datetime(2020, 1, 2, 10, 5, tzinfo=UTC),
        None,
    )
    assert values_of(read(content, columns={"card_id": "Card"}), "card_id") == ["0", "0", "1"]


def test_a_card_that_a_few_holders_share_is_a_card():
    rows = "".join(f"2024-03-14,1,{user},{min(user, 7)}\n" for user in range(10))
    assert len(read("date,amount,user_id,card_id\n" + rows)) == 10


@pytest.mark.parametrize("cells", [("Visa", "Mastercard"), ("debit", "credit"), ("**** ****", "XXXX")])
def test_a_column_that_names_no_card_is_asked_about(cells):
    with pytest.raises(BadFile, match="does not tell one card from another"):
        read(with_column("card_id", *cells))


def test_a_card_number_among_the_parts_of_a_key_is_not_kept():
    content = "date,amount,user,pan\n2024-03-14,1,1,4111111111111111\n2024-03-14,1,2,4111111111111111\n"
    for name in ("user+pan", "pan+user"):
        keys = values_of(read(content, columns={"card_id": name}), "card_id")
        assert (len(set(keys)), any("411111" in key for key in keys)) == (2, False)


def test_a_cards_secret_is_left_out_under_any_name():
    content = "date,amount,onlinePin,attributes.cvv2,cvn,cvv_match\n2024-03-14,1,1234,123,456,1\n"
    assert values_of(read(content, columns={"attributes.code": "cvn"}), "attributes") == [[("cvv_match", 1)]]


def test_different_parts_never_give_the_same_key():
    content = "date,amount,a,b\n" + "".join(f"2024-03-14,1,{pair}\n" for pair in ("1,23", "12,3", "x|,y", "x,|y", "1,"))
    *keys, partial = values_of(read(content, columns={"card_id": "a+b"}), "card_id")
    assert (len(set(keys)), partial) == (4, None)


@pytest.mark.parametrize(
    ("header", "cells", "form"),
    [
        ("Year,Month,Day,Hour,Minute", "2024,4,9,7,5", {}),
        ("Day,Month,Year,Time", "9,Apr,2024,7:05 AM", {}),
        ("year,month,day,timestamp", "1999,1,1,2024-04-09 07:05", {}),
        ("day,month,year,h,m,s", "9.0,4.0,2024.0,7,05,0", {"columns": {"event_time": "day+month+year+h+m+s"}}),
        ("Tag,Zeit", "20240409,07:05", {"columns": {"event_time": "Tag+Zeit"}}),
        ("Date,h,m", "2024-04-09,7,5", {"columns": {"time_of_day": "h+m"}}),
        ("a,b", "2024,100 0705", {"columns": {"event_time": "a+b"}, "time_format": "%Y %j %H%M"}),
        ("Date", "2024. 04. 09. 7:05", {}),
        ("Date,Time", "09.04.2024.,7:05", {"date_order": "dmy"}),
    ],
)
def test_a_time_is_read_from_any_number_of_columns(header, cells, form):
    stream = read(f"{header},amount\n{cells},1\n", **form)
    assert values_of(stream, "event_time") == [datetime(2024, 4, 9, 7, 5, tzinfo=UTC)]


def test_steps_are_hours_in_paysim_and_are_asked_about_elsewhere():
    stream = read("step,amount,nameOrig,nameDest\n1,5,C1,M1\n30,5,C1,M1\n")
    assert (stream.span_ms, values_of(stream, "card_id")) == (29 * 3_600_000, ["C1", "C1"])
    with pytest.raises(BadFile, match=r"--time-unit.*hours or days"):
        read("step,amount\n1,5\n3,5\n")
    assert read("step,amount\n1,5\n3,5\n", time_unit="days").span_ms == 2 * 86_400_000


def test_a_no_break_space_is_a_space():
    assert values_of(read(with_column("merchant", "Shop\u00a0A", "Shop A")), "merchant_id") == ["Shop A"] * 2
    book = workbook(**{"May\u00a02024": [["Card\u00a0ID", "date", "amount"], ["c", "2024-03-14", 1]]})
    assert values_of(read(book, sheet="May 2024"), "card_id") == ["c"]


def test_a_column_can_be_read_as_an_attribute_of_another_name():
    stream = read("date,amount,Risiko Id\n2024-03-14,1,7\n", columns={"attributes.risk": "Risiko Id", "category": ""})
    assert (values_of(stream, "attributes"), stream.absent) == ([[("risk", 7)]], {"category"})


def test_a_file_without_labels_lists_its_columns_and_the_flag():
    content = "Date,Amount,CBK\n2024-03-14,1,No\n2024-03-15,1,Yes\n"
    assert (
        "'Date', 'Amount', 'CBK'. Say which holds the labels with --column is_fraud=NAME"
        in read(content).why_unlabelled
    )
    assert values_of(read(content, columns={"is_fraud": "CBK"}), "is_fraud") == [False, True]


def test_a_dump_of_change_events_reads_as_their_rows():
    row = {"date": "2024-03-14", "amount": {"units": "42", "nanos": 500_000_000}, "user": 1, "card": 2}
    events = [{"op": "c", "after": row, "source": {"lsn": 9}}, {"op": "d", "before": row, "after": None}, None]
    stream = read("\n".join(map(json.dumps, events)), columns={"card_id": "after.user+after.card"})
    assert [(row["amount"], row["card_id"], row["attributes"]) for row in rows_of(stream)] == [(42.5, "1|2", None)]
    assert "deletes passed over: 2" in stream.notes[0]


def save(path, **columns):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path)


def test_a_folder_of_parquet_files_is_one_table():
    save("export/card=007/date=2024-03-15/b.parquet", ts=["2024-03-15 10:00"], amount=[2], risk=[0.5])
    save("export/card=a%2Fb/date=2024-03-14/a.parquet", amount=[1.5], ts=[datetime(2024, 3, 14, 9)])
    save("export/_temporary/c.parquet", amount=[9], ts=["2024-03-14"])
    Path("export/_SUCCESS").touch()
    rows = rows_of(read_file(Path("export"), NOW_MS))
    assert [(row["event_time"].hour, row["amount"], row["card_id"], row["attributes"]) for row in rows] == [
        (9, 1.5, "a/b", []),
        (10, 2, "007", [("risk", 0.5)]),
    ]
    save("export/d.parquet", amount=[9], ts=["2024-03-14"])
    with pytest.raises(BadFile, match=r"d\.parquet lacks the column 'card'"):
        read_file(Path("export"), NOW_MS)
    Path("export/more.csv").write_text("date,amount\n")
    with pytest.raises(BadFile, match=r"more\.csv in it is not Parquet"):
        read_file(Path("export"), NOW_MS)


LONG, DEEP = "x" * 9 * 2**20, '{"a":' * 200_000 + "1" + "}" * 200_000
RECORD = '{"date": "2024-03-14", "amount": 1}\n'


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (LONG, "line 1: it is longer than a header's limit of 131,072"),
        (f"date,amount\n2024-03-14,1\n{LONG}", "line 3: it is longer than the limit of 4,194,304"),
        (f'{RECORD}{{"a": "{LONG}"}}', "line 2: it is longer than the limit of 4,194,304"),
        ('date,amount,note\n2024-03-14,1,"open\n' + "2024-03-14,1,x\n" * 700_000, "row 2: a quote in it is never"),
        (DEEP, "row 1, it is nested deeper than the limit of 200"),
        (RECORD + DEEP, "row 2: it is nested deeper than the limit of 200"),
        (f"[{DEEP}]", "is nested deeper than the limit of 200"),
        ("[" * 200_000, "is nested deeper than the limit of 200"),
    ],
    ids=lambda value: value[:20],
)
def test_a_file_past_a_limit_is_told_the_limit(content, message):
    with pytest.raises(BadFile, match=message):
        read(content)

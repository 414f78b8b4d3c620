"""What a cell means, and what is said when that is unclear or impossible."""

import gzip
import json
import random
from datetime import UTC, datetime
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from fraudstream.cli.main import app
from fraudstream_producer.files.reader import read_file
from fraudstream_schemas.errors import BadFile, BadSetting
from tests.support.card_numbers import with_check_digit
from tests.support.files import read, rows_of, values_of, with_column
from tests.support.rows import NOW_MS


@pytest.mark.parametrize(
    ("cells", "amounts"),
    [
        (["$1,234.50", "-$5", "$-5", "(12.00)", "3.5-", "\u22124", "1e3"], [1234.5, -5, -5, -12, -3.5, -4, 1000]),
        (["1.234,50 €", "1\u00a0234,5", "EUR 7", "1.234"], [1234.5, 1234.5, 7, 1234]),
        (["1,234", "1,23,456.5", "1'000.25"], [1234, 123456.5, 1000.25]),
        (["1.234", "5"], [1.234, 5]),
    ],
)
def test_amounts_are_read_as_people_write_them(cells, amounts):
    assert values_of(read(with_column("amount", *cells), spending="positive"), "amount") == amounts


@pytest.mark.parametrize(
    ("header", "cell", "flag", "form", "expected"),
    [
        ("amount", "1,234", "--decimal", {"decimal": "comma"}, 1.234),
        ("amount", "1.234", "--decimal", {"decimal": "comma"}, 1234),
        ("event_time", "01/02/2024", "--date-order", {"date_order": "mdy"}, datetime(2024, 1, 2, tzinfo=UTC)),
        ("event_time", "24/01/15", "--date-order", {"date_order": "ymd"}, datetime(2024, 1, 15, tzinfo=UTC)),
        ("event_time", "45292.5", "--time-unit", {"time_unit": "excel"}, datetime(2024, 1, 1, 12, tzinfo=UTC)),
        ("event_time", "60", "--time-unit", {"time_unit": "s"}, datetime(1970, 1, 1, 0, 1, tzinfo=UTC)),
    ],
)
def test_an_ambiguous_value_is_named_with_the_flag_that_settles_it(header, cell, flag, form, expected):
    content = with_column(header, cell, separator=";")
    with pytest.raises(BadFile, match=f"row 2: {header} '{cell}' .*{flag}"):
        read(content, skip_bad_rows=True)
    assert values_of(read(content, **form), header) == [expected]


@pytest.mark.parametrize(
    ("header", "good", "bad"),
    [
        *(("amount", "1.5", bad) for bad in ("NaN", "inf", "1e12", "about 5", "#DIV/0!", "1,5", "1.2.3", "5 XY")),
        *(("event_time", "2024-01-01", bad) for bad in ("2024-11-31", "2023-02-29", "2024-01-01 25:00", "soon", "0")),
        ("event_time", "13/01/2024", "31/11/2024"),
        ("event_time", "13/01/2024", "01/14/2024"),
        ("event_time", "1704067200", "1704067200000"),
        ("lat", "90", "90.5"),
        ("lon", "-180", "east"),
        ("card_id", "1e5", "4.11111E+15"),
        ("category", "x" * 256, "x" * 257),
        ("is_fraud", "1", "2"),
        ("reported_at", "2024-01-02", "2023-12-31T23:00:00Z"),
    ],
)
def test_an_impossible_value_stops_the_reading_unless_bad_rows_are_skipped(header, good, bad):
    content = with_column(header, good, bad, good)
    with pytest.raises(BadFile) as raised:
        read(content)
    assert f"row 3: {header} '{bad[:60]}'" in str(raised.value)
    assert "--skip-bad-rows" in str(raised.value)
    stream = read(content, skip_bad_rows=True)
    assert (values_of(stream, "transaction_id"), stream.skipped.count) == (["t0", "t2"], 1)


@pytest.mark.parametrize("header", ["transaction_id", "event_time", "amount"])
def test_a_required_cell_cannot_be_empty(header):
    with pytest.raises(BadFile, match=f"row 2: {header} is empty"):
        read(with_column(header, ""))


def test_times_that_kafka_would_refuse_are_set_aside_and_the_rest_go_on():
    stream = read(with_column("event_time", "2099-01-01", "2024-01-01", "1969-01-01", "9999-01-01"))
    assert (len(stream), stream.skipped.count) == (1, 3)
    assert "row 2: event_time '2099-01-01' is more than 24 hours in the future" in stream.skipped.reasons


def test_time_is_elapsed_seconds_unless_it_is_as_large_as_an_epoch():
    assert read(with_column("Time", 0, 40_000, 172_792.5)).span_ms == 172_792_500
    assert read(with_column("Time", 40_000)).times[0] == read(with_column("Time", 0)).times[0] + 40_000_000
    for epoch in (1_704_067_200, 1_704_067_200_000, 1_704_067_200_000_000):
        assert read(with_column("Time", epoch)).times.tolist() == [1_704_067_200_000]


def test_a_date_and_a_time_of_day_are_joined():
    stream = read("Date,Time,Amount\n31/01/2024,6:05 PM,1\n")
    assert values_of(stream, "event_time") == [datetime(2024, 1, 31, 18, 5, tzinfo=UTC)]


def test_dates_without_times_are_reported():
    assert "--column time_of_day=NAME" in read(with_column("event_time", "31.01.2024")).notes[0]
    assert not read(with_column("event_time", "31.01.2024 18:05")).notes


def test_an_attribute_with_the_other_decimal_mark_is_reported():
    assert "row 2: risk '1.5' is not a number" in read(with_column("risk", "1.5"), decimal="comma").notes[0]


def test_an_open_quote_cannot_be_skipped_as_one_bad_row():
    with pytest.raises(BadFile, match="row 3: a quote in it is never closed"):
        read('note,date,amount\na,2024-01-01,1\n"b,2024-01-02,1\nc,2024-01-03,1\n', skip_bad_rows=True)


def test_a_time_zone_applies_only_to_times_without_an_offset():
    content = with_column("event_time", "2024-01-01 12:00", "2024-02-01 12:00Z", "2024-07-01 12:00")
    assert [time.hour for time in values_of(read(content, time_zone="Europe/Berlin"), "event_time")] == [11, 12, 10]


def test_the_hours_that_the_clocks_repeat_or_skip_are_not_guessed():
    repeated, skipped = (with_column("event_time", cell) for cell in ("2024-10-27 02:30", "2024-03-31 02:30"))
    with pytest.raises(BadFile, match="--repeated-hour"):
        read(repeated, time_zone="Europe/Berlin")
    assert values_of(read(repeated, time_zone="Europe/Berlin", repeated_hour="second"), "event_time")[0].hour == 1
    with pytest.raises(BadFile, match="never came"):
        read(skipped, time_zone="Europe/Berlin", repeated_hour="second")


def test_a_report_dated_the_day_of_the_payment_arrives_at_that_days_end():
    stream = read("event_time,amount,is_fraud,reported_at\n2024-01-01 15:00,1,1,2024-01-01\n")
    assert values_of(stream, "reported_at") == [datetime(2024, 1, 1, 23, 59, 59, 999_000, tzinfo=UTC)]


def test_labels_are_not_looked_at_when_they_are_not_wanted():
    stream = read(with_column("is_fraud", "1", "pending"), use_labels=False)
    assert (stream.labelled, values_of(stream, "attributes")) == (False, [None, None])


def test_minor_units_must_be_whole():
    assert values_of(read(with_column("amount", "1999"), minor_units=2), "amount") == [19.99]
    with pytest.raises(BadFile, match="--minor-units"):
        read(with_column("amount", "19.99"), minor_units=2)


def test_a_stray_text_is_a_missing_value_and_is_reported():
    stream = read(with_column("risk", "1.5", "oops", "n/a", "Yes"))
    assert values_of(stream, "attributes") == [[("risk", 1.5)], [], [], [("risk", 1)]]
    assert "row 3: risk 'oops' is not a number" in stream.notes[0]


def test_a_row_has_the_same_attributes_in_any_file():
    cells = ["7", "oops", "oops", "ABC123", "", "2.5"]
    alone = [values_of(read(with_column("risk", cell)), "attributes")[0] for cell in cells]
    assert values_of(read(with_column("risk", *cells)), "attributes") == alone


@pytest.mark.parametrize(
    ("content", "attributes"),
    [
        ('"Time","v1","Amount","Class"\n0,-1.3,149.62,"0"\n', ["V1"]),
        (
            "TRANSACTION_ID,TX_DATETIME,CUSTOMER_ID,TERMINAL_ID,TX_AMOUNT,TX_TIME_SECONDS,TX_TIME_DAYS,TX_FRAUD,"
            "TX_FRAUD_SCENARIO\n0,2018-04-01 00:00:31,5,3,57.16,31,0,0,0\n",
            [],
        ),
        (
            ",trans_date_trans_time,cc_num,amt,street,zip,lat,long,city_pop,dob,trans_num,unix_time,merch_lat,"
            "merch_long,is_fraud\n0,2019-01-01 00:00:18,27,4.97,5 Elm,286,36.1,-81.2,3495,1988-03-09,a,13,36,-82,0\n",
            ["city_pop"],
        ),
        ("trans_date,trans_time,cc_num,amt,unix_time,is_fraud\n2020-01-01,00:03:40,27,91.47,1577855020,0\n", []),
        ("event_time,amount,userId,ORDERID,Unnamed: 0,label,fraud,prepaid\n2024-01-01,1,2,3,4,0,0,1\n", ["prepaid"]),
    ],
)
def test_no_id_time_copy_or_label_becomes_an_attribute(content, attributes):
    for use_labels in (True, False):
        assert [name for name, _ in rows_of(read(content, use_labels=use_labels))[0]["attributes"] or []] == attributes


def test_a_column_filled_in_only_for_frauds_is_left_out():
    rows = [f"{row},1,{row % 7},{row if row % 20 == 1 else ''},{int(row % 20 == 1)}\n" for row in range(200)]
    stream = read("Time,Amount,risk,refunded,Class\n" + "".join(rows))
    assert stream.left_out == {"refunded": "it gives the label away"}
    assert values_of(stream, "attributes") == [[("risk", row % 7)] for row in range(200)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("\ufeff\n\n", "is empty"),
        ("event_time,amount", "has no rows"),
        ("event_time,amount\n\n", "has no rows"),
        ("when,sum\n1,2\n", "'when', 'sum'.*--column event_time=NAME --column amount=NAME"),
        ("event_time,amount,Amount\n2024-01-01,1,2\n", "two columns named 'Amount'"),
        ("event_time,amount\n2024-01-01,1\n2024-01-01,1,5\n", "row 3: it has 3 cells, and the header has 2"),
        ('event_time,amount,note\n2024-01-01,1,"open\n2024-01-02,1,x\n', "row 2: a quote .* is never closed"),
        ('{"event_time": "2024-01-01", "amount": 1}\n{"event_time": \n', "row 2: it is not a JSON object"),
        ('{"event_time": "2024-01-01", "amount": NaN}\n', "row 1: amount 'nan' is not a number"),
        ('# May\n{"event_time": "2024-01-01", "amount": 1}\n', "row 1: it is not a JSON object"),
        (random.Random(1).randbytes(500), "neither a table"),
        (b"PAR1 and no more", "Cannot read"),
        (b"PK\x03\x04 and no more", "not a workbook"),
        (gzip.compress(b"event_time,amount\n" + b"2024-01-01,1\n" * 99, mtime=0)[:-12], "Cannot read"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_broken_file_gets_one_clear_message(content, message):
    with pytest.raises(BadFile, match=message):
        read(content)


def test_a_folder_or_a_missing_file_gets_one_clear_message(tmp_path):
    with pytest.raises(BadFile, match="is a folder"):
        read_file(tmp_path, NOW_MS)
    with pytest.raises(BadFile, match="No such file"):
        read_file(tmp_path / "gone.csv", NOW_MS)


@hypothesis_settings(suppress_health_check=["function_scoped_fixture"])
@given(
    st.sampled_from(["event_time", "amount", "card_id", "lat", "is_fraud", "reported_at", "risk"]),
    st.lists(st.text("0129.,-+/: eT$(é", max_size=12), min_size=1, max_size=3),
)
def test_any_cell_is_read_or_refused_and_no_row_vanishes(header, cells):
    settled = {"date_order": "dmy", "decimal": "point", "time_unit": "s", "spending": "positive"}
    stream = read(with_column(header, *cells), skip_bad_rows=True, **settled)
    assert len(stream) + stream.skipped.count == len(cells)


def test_flags_add_to_the_settings():
    Path("fraudstream.toml").write_text('[files]\nminor_units = 2\ndate_order = "mdy"\ncolumns = {card_id = "Karte"}\n')
    Path("bank.csv").write_text("Datum;Betrag;Karte\n01.02.2024 18:00;1050;k\n02.02.2024 09:00;200;k\n")
    command = ["features", "bank.csv", "--out", "out.csv", "--json", "--date-order", "dmy"]
    result = CliRunner().invoke(app, [*command, "--column", "amount=Betrag", "--column", "event_time=Datum"])
    assert json.loads(result.stdout)["transactions"] == 2
    header, _, second = (line.replace('"', "").split(",") for line in Path("out.csv").read_text().splitlines())
    assert [second[header.index(name)] for name in ("amount", "card_amount_sum_24h")] == ["2", "10.5"]
    for flag in ("--column=amount", "--column=sum=Betrag", "--time-zone=Mars", "--encoding=none"):
        assert isinstance(CliRunner().invoke(app, [*command, flag]).exception, BadSetting)


def test_card_numbers_that_a_spreadsheet_has_rounded_are_refused():
    numbers = [with_check_digit(f"4539{index * 7919:011}") for index in range(1, 9)]
    with pytest.raises(BadFile, match=r"row 2: card_id .* has lost digits"):
        read(with_column("card_id", *(number[:15] + "0" for number in numbers)))
    whole = [number for index in range(200) if (number := with_check_digit(f"4539{index:011}")).endswith("0")]
    assert len(set(values_of(read(with_column("card_id", *whole)), "card_id"))) == len(whole) > 8

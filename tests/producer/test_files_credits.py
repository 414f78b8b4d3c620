"""Spending is positive and a credit negative, however the bank marks them."""

import base64
import json

import pyarrow as pa
import pytest

from fraudstream_producer.files.reader import read_table
from fraudstream_schemas.errors import BadFile
from tests.support.files import read, values_of, with_column
from tests.support.rows import NOW_MS


def statement(header, *rows):
    return f"Date,{header}\n" + "".join(f"2024-03-{day},{row}\n" for day, row in enumerate(rows, 14))


def amounts(content, **form):
    return values_of(read(content, **form), "amount")


@pytest.mark.parametrize(
    "table",
    [
        ("Amount", "12.50", "-3.00", "7.20"),
        ("Amount", "12.50", "(3.00)", "7.20"),
        ("Amount", "12.50", "3.00-", "7.20"),
        ("Amount", "+ £12.50", "- £3.00", "+ £7.20"),
        ("Amount", "12.50+", "3.00 -", "7.20+"),
        ("Amount", "12.50", "3.00 CR", "7.20"),
        ("Amount", "12.50DR", "3.00CR", "7.20DR"),
        ("Amount", "$12.50 Dr.", "$3.00 Cr.", "$7.20 (Dr)"),
        ("Amount", "DR 12.50", "CR 3.00", "DR 7.20"),
        ("Amount", "-12.50 DR", "3.00 CR", "-7.20 DR"),
        ("Amount", "12.50D", "3.00C", "7.20 DEBIT"),
        ("Amount", "12.50 USD", "-3.00 UAH", "7.20 KES"),
        ("Amount", "12.50 S", "3.00 H", "7.20 S"),
        ("Amount", "12.50 IDR", "-3.00 SCR", "CRC 7.20"),
        ("Debit,Credit", "12.50,", ",3.00", "7.20,"),
        ("Debit,Credit", "-12.50,", ",3.00", "-7.20,"),
        ("Debit,Credit", "12.50,", ",-3.00", "7.20,"),
        ("Debit,Credit", "12.50,", "-3.00,", "7.20,"),
        ("Money In,Money Out", "0.00,12.50", "3.00,0.00", "-,7.20"),
        ("Withdrawal Amt.,Deposit Amt.", "12.50,", ",3.00", "7.20,"),
        ("Amount,Dr/Cr", "12.50,Dr", "3.00,Cr", "7.20,Dr"),
        ("Amount,Debit/Credit", "12.50,", "3.00,C", "7.20,"),
        ("Amount,CdtDbtInd", "-12.50,DBIT", "3.00,CRDT", "-7.20,DBIT"),
        ("Amount,Af Bij", "12.50,Af", "3.00,Bij", "7.20,Af"),
        ("Amount,Type", "12.50,Sale", "-3.00,Refund", "7.20,Fee"),
        ("Amount,Card Type", "12.50,credit", "-3.00,debit", "7.20,credit"),
        ("Amount,Type", "12.50,A", "-3.00,B", "7.20,C"),
        ("Amount,Issued In", "12.50,US", "-3.00,CR", "7.20,CR"),
    ],
    ids=" ".join,
)
def test_each_way_to_mark_a_credit_gives_the_same_amounts(table):
    assert amounts(statement(*table)) == [12.5, -3, 7.2]


@pytest.mark.parametrize(
    ("table", "flag", "form"),
    [
        (("Amount", "-12.50", "3.00", "-7.20"), "--spending negative", {"spending": "negative"}),
        (("Amount", "(12.50)", "3.00", "(7.20)"), "--spending negative", {"spending": "negative"}),
        (("Amount", "12.50-", "3.00+", "7.20-"), "--spending negative", {"spending": "negative"}),
        (("Amount", "12.50 DR", "3.00", "7.20 DR"), "--spending negative", {"spending": "negative"}),
        (("Amount", "£12.50", "+ £3.00", "£7.20"), r"--credit-mark \+", {"credit_marks": ["+"]}),
        (("Amount,Type", "12.50,debit", "3.00,credit", "7.20,debit"), "debit_credit=Type", {"debit_credit": "Type"}),
        (("Amount,Art", "12.50,D", "3.00,C", "7.20,D"), "debit_credit=Art", {"debit_credit": "Art"}),
        (("Amount,", "12.50,", "3.00,CR", "7.20,"), "debit_credit=#3", {"debit_credit": "#3"}),
        (("Amount,Gutschrift", "12.50,", ",3.00", "7.20,"), "credit=NAME", {"credit": "Gutschrift"}),
        (("Amount,Eingang", "12.50,0", "0,3.00", "7.20,0"), "credit=Eingang", {"credit": "Eingang"}),
        (("Amount,Debit,Credit", "12.50,12.50,", "3,,3", "7.20,7.20,"), "amount=Debit", {"amount": "Debit"}),
        (("Amount,Dr/Cr", "12.50,K", "3.00,T", "7.20,K"), "--credit-mark", {"credit_marks": ["t"]}),
        (
            ("Amount,Transaction Type", "12.50,Sale", "3.00,Refund", "7.20,Fee"),
            "debit_credit=#3",
            {"debit_credit": "#3", "credit_marks": ["Refund"]},
        ),
        (
            ("Amount,is_refund", "12.50,0", "3.00,1", "7.20,0"),
            "debit_credit=is_refund --credit-mark 1",
            {"debit_credit": "is_refund", "credit_marks": ["1"]},
        ),
    ],
)
def test_a_doubtful_sign_is_refused_with_the_option_that_settles_it(table, flag, form):
    with pytest.raises(BadFile, match=flag):
        read(statement(*table))
    columns = {field: name for field, name in form.items() if field in ("amount", "credit", "debit_credit")}
    settings = {name: value for name, value in form.items() if name not in columns}
    assert amounts(statement(*table), columns=columns, **settings) == [12.5, -3, 7.2]


def test_the_user_can_say_that_the_signs_are_ours():
    assert amounts(statement("Amount", "-1", "-2"), spending="positive") == [-1, -2]
    assert amounts(statement("Amount,Type", "1,credit", "2,debit"), columns={"debit_credit": ""}) == [1, 2]
    assert amounts(statement("Amount", "-1")) == [-1]


def test_naming_the_debit_column_does_not_drop_the_credits():
    content = statement("Debit,Credit", "12.50,", ",3.00")
    assert amounts(content, columns={"amount": "Debit"}, skip_bad_rows=True) == [12.5, -3]
    with pytest.raises(BadFile, match=r"row 2: Credit '3' stands beside a debit"):
        read(statement("Debit,Credit", "12.50,3"))


@pytest.mark.parametrize("cell", ["AIJ1", "AMD1", "B88=", "ABC 12", "12 PCS", "500 PTS", "1.5 MIO", "5 BTC", "50¢"])
def test_only_a_real_currency_is_dropped_from_an_amount(cell):
    with pytest.raises(BadFile, match=f"row 2: amount '{cell}' is not a number"):
        read(with_column("amount", cell))


def test_currencies_are_dropped():
    cells = ["USD5", "USD12.50", "5 CHF", "R$ 5", "5 kr", "5 zł", "Rs. 5", "$5.00 USD"]
    assert amounts(with_column("amount", *cells)) == [5, 12.5, 5, 5, 5, 5, 5, 5]


def test_no_decimal_in_base64_is_read_as_an_amount():
    spelt = [base64.b64encode(cents.to_bytes(3)).decode() for cents in range(32_768, 400_000, 7)] + ["AMD1"]
    content = "\n".join(json.dumps({"event_time": "2024-03-01", "amount": each}) for each in spelt)
    assert len(read(content, skip_bad_rows=True)) == 0


def test_raw_bytes_are_no_amount():
    with pytest.raises(BadFile, match="row 1: amount '1290' is raw bytes"):
        read_table("frame", pa.table({"date": ["2024-03-01"], "amount": [b"\x12\x90"]}), NOW_MS)


def test_an_amount_in_single_precision_is_the_amount_that_was_written():
    table = pa.table({"date": ["2024-03-01"], "amount": pa.array([49.38], pa.float32())})
    assert values_of(read_table("frame", table, NOW_MS), "amount") == [49.38]

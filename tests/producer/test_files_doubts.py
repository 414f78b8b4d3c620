"""The reader asks only where a file may be misread. Ordinary files that look alike are read."""

import pytest

from fraudstream_schemas.errors import BadFile
from tests.producer.test_files_credits import amounts, statement
from tests.support.files import read, rows_of, values_of


@pytest.mark.parametrize(
    "column",
    [
        ("Umsatz", "Kauf", "Kauf"),
        ("Steuersatz", "19", "7"),
        ("Tax", "GST", "PST"),
        ("Destination", "IST", "IST"),
        ("Points", "+1200", "+1000"),
        ("timezone_mismatch", "0", "1"),
        ("same_timezone", "0", "1"),
        ("Entry", "C", "S"),
        ("Status", "C", "D"),
        ("Risk", "H", "-"),
        ("Origin", "IN", "AF"),
        ("Payment Mode", "Credit", "Debit"),
        ("Tender Type", "Credit", "Cash"),
        ("Ticket Type", "single", "return"),
        ("Dispute Type", "none", "refund"),
        ("Address", '"Hauptstrasse, 12\n10115, Berlin"', "x"),
        ("Memo", '"Items:\nmilk, 2.50\nbread, 1.20"', "x"),
        ("Memo", '"Hotel, London\n2024-03-01 check-in"', "x"),
    ],
    ids=" ".join,
)
def test_a_column_that_only_looks_like_zones_credits_or_rows_changes_nothing(column):
    header, first, second = column
    rows = rows_of(read(statement(f"Amount,{header}", f"1,{first}", f"2,{second}")))
    assert [(f"{row['event_time']:%d %H}", row["amount"]) for row in rows] == [("14 00", 1), ("15 00", 2)]


@pytest.mark.parametrize(
    ("header", "debit", "credit"),
    [
        ("Payment Type", "Payment", "Refund"),
        ("Type", "CARD_PAYMENT", "CARD_REFUND"),
        ("Type", "ACH_DEBIT", "ACH_CREDIT"),
        ("Buchungstext", "Lastschrift", "Gutschrift"),
        ("Record Type", "Settled", "Refunded"),
        ("Status", "DR", "CR"),
        ("Action", "capture", "refund"),
        ("is_credit", "false", "true"),
    ],
)
def test_a_providers_word_for_a_refund_is_asked_about(header, debit, credit):
    content = statement(f"Amount,{header}", f"1,{debit}", f"2,{credit}")
    with pytest.raises(BadFile, match=f"row 3: {header} '{credit}' may mark a credit"):
        read(content)
    assert amounts(content, columns={"debit_credit": header}, credit_marks=[credit]) == [1, -2]


def test_most_rows_may_be_refunds_if_the_file_calls_them_so():
    assert amounts(statement("Amount,Type", "10,Sale", "-2,Refund", "-3,Refund")) == [10, -2, -3]


@pytest.mark.parametrize("kind", ["Payment", "Return"])
def test_negative_purchases_are_asked_about_however_few(kind):
    content = statement("Amount,Type", "-10,Sale", f"200,{kind}", f"30,{kind}")
    with pytest.raises(BadFile, match="--spending negative"):
        read(content)
    assert amounts(content, spending="negative") == [10, -200, -30]


def test_a_code_beside_an_amount_of_zero_is_no_credit():
    assert amounts(statement("Amount,Decline Code", "1,", "0,51")) == [1, 0]


def test_a_customer_may_have_several_accounts():
    content = statement("Amount,customer_id,account_id", "1,1,A1", "2,1,A2", "3,2,A3")
    assert values_of(read(content), "card_id") == ["1", "1", "2"]


@pytest.mark.parametrize("holder", ["Employee ID", "Cardholder Name"])
def test_a_padded_index_within_any_holder_is_asked_about(holder):
    with pytest.raises(BadFile, match=f"'001' is the same for most values of {holder}"):
        read(statement(f"Amount,Card No,{holder}", "1,001,a", "2,001,b", "3,002,b"))


def test_a_row_may_leave_out_its_credit_or_a_number_that_few_rows_have():
    assert amounts(statement("Debit,Credit", "1.50", ",2.50")) == [1.5, -2.5]
    assert amounts(statement("Amount,Memo,Ref", "1", "2,gift", "3,gift,77")) == [1, 2, 3]


def test_a_footer_of_several_lines_is_one_bad_row():
    content = statement("Amount,Note", "1,a") + '"For information only.\nCall 0800 1234."\n'
    stream = read(content, skip_bad_rows=True)
    assert (values_of(stream, "amount"), stream.skipped.count) == ([1], 1)


def test_known_names_in_data_or_in_a_summary_make_no_header():
    rows = "2024-03-14,Shop,5.00,Debit,Card\n2024-03-15,Withdrawal,20.00,Debit,Card\n"
    assert amounts("Date,Text,Amount,Type,Method\n" + rows) == [5, 20]
    assert amounts(rows, columns={"event_time": "#1", "amount": "#3"}) == [5, 20]
    assert amounts("Deposits,Withdrawals,Currency\n0,5.00,USD\n\n" + statement("Amount,Text", "5,Shop")) == [5]


def test_a_step_beside_a_time_is_an_attribute():
    assert values_of(read(statement("Amount,step", "1,7")), "attributes") == [[("step", 7)]]

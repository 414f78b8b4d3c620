"""Kinds and outcomes as banks spell them, and columns of those names that mean something else."""

import pytest
from pydantic import ValidationError

from fraudstream_core.mapping.config import FieldMapping
from fraudstream_schemas.errors import BadFile
from tests.mapping.test_text_attributes import decoded, mapped, maps
from tests.support.files import read, values_of, with_column
from tests.support.rows import payment

A, D = "approved", "declined"


@pytest.mark.parametrize(
    ("field", "header", "cells", "mapping", "expected"),
    [
        ("kind", "kind", ["Sale", "PRE-AUTH", "Pre Authorization", "void", "Refund", ""], {}, None),
        ("kind", "txn_type", ["PURCHASE", "preauth", "fee"], {}, ["purchase", "preauthorisation", None]),
        ("kind", "kind", ["TXN_KIND_UNSPECIFIED", "TXN_KIND_REFUND"], {"columns": {"kind": "kind"}}, [None, "refund"]),
        ("kind", "mti", ["0100", "420"], {"columns": {"kind": "mti"}}, ["purchase", "reversal"]),
        ("kind", "type", ["RV", "sale"], {"values": {"kind": {"rv": "reversal"}}}, ["reversal", "purchase"]),
        ("outcome", "status", ["Settled", "DECLINED", "pending", "N/A"], {}, [A, D, None, None]),
        ("outcome", "is_declined", ["1", "false"], {}, [D, A]),
        ("outcome", "Approved", ["Y", "0"], {"columns": {"outcome": "Approved"}}, [A, D]),
        ("outcome", "Response Code", ["00", "0", "05", "N7"], {"columns": {"outcome": "response_code"}}, [A, A, D, D]),
        ("outcome", "response_code", ["00", "05"], {}, [None, None]),
        ("outcome", "status", ["1", "2", ""], {"values": {"outcome": {"1": A, "*": D}}}, [A, D, None]),
        ("outcome", "status", ["declined"], {"columns": {"outcome": ""}}, [None]),
        ("original_id", "Original Transaction ID", ["007", "NULL", "x" * 300], {}, ["007", None, None]),
    ],
)
def test_a_file_and_a_topic_read_the_banks_words_alike(field, header, cells, mapping, expected):
    expected = expected or ["purchase", "preauthorisation", "preauthorisation", "reversal", "refund", None]
    assert values_of(read(with_column(header, *cells), **mapping), field) == expected
    assert mapped([payment("t", **{header: cell}) for cell in cells], **mapping).batch[field].to_pylist() == expected


def test_a_column_with_other_values_is_only_an_attribute_and_the_doubt_is_told():
    stream = read(with_column("status", "declined", "won", "7"))
    assert values_of(stream, "outcome") == [None] * 3
    assert maps(stream.whole()) == [({}, {"status": "declined"}), ({}, {"status": "won"}), ({"status": 7}, {})]
    assert any("status 'won' is no outcome" in note and "--value outcome:" in note for note in stream.notes)
    paysim = read(with_column("type", "PAYMENT", "CASH_OUT", "TRANSFER"))
    assert (values_of(paysim, "kind"), paysim.notes) == ([None] * 3, [])


def test_an_unknown_value_in_a_named_column_is_refused():
    with pytest.raises(BadFile, match=r"row 3: mti 'x' is no kind that is known. Settle it with --value kind:VALUE="):
        read(with_column("mti", "0100", "x"), columns={"kind": "mti"})
    rows = mapped([payment("a", mti="x"), payment("b", mti="0400"), payment("c")], columns={"kind": "mti"})
    assert [each.position for each in rows.rejections] == [0]
    assert rows.batch["kind"].to_pylist() == ["reversal", None]
    with pytest.raises(ValidationError, match="'undo' is no kind; write one of purchase"):
        FieldMapping(values={"kind": {"RV": "undo"}})


def test_a_positive_refund_under_a_vague_name_needs_a_word_from_the_user():
    content = with_column("Type", "Sale", "Refund")
    with pytest.raises(BadFile, match="--column kind=Type"):
        read(content)
    assert values_of(read(content, columns={"kind": "Type"}), "kind") == ["purchase", "refund"]
    assert values_of(read(content, columns={"debit_credit": ""}), "kind") == [None, None]
    assert values_of(read(content, columns={"debit_credit": "Type"}), "amount") == [5, -5]


def test_without_a_mapping_an_unknown_kind_is_kept_as_text():
    batch = decoded(
        [payment("a", kind="Pre-Auth", outcome="DECLINED", original_id=7), payment("b", kind="debit")]
    ).batch
    assert batch.select(["kind", "outcome", "original_id", "texts"]).to_pydict() == {
        "kind": ["preauthorisation", None],
        "outcome": [D, None],
        "original_id": ["7", None],
        "texts": [None, [("kind", "debit")]],
    }


@pytest.mark.parametrize(("cells", "labels"), [(["Yes", "No"], [True, False]), (["12.50", "0"], [None, None])])
def test_a_column_of_chargebacks_is_the_label_only_if_it_says_yes_or_no(cells, labels):
    assert values_of(read(with_column("CBK", *cells)), "is_fraud") == labels

"""Card numbers become tokens, and nothing else does."""

import base64
import gzip
import json
import re
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from fraudstream.cli.commands import files
from fraudstream_core.pan.card_key import CardPolicy
from fraudstream_core.pan.masking import masked, masked_record
from fraudstream_core.pan.tokens import CardTokens
from fraudstream_retrainer.store.tokenise import ArchiveTokeniser
from fraudstream_schemas.errors import BadFile, BadSetting
from fraudstream_scorer.rules.card_numbers import redacted_condition, tokenised_condition
from fraudstream_scorer.rules.syntax import BadRule
from tests.support.card_numbers import (
    AMEX,
    FORMS,
    KEY,
    MASTERCARD,
    PUBLIC_NUMBERS,
    SECRET_NAMES,
    VISA,
    found_in,
    grouped,
    is_valid,
    with_check_digit,
)
from tests.support.detector import cli
from tests.support.files import read, rows_of
from tests.support.rows import batch_of, payment

TOKENS = CardTokens(CardPolicy(key=KEY), Path())
DIGITS = st.text("0123456789", min_size=9, max_size=21)


def sealed(*payments):
    return TOKENS.tokenise(batch_of(payments)).to_pylist()


@given(st.lists(DIGITS | DIGITS.map(with_check_digit) | st.text() | st.none()), st.integers(0, 2))
def test_only_ids_with_a_valid_number_of_12_to_19_digits_change(ids, start):
    tokens = TOKENS.cards(pa.array(ids, pa.string())[start:])
    for before, after in zip(ids[start:], tokens.to_pylist(), strict=True):
        if before and re.fullmatch(r"[0-9]{12,19}", before) and is_valid(before):
            assert re.fullmatch(rf"tok_[a-z]{{32}}_{before[-4:]}", after)
            assert TOKENS.partition_keys([after]) == [before]
        elif after != before:
            # A longer id that has a number within it.
            assert any(number in before for number in re.findall(r"\d{12,}", TOKENS.partition_keys([after])[0]))
    assert TOKENS.cards(tokens) is tokens


def test_every_spelling_of_a_card_has_one_token_and_leading_zeros_make_another_card():
    spellings = [
        VISA,
        f" {VISA}\r",
        f"'{VISA}",
        *(grouped(VISA, gap) for gap in (" ", "-", " - ", "\xa0", "\u2013", ".", "_")),
    ]
    spellings += [f"{VISA}FFF", f"{VISA}=2812101", f";{VISA}=28121017370000?", f"{VISA}D2812101737F", f"{VISA}f"]
    spellings += [f"%B{VISA}^DOE/JANE^2812101737?", f"{VISA[:6]}.{VISA[6:]}"]
    assert len(set(map(TOKENS.card, spellings))) == 1
    assert TOKENS.card(f"0{VISA}") != TOKENS.card(VISA)


def test_a_token_never_changes_and_depends_on_the_key():
    other = CardTokens(CardPolicy(key=KEY.upper()), Path())
    assert TOKENS.card(VISA) == "tok_khrndrrdhtdgfthdtdvgrrtcffktpgkh_1881" != other.card(VISA)
    assert other.partition_keys([TOKENS.card(VISA)]) == [TOKENS.card(VISA)]


def test_the_cards_own_number_leaves_every_field_and_its_label_still_finds_it():
    ids = [f"{VISA}-001", f"tx{VISA}002", f"{grouped(VISA, '.')}/3", VISA, f"x{VISA}" * 15]
    fields = {"merchant_id": VISA, "device_id": grouped(VISA), "attributes": {"pan": int(VISA), VISA: 1, "n": None}}
    rows = sealed(*(payment(name, card=grouped(VISA, "-"), **fields) for name in ids))
    assert not found_in(repr(rows).encode(), [VISA])
    names = [row["transaction_id"] for row in rows]
    assert len(set(names)) == len(ids) and max(map(len, names)) <= 256
    assert TOKENS.label_ids(pa.array(ids + names)).to_pylist() == names + names
    assert [value for _, value in rows[0]["attributes"]] == [pytest.approx(int(VISA), rel=1e-7), 1, None]


@pytest.mark.parametrize("form", ["{}-01", "{}/01", "{}#002", "{}|2", "visa:{}", "07:{}", "{}.0"])
@pytest.mark.parametrize("number", [VISA, AMEX])
def test_a_sequence_number_stays_beside_the_token_and_the_card_keeps_its_partition(form, number):
    card = form.format(number)
    assert TOKENS.card(card) == form.format(TOKENS.card(number)) == TOKENS.card(TOKENS.card(card))
    assert TOKENS.partition_keys([TOKENS.card(card)]) == [card]


def test_other_digits_beside_a_cards_number_are_hidden_and_still_tell_cards_apart():
    ids = [
        f"{VISA}|12/28|737",
        f"{VISA}|12/29|737",
        f"{VISA}/737",
        f"737/{VISA}",
        f"{VISA},{AMEX}",
        f"{VISA}{'x' * 240}",
    ]
    cards = TOKENS.cards(pa.array(["c-1", None, *ids]))
    assert len(set(cards)) == len(cards) and TOKENS.cards(cards) is cards
    assert all(re.fullmatch(rf"{TOKENS.card(VISA)}_ref_[a-z]{{32}}", card) for card in cards[2:].to_pylist())


@pytest.mark.parametrize("card", [VISA, "c-1", None])
@pytest.mark.parametrize("form", FORMS)
def test_any_cards_number_leaves_every_field_and_what_names_it_still_meets_it(card, form):
    texts = [form(number) for number in PUBLIC_NUMBERS if number != VISA]
    fields = ("merchant_id", "device_id", "category", "channel", "country", "currency")
    rows = sealed(*(payment(text, card=card, attributes={text: 1}, **dict.fromkeys(fields, text)) for text in texts))
    assert not found_in(repr(rows).encode(), PUBLIC_NUMBERS) and "DOE" not in rows[0]["merchant_id"]
    for field in ("transaction_id", "merchant_id", "device_id"):
        stored = [row[field] for row in rows]
        assert len(set(stored)) == len(texts) and TOKENS.tokenise_column(field, pa.array(texts)).to_pylist() == stored
    ids = pa.array([row["transaction_id"] for row in rows])
    assert TOKENS.label_ids(pa.array(texts)) == TOKENS.label_ids(ids)
    assert all(name in TOKENS.stored_ids(text) for name, text in zip(ids.to_pylist(), texts, strict=True))
    assert " " in texts[0] or TOKENS.decrypt_ids(ids).to_pylist() == texts
    batch = TOKENS.tokenise(batch_of(payment(text, card=card, **dict.fromkeys(fields, text)) for text in texts))
    assert TOKENS.tokenise(batch) is batch


def test_an_id_that_another_key_encrypted_or_that_only_begins_like_ours_stays():
    ids = pa.array([CardTokens(CardPolicy(key=KEY.upper()), Path()).text("transaction_id", VISA), "enc_1", "enc_bb"])
    assert TOKENS.decrypt_ids(ids) == ids


def test_ids_that_no_scheme_could_issue_stay_and_need_no_key():
    texts = [
        with_check_digit(digits) for digits in ("35693803564380", "202603011200001", "177245280000", "1" + "0" * 17)
    ]
    texts += [f"202603011230450000{micros:02}" for micros in range(10)]
    texts += [f"to {VISA[:-1]}2", f"c0ffee{VISA}0badc0ffee", f"tx_abcd{VISA[:4]}-{grouped(VISA[4:], '-')}-badc0ffee000"]
    batch = batch_of([payment(text, merchant_id=text, device_id=text, category=text) for text in texts])
    tokens = CardTokens(CardPolicy(), Path("home"))
    assert tokens.tokenise(batch) is batch
    assert tokens.text("category", f"to {VISA}=2812101737") == "to ************1881" and not Path("home").exists()


def test_a_rule_is_kept_with_what_payments_carry():
    condition = f'device_id == "{AMEX}" or card_id in ["{grouped(VISA)}", "c-1"] or not "{MASTERCARD}" != card_id'
    expected = condition.replace(grouped(VISA), TOKENS.card(VISA)).replace(MASTERCARD, TOKENS.card(MASTERCARD))
    (row,) = sealed(payment("a", device_id=AMEX))
    assert tokenised_condition(condition, TOKENS.text) == expected.replace(AMEX, row["device_id"])
    for refused in ("attributes.cvv2 == 737", "attributes.`auth.pin` is missing", f"attributes.n == {VISA}"):
        with pytest.raises(BadRule, match=r"secret|only in quotes"):
            tokenised_condition(refused, TOKENS.text)
    assert (
        redacted_condition("attributes.cvn in [737] or amount > 5", TOKENS.text)
        == "attributes.cvn in [0] or amount > 5"
    )


@pytest.mark.parametrize("tokenise", [True, False])
def test_security_codes_and_pins_are_dropped_and_their_results_stay(tokenise):
    results = "cvv_match cvv2Result pin_verified cvc_check has_pin chip_and_pin cvv_entered checks.cvc shopping spin"
    results += " is_magstripe magstripe entry_mode_pin cvm_online_pin chip_pin missing_cvv requires_pin"
    others = "cvv_result_code days_since_pin_change acid pin_entry_mode n_failed_cvv days_since_pin shipping.pin_code"
    kept = dict.fromkeys(results.split(), 1) | dict.fromkeys(others.split(), 365)
    tokens, names = CardTokens(CardPolicy(key=KEY, tokenise=tokenise), Path()), [*SECRET_NAMES, "pin_entered"]
    names += ["pin_code", "secCode", "cv_number", "cvv[0]", "4dbc", "rawpin", "pin_confirmation", "magstripe_data"]
    alike = [payment(name, attributes=kept | {"cvv": 1}) for name in "ab"]
    unlike = [payment("none"), *(payment(name, attributes={name: 737} | kept) for name in names)]
    for payments in (alike, unlike):
        rows = tokens.tokenise(batch_of(payments)).to_pylist()
        assert [dict(row["attributes"] or {}) for row in rows] == [
            kept if "attributes" in each else {} for each in payments
        ]


@pytest.mark.parametrize("policy", [{"key": "short"}, {"key": ""}, {"key_file": "missing"}])
def test_a_key_that_is_weak_or_missing_is_refused(policy):
    with pytest.raises(BadSetting, match="card key"):
        CardTokens(CardPolicy(**policy), Path()).card(VISA)


def test_a_bank_can_say_that_its_ids_are_tokens():
    batch = batch_of([payment("a", card=VISA)])
    assert CardTokens(CardPolicy(tokenise=False), Path()).tokenise(batch) is batch


@pytest.mark.parametrize(
    "record",
    [
        *(f'{{"card_id": {form}, "amount"'.encode() for form in (VISA, f"{VISA}.0", f"{VISA[0]}.{VISA[1:]}e15")),
        *(f"pan={grouped(VISA, gap)}&".encode() for gap in (" ", "-", ".", "_", "+", "%20", "\\u00a0", "\xa0", "\n")),
        f'{{"card_id": "{VISA[:-1]}'.encode(),
        f";{VISA}=25121010000012300000?".encode(),
        f"0200{VISA}000000001000".encode(),
        f"12.{VISA}".encode(),
        "".join(f"\\u003{digit}" for digit in VISA).encode(),
        VISA.encode().hex().encode(),
    ],
)
def test_a_broken_record_keeps_no_more_than_four_digits_together(record):
    kept = masked_record(record)
    assert b"************" in kept and len(re.findall(rb"\d", kept)) <= 6


@pytest.mark.parametrize(
    "packed", [VISA.encode(), b"x" + VISA.encode(), b"\x5a\x08" + bytes.fromhex(VISA), int(VISA).to_bytes(7)]
)
def test_base64_that_holds_a_number_is_masked(packed):
    assert masked_record(b'{"emv": "%s"}' % base64.b64encode(packed).rstrip(b"=")) == b'{"emv": "************"}'


@pytest.mark.parametrize(
    "record", [bytes.fromhex(VISA), VISA.encode("utf-16-le"), VISA.encode("cp500"), gzip.compress(b"", mtime=0)]
)
def test_a_record_that_is_not_text_is_withheld(record):
    assert masked_record(record) is None


@pytest.mark.parametrize(
    "field",
    [*(f'"{name}" : 737' for name in SECRET_NAMES), "pin=7373", '"PIN_BLOCK": "73AB73CD"', '"cvv": {"value": "737"}'],
)
def test_a_broken_record_keeps_no_secret_of_its_card(field):
    kept = masked_record(f'{{"shopping": 5, {field}, "cvv_result": "M"'.encode())
    assert b"73" not in kept and kept.startswith(b'{"shopping": 5, ') and kept.endswith(b'"cvv_result": "M"')


def test_what_is_no_card_number_stays_readable():
    record = json.dumps(payment("t-1", merchant_id="m", attributes={"V1": -1.3598071336738})).encode()
    assert masked_record(record) == record
    words = "Model 20260228-12345678 scored 0.4123456789012345 at 1772452800001, 2026-03-01 12:00"
    assert masked(f"{words}: {VISA}, {grouped(VISA)} 2") == f"{words}: ************1881, ************8812"


@pytest.mark.parametrize("form", FORMS)
def test_a_note_keeps_no_number_and_no_code(form):
    note = masked(f"She read {form(VISA)}, then {form(AMEX)}, CVV 737, her PIN is 7373, security code: 737. Paid 737.")
    assert not found_in(note.encode(), [VISA, AMEX]) and note.count("737") == 1 and "2812" not in note


@pytest.mark.parametrize("gap", ["  ", "|", "*", "\u3000"])
def test_a_note_keeps_no_number_in_unusual_groups_and_no_code_after_its_expiry(gap):
    for number in (VISA, "2223003122003222"):
        assert masked(f"{grouped(number, gap)}; 12/28 737, paid 737") == f"{12 * '*'}{number[-4:]}; 12/28 ***, paid 737"


def test_an_id_with_a_space_and_a_long_reference_comes_back_as_it_was_sent():
    sent = pa.array([f"POS 7410{VISA}001"])
    stored = TOKENS.tokenise_column("transaction_id", sent)
    assert VISA not in stored[0].as_py() and TOKENS.decrypt_ids(stored) == sent


def test_a_label_keeps_no_number_though_it_comes_before_any_payment():
    labels = pa.record_batch({"transaction_id": [VISA, "1772452800001"], "source": [f"by {AMEX}", None]})
    kept = ArchiveTokeniser(CardTokens(CardPolicy(), Path("home"))).labels(labels).to_pylist()
    assert not found_in(repr(kept).encode(), [VISA, AMEX]) and kept[1] == labels.to_pylist()[1]


@pytest.mark.parametrize("by_chance", [True, False])
def test_features_have_the_files_own_ids_unless_those_are_card_numbers(by_chance):
    ids = [str(int(VISA) + step) for step in range(30)] if by_chance else PUBLIC_NUMBERS
    Path("f.csv").write_text("id,time,amount,card\n" + "".join(f"{name},2024-01-01 10:00,5,c-1\n" for name in ids))
    assert CliRunner().invoke(files.app, ["features", "f.csv", "--out", "out.parquet"]).exit_code == 0
    written = set(pq.read_table("out.parquet")["transaction_id"].to_pylist())
    assert len(written) == len(ids) and written & set(ids) == (set(ids) if by_chance else set())


def test_a_file_gives_tokens_and_no_number_in_its_ids_attributes_or_messages():
    lines = [f"2024-01-01T00:00:00Z,5,{card},{VISA}" for card in (VISA, grouped(VISA))]
    stream = read("\n".join(["event_time,amount,pan,Karte", *lines, f"{VISA},{VISA},,"]), skip_bad_rows=True)
    rows = rows_of(stream)
    assert rows[0]["card_id"] == rows[1]["card_id"] and rows[0]["card_id"].endswith("_1881")
    assert stream.skipped.reasons and not found_in(repr((rows, stream.skipped.reasons, stream.notes)).encode(), [VISA])
    with pytest.raises(BadFile, match="no header") as refusal:
        read("\n".join(lines))
    assert not found_in(str(refusal.value).encode(), [VISA])


def test_one_command_gives_the_token_that_files_get():
    Path("f.csv").write_text(f"id,time,amount,card\n{VISA}-1,2024-01-01 10:00,5,{VISA}\n")
    assert cli("features", "f.csv", "--out", "out.csv").returncode == 0
    tokens = CardTokens(CardPolicy(), Path(".fraudstream"))
    assert cli("token", *grouped(VISA).split()).stdout == tokens.card(VISA) + "\n"
    assert cli("token", "--transaction-id", f"{VISA}-1").stdout.strip() in Path("out.csv").read_text().split('"')
    mistyped = cli("token", VISA[:-1] + "2")
    assert (mistyped.returncode, VISA[:-1] in mistyped.stderr) == (1, False)

"""Card numbers become tokens, and nothing else does."""

import base64
import gzip
import json
import re
from pathlib import Path

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fraudstream_schemas.card_key import CardPolicy
from fraudstream_schemas.errors import BadFile, BadSetting
from fraudstream_schemas.masking import masked, masked_record
from fraudstream_schemas.tokens import CardTokens
from fraudstream_scorer.rule_cards import with_tokens
from tests.support.detector import cli
from tests.support.files import read, rows_of
from tests.support.numbers import AMEX, KEY, MASTERCARD, VISA, found_in, grouped, is_valid, with_check_digit
from tests.support.rows import batch_of, payment

TOKENS = CardTokens(CardPolicy(key=KEY), Path())
DIGITS = st.text("0123456789", min_size=9, max_size=21)


def sealed(*payments):
    return TOKENS.rows(batch_of(payments)).to_pylist()


@given(st.lists(DIGITS | DIGITS.map(with_check_digit) | st.text() | st.none()), st.integers(0, 2))
def test_exactly_the_valid_numbers_of_12_to_19_digits_change(ids, start):
    tokens = TOKENS.cards(pa.array(ids, pa.string())[start:])
    for before, after in zip(ids[start:], tokens.to_pylist(), strict=True):
        if before and re.fullmatch(r"[0-9]{12,19}", before) and is_valid(before):
            assert re.fullmatch(rf"tok_[a-z]{{32}}_{before[-4:]}", after)
            assert TOKENS.partition_keys([after]) == [before]
        else:
            assert after == before
    assert TOKENS.cards(tokens) is tokens


def test_every_spelling_of_a_card_has_one_token_and_leading_zeros_make_another_card():
    spellings = [VISA, f" {VISA}\r", f"'{VISA}", *(grouped(VISA, gap) for gap in (" ", "-", " - ", "\xa0", "\u2013"))]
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


def test_other_ids_that_pass_the_check_by_chance_stay():
    imei, chance = with_check_digit("35693803564380"), with_check_digit("470000000000123")
    payments = [payment(chance, card=card, device_id=imei, merchant_id=MASTERCARD) for card in (VISA, "c-1", None)]
    assert {(row["transaction_id"], row["device_id"], row["merchant_id"]) for row in sealed(*payments)} == {
        (chance, imei, MASTERCARD)
    }
    condition = f'device_id == "{imei}" or card_id in ["{grouped(VISA)}", "c-1"] or not "{AMEX}" != card_id'
    expected = condition.replace(grouped(VISA), TOKENS.card(VISA)).replace(AMEX, TOKENS.card(AMEX))
    assert with_tokens(condition, TOKENS.card) == expected


@pytest.mark.parametrize("card", [VISA, "c-1", None])
@pytest.mark.parametrize("other", [MASTERCARD, grouped(MASTERCARD), grouped(MASTERCARD, " - "), "3782 822463 10005"])
def test_any_cards_number_leaves_words_and_the_fields_that_hold_no_ids(card, other):
    words = {"merchant_id": f"P2P 12 {other} 07/29", "device_id": f"nº {other}", "category": other}
    (row,) = sealed(payment(f"to {other}", card=card, attributes={f"x{other}": 1}, **words))
    assert not found_in(repr(row).encode(), [MASTERCARD, AMEX])
    assert row["category"] == f"************{other[-4:]}"
    assert TOKENS.label_ids(pa.array([f"to {other}"])).to_pylist() == [row["transaction_id"]]
    assert sealed(row | {"event_time": payment("")["event_time"], "attributes": dict(row["attributes"])}) == [row]


def test_words_with_other_long_numbers_stay_and_a_masked_merchant_needs_no_key():
    stamp, imei = with_check_digit("202603011200001"), with_check_digit("86693803564380")
    texts = [f"{stamp} ATM", f"IMEI {imei}", f"to {VISA[:-1]}2", f"to {VISA}ab", f"{VISA[:6]} {VISA[6:]}"]
    batch = batch_of([payment(text, merchant_id=text, category=text) for text in texts])
    assert TOKENS.rows(batch) is batch
    rows = CardTokens(CardPolicy(), Path("home")).rows(batch_of([payment("a", merchant_id=f"to {VISA}")]))
    assert rows["merchant_id"].to_pylist() == ["to ************1881"] and not Path("home").exists()


def test_the_key_is_made_by_the_first_number_and_only_its_owner_can_read_it():
    tokens, batch = CardTokens(CardPolicy(), Path("home")), batch_of([payment(VISA)])
    assert tokens.rows(batch) is batch and tokens.sought(VISA) == "************1881" and not Path("home").exists()
    token = tokens.card(VISA)
    assert [(path.name, path.stat().st_mode & 0o777) for path in Path("home").iterdir()] == [("card.key", 0o600)]
    elsewhere = CardPolicy(key=Path("home/card.key").read_text()), CardPolicy(key_file="home/card.key")
    assert {CardTokens(policy, Path("other")).card(VISA) for policy in elsewhere} == {token}


@pytest.mark.parametrize("policy", [{"key": "short"}, {"key": ""}, {"key_file": "missing"}])
def test_a_key_that_is_weak_or_missing_is_refused(policy):
    with pytest.raises(BadSetting, match="card key"):
        CardTokens(CardPolicy(**policy), Path()).card(VISA)


def test_a_bank_can_say_that_its_ids_are_tokens():
    batch = batch_of([payment("a", card=VISA)])
    assert CardTokens(CardPolicy(tokenise=False), Path()).rows(batch) is batch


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


@pytest.mark.parametrize("packed", [VISA.encode(), b"x" + VISA.encode(), b"\x5a\x08" + bytes.fromhex(VISA)])
def test_base64_that_holds_a_number_is_masked(packed):
    assert masked_record(b'{"emv": "%s"}' % base64.b64encode(packed).rstrip(b"=")) == b'{"emv": "************"}'


@pytest.mark.parametrize(
    "record", [bytes.fromhex(VISA), VISA.encode("utf-16-le"), VISA.encode("cp500"), gzip.compress(b"")]
)
def test_a_record_that_is_not_text_is_withheld(record):
    assert masked_record(record) is None


@pytest.mark.parametrize("field", ['"cvv2": "737"', '"cardCvc":737', "pin=7373", '"PIN_BLOCK": "73AB73CD73EF7373"'])
def test_a_broken_record_keeps_no_secret_of_its_card(field):
    kept = masked_record(f'{{"shopping": 5, {field}, "cvv_result": "M"'.encode())
    assert b"73" not in kept and kept.startswith(b'{"shopping": 5, ') and kept.endswith(b'"cvv_result": "M"')


def test_what_is_no_card_number_stays_readable():
    record = json.dumps(payment("t-1", merchant_id="m", attributes={"V1": -1.3598071336738})).encode()
    assert masked_record(record) == record
    words = "Model 20260228-12345678 at 1772452800001, 2026-03-01 12:00"
    assert masked(f"{words}: {VISA}, {grouped(VISA)} 2") == f"{words}: ************1881, ************8812"


def test_a_file_gives_tokens_and_no_number_in_its_ids_attributes_or_messages():
    lines = [f"2024-01-01T00:00:00Z,5,{card},{VISA}" for card in (VISA, grouped(VISA))]
    stream = read("\n".join(["event_time,amount,pan,Karte", *lines, f"{VISA},{VISA},,"]), skip_bad_rows=True)
    rows = rows_of(stream)
    assert rows[0]["card_id"] == rows[1]["card_id"] and rows[0]["card_id"].endswith("_1881")
    assert stream.set_aside[:] and not found_in(repr((rows, stream.set_aside[:], stream.notes)).encode(), [VISA])
    with pytest.raises(BadFile, match=r"\*1881") as refusal:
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

"""What tokenising takes out of text attributes, and the issuer prefix that it leaves."""

from base64 import b64encode
from pathlib import Path

import pytest

from fraudstream_core.pan.card_key import CardPolicy
from fraudstream_core.pan.masking import masked_record
from fraudstream_core.pan.tokens import CardTokens
from tests.support.rows import batch_of, payment

VISA, AMEX, OTHER = "4012888888881881", "378282246310005", "5105105105105100"
TOKENS, KEEPING = (CardTokens(CardPolicy(key=32 * "k", tokenise=each), Path()) for each in (True, False))


def stored(tokens=TOKENS, **fields):
    once = tokens.tokenise(batch_of([payment("plain"), payment("t", **fields)])[1:])
    assert tokens.tokenise(once) is once
    return once.to_pylist()[0]


@pytest.mark.parametrize(
    ("fields", "prefix"),
    [
        ({"card": VISA}, "401288"),
        ({"card": "3782 822463 10005"}, "378282"),
        ({"card": f";{VISA}=2812101?"}, "401288"),
        ({"card": f"{VISA}-01"}, "401288"),
        ({"card": "536518******2108"}, "536518"),
        ({"card": "5365 18xx xxxx 2108"}, "536518"),
        ({"card": "53651812••••2108"}, "536518"),
        ({"card": "5365********2108"}, None),
        ({"card": "************2108"}, None),
        ({"card": "4012888888881882"}, None),
        ({"card": None}, None),
        ({"card": VISA, "bin": "555555"}, "555555"),
        ({"card": VISA, "attributes": {"BIN": 555555}}, "555555"),
        ({"card": VISA, "bin": "4012 8888"}, "40128888"),
        ({"card": VISA, "bin": "40128888888"}, "40128888"),
        ({"card": AMEX, "bin": "37828224"}, "378282"),
        ({"card": "378282*****0005", "bin": "37828224"}, "378282"),
        ({"card": VISA, "bin": "A-3"}, "401288"),
        ({"bin": OTHER}, "510510"),
        ({"bin": "510510******5100"}, "510510"),
        ({"bin": f"pan {OTHER}"}, None),
    ],
)
def test_the_issuer_prefix_is_the_banks_or_the_cards_and_no_longer_than_is_allowed(fields, prefix):
    assert stored(**fields)["bin"] == prefix


def test_each_row_of_a_mixed_batch_gets_its_own_prefix_a_token_too():
    cards = [VISA, "c-1", "536518******2108", None, TOKENS.card(OTHER), "tok_1", f"x:{AMEX}"]
    batch = TOKENS.tokenise(batch_of(payment(at, card=card) for at, card in enumerate(cards)))
    assert batch["bin"].to_pylist() == ["401288", None, "536518", None, "510510", None, "378282"]


def test_a_token_sent_with_a_long_prefix_gets_what_its_number_allows():
    assert stored(card=TOKENS.card(AMEX), bin="37828224")["bin"] == "378282"
    assert stored(card=TOKENS.card(VISA), bin="40128888")["bin"] == "40128888"


def test_ids_that_are_said_to_be_tokens_give_no_prefix_unless_masked():
    assert [stored(KEEPING, card=card)["bin"] for card in (VISA, "536518******2108")] == [None, "536518"]


@pytest.mark.parametrize("text", [OTHER, "paid with 5105 1051 0510 5100 12/28 737", f"{OTHER}|1228|737", "9" + VISA])
def test_a_text_with_a_card_number_is_hashed_whole_as_a_rule_would_name_it(text):
    ((_, value),) = stored(card=VISA, texts={"note": text})["texts"]
    assert value.startswith("ref_") and not any(map(str.isdigit, value))
    assert text == "9" + VISA or TOKENS.text("attributes.note", text) == value


@pytest.mark.parametrize("tokens", [TOKENS, KEEPING])
def test_security_codes_and_tracks_never_pass(tokens):
    kept = {"cvv_match": "M", "has_pin": "yes", "email": "cv123@b.example", "imei": "490154203237518"}
    dropped = {"cvv2": "737", "auth.pin": "abcd", "cvv_entered": "737", "a": f";{VISA}=2812101?"}
    dropped |= {"b": f"%B{VISA}^DOE/JANE^2812101?", "c": f"{VISA}D2812101000F"}
    dropped |= {"iccData": f"5A08{VISA}", "DE52": "0412AC89ABCDEF67", "d": b64encode(f"x{AMEX}".encode()).decode()}
    texts = kept | dropped | {"note": "her CVV is 737.", "body": '{"pin": "1234"}'}
    masked = {"note": "her CVV is ***.", "body": '{"pin": "************"}'}
    assert dict(stored(tokens, texts=texts)["texts"]) == kept | masked
    assert tokens.text("attributes.note", texts["note"]) == masked["note"]


def test_a_dead_letter_loses_a_security_code_in_prose():
    assert b"737" not in masked_record(f'{{"a": "her CVV is 737", "b": "{VISA} 12/28 737"}}'.encode())


def test_a_number_in_a_texts_name_is_masked():
    assert stored(texts={OTHER: "a"})["texts"] == [("************5100", "a")]


@pytest.mark.parametrize("original", ["t-1", f"{OTHER}-77", f"{VISA}-77"])
def test_a_reversal_names_its_payment_as_that_is_stored(original):
    batch = TOKENS.tokenise(batch_of([payment(original, card=VISA), payment("r", card=VISA, original_id=original)]))
    assert batch["original_id"][1] == batch["transaction_id"][0]

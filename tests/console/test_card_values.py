"""Card numbers typed into the console's boxes, and sent to its API."""

import html
import json
import re

import pyarrow as pa
import pytest
from sqlalchemy import insert

from fraudstream.console.auth.roles import Role
from fraudstream.console.card_values import checked_condition, stored_values
from fraudstream.console.db import tables
from fraudstream.console.errors import RequestError
from fraudstream.console.gateway import _digest
from fraudstream_core.pan.card_key import CardPolicy
from fraudstream_core.pan.tokens import CardTokens
from fraudstream_schemas.codecs.json import to_structs
from fraudstream_schemas.events import Transaction
from fraudstream_schemas.time import wall_clock_ms
from fraudstream_scorer.rules.lists import ENTRIES, ValueList
from fraudstream_scorer.rules.store import RuleSet
from tests.console.support import alert, file
from tests.support.card_numbers import (
    AMEX,
    KEY,
    MASTERCARD,
    VISA,
    everything_on,
    everything_under,
    grouped,
    leaks,
    with_check_digit,
)
from tests.support.detector import eventually
from tests.support.rows import batch_of, payment

DECISIONS_URL = "/v1/decisions?deadline_ms=60000"
MISTYPED, IMEI = "4111111111111112", with_check_digit("35693803564380")


@pytest.fixture
def tokens(tmp_path):
    return CardTokens(CardPolicy(key=KEY), tmp_path)


def listed(field, values, tokens, not_card_numbers=False):
    return stored_values(field, pa.array(values), tokens, not_card_numbers, "Line {}").to_pylist()


@pytest.mark.parametrize(
    ("field", "line", "fault"),
    [
        *(("card_id", f"{VISA}{gap}{MASTERCARD}", "and more") for gap in (" ", ",", "\t", ";", "/")),
        *(("card_id", form.format(VISA), "and more") for form in ("{}\tA Holder", "A Holder,{}", "{} 12/29 737")),
        ("merchant_id", f"{VISA}\tA Holder", "and more"),
        *(("card_id", line, "check digit") for line in (MISTYPED, grouped(MISTYPED), f"{MISTYPED}\tA Holder")),
        ("card_id", VISA[:2] + VISA[3:], "check digit"),
        ("merchant_id", grouped(MISTYPED, "-"), "check digit"),
        ("country", VISA, "holds a card's number"),
        ("card_id", "************1881", "masked"),
        ("card_id", "4.01289E+15", "spreadsheet"),
    ],
)
def test_a_line_that_would_block_nothing_is_refused_by_its_number(tokens, field, line, fault):
    with pytest.raises(RequestError, match=f"^Line 3 .*{fault}"):
        listed(field, ["c-1", "", line], tokens)
    with pytest.raises(RequestError, match=fault):
        checked_condition(f'amount > 1 and {field} in ["c-1", "{line}"]', tokens, not_card_numbers=False)


@pytest.mark.parametrize("field", ["card_id", "merchant_id", "device_id"])
def test_a_listed_value_is_the_one_that_its_payments_carry(tokens, field):
    numbers = [VISA, grouped(VISA), grouped(VISA, "."), f"{VISA}-01", f"{VISA}=2812101", f"{VISA}FFF", f"card-{VISA}"]
    values = [*numbers, IMEI, "c-1", "12345678-4012-8888-8888-123456789012", "20260301123456"]
    payments = [payment(number) | {field: value} for number, value in enumerate(values)]
    assert listed(field, values, tokens) == tokens.tokenise(batch_of(payments))[field].to_pylist()
    assert leaks([("list", repr(listed(field, values, tokens)).encode())], [VISA]) == {}
    assert listed(field, [MISTYPED], tokens, not_card_numbers=True) == [MISTYPED]


def test_blocking_a_number_blocks_each_card_that_bears_it_and_allowing_one_allows_no_other(tokens):
    cards = [VISA, f"{VISA}-01", f"{VISA}/02", f"{MASTERCARD}-01", f"{MASTERCARD}-02", None, f"visa:{VISA}"]
    batch = tokens.tokenise(batch_of([payment(number, card=card) for number, card in enumerate(cards)]))
    for name, expected in (("block", [1, 1, 1, 1, 0, 0, 1]), ("allow", [1, 0, 0, 1, 0, 0, 0])):
        entries = [{"list": name, "field": "card_id", "value": tokens.card(card)} for card in (VISA, cards[3])]
        assert (
            ValueList(pa.RecordBatch.from_pylist(entries, ENTRIES), name, "card_id").matches(batch).tolist() == expected
        )


def test_no_box_address_or_request_leaves_a_number_anywhere(site):
    detector, admin, shown = site.detector, site.client(Role.admin), []
    detector.start("aggregator", "scorer")

    def post(address, status=200, **form):
        response = admin.post(address, data=form, follow_redirects=True)
        assert response.status_code == status, response.text
        shown.append((address, f"{response.url} {response.text}".encode()))
        return html.unescape(response.text)

    def decide(request, status=200):
        response = admin.post(DECISIONS_URL, json=request)
        assert response.status_code == status, response.text
        return response.json()

    block = {"list": "block", "field": "card_id"}
    assert "Line 3 holds" in post("/lists", 422, **block, values=f"\n{AMEX}\n{VISA}\tA Holder", note=VISA)
    assert "tick Not card numbers" in post("/lists", 422, **block, values=MISTYPED)
    post("/lists", 422, **block, values="c-1", lasting=VISA)
    post("/lists", **block, values=VISA, note=f"{grouped(VISA, '.')} cvv 737")
    post("/lists", **block | {"field": "merchant_id"}, values=MASTERCARD)
    post("/lists/remove", 404, field="card_id", value=MISTYPED)
    rule = {"name": "watch", "action": "review", "mode": "live"}
    for condition in (f"amount == {VISA}", f'card_id == "{MISTYPED}"', f'card_id = = "{VISA}"', "attributes.cvv2 == 7"):
        for address in ("/rules/preview", "/rules"):
            post(address, 422, **rule, condition=condition, editing=VISA)
    post("/rules", 422, **rule | {"name": MISTYPED}, condition="amount > 1")
    post("/rules", **rule, condition=f'device_id == "{AMEX}"')
    with pytest.raises(RequestError, match="card's number"):
        site.accounts.add(VISA, Role.analyst, "test")

    tries = (payment(f"try-{number}", device_id=AMEX, attributes={"cvv2": 737}) for number in range(10_000))
    eventually(lambda: decide(next(tries))["decided_by"] == "rule:watch")
    requests = [payment(f"card-{number}", card=VISA + end) for number, end in enumerate(["-01", "=2812101", "FFF"])]
    requests.append(numbered := payment(AMEX, card="c-2", merchant_id=MASTERCARD, attributes={"onlinePin": 7391}))
    answers = list(map(decide, requests))
    assert [(each["transaction_id"], each["decided_by"]) for each in answers] == [
        (each["transaction_id"], "list:block") for each in requests
    ]
    shown.append(("conflict", json.dumps([answers[:3], decide(numbered | {"amount": 1}, 409)]).encode()))

    label = eventually(
        lambda: (got := admin.post(f"/v1/alerts/{AMEX}/verdict", json={"is_fraud": True})).is_success and got
    )
    (filed,) = admin.get("/v1/alerts?card_id=c-2").json()["alerts"]
    assert (filed["transaction_id"], filed["is_fraud"]) == (label.json()["transaction_id"], True)
    case = f"/cases/{filed['case_id']}"
    post(f"{case}/notes", note=f"Read out as {grouped(VISA, '.')} and {MISTYPED}, PIN: 7391")
    assert [case in post("/", q=words, view="closed") for words in (AMEX, MASTERCARD, MISTYPED)] == [True, True, False]
    assert ["No entry" in post("/lists/search", q=words) for words in (VISA, MASTERCARD, MISTYPED)] == [0, 0, 1]
    post("/audit", who=VISA)
    post("/audit")
    shown.append(("sign-in", site.client().get(f"/cases/{VISA}").headers["location"].encode()))
    for page in ("/", "/lists", "/audit"):
        assert not re.search(r"<form(?![^>]*method=.post)", admin.get(page).text)

    assert site.child.stop() == 0
    site.start()
    assert list(map(decide, requests)) == answers
    # Whoever has only the stored id does not learn the number in it.
    assert decide(numbered | {"transaction_id": filed["transaction_id"]})["transaction_id"] == filed["transaction_id"]

    rule_set = RuleSet.read(detector.kafka)
    published = repr([rule_set.rule_records, rule_set.entries.to_pylist()]).encode()
    logs = [(str(child.log), child.log.read_bytes()) for child in detector.children]
    written = [*shown, *logs, *everything_under(detector.settings.home / "console"), ("control", published)]
    for name, topic in detector.topics.model_dump().items():
        written += everything_on(detector.kafka, topic) if name not in ("decisions", "control") else ()
    assert leaks(written, [VISA, MASTERCARD, AMEX, MISTYPED]) == {}
    assert [
        source for source, data in written if re.search(rb"=2812101|cvv 737|PIN: 7391|onlinePin|cvv2\W+737", data)
    ] == []


def test_an_id_that_only_looks_like_a_number_can_be_found_and_blocked_from_its_case(site):
    admin, card = site.client(Role.admin), "5000000000000001"
    file(site.database, alert("own-id", card))
    assert card in admin.post("/", data={"q": card}, follow_redirects=True).text.split("<tbody>")[1]
    assert len(admin.get("/v1/alerts", params={"card_id": card}).json()["alerts"]) == 1
    form = {"list": "block", "field": "card_id", "values": card, "not_card_numbers": "on"}
    assert card in admin.post("/lists", data=form, follow_redirects=True).text


def test_a_retry_gets_the_answer_that_was_stored_before_security_codes_were_dropped(site):
    request = payment("before", attributes={"cvv2": 737})
    (sent,), answer = to_structs(Transaction, batch_of([request])), {"transaction_id": "before", "decision": "review"}
    row = {"digest": _digest(sent), "body": json.dumps(answer).encode(), "time_ms": wall_clock_ms()}
    with site.database.writing() as connection:
        connection.execute(insert(tables.answers).values(transaction_id="before", **row))
    bank = site.client(Role.service)
    assert bank.post(DECISIONS_URL, json=request).json() == answer
    assert bank.post(DECISIONS_URL, json=request | {"amount": 1}).status_code == 409

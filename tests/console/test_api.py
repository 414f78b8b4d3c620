"""The HTTP API and the commands, on real Kafka and Redis."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import jsonschema
import msgspec
import pytest

from fraudstream.console.auth.accounts import User
from fraudstream.console.auth.roles import Role
from fraudstream.console.cases import verdicts
from fraudstream.console.errors import Conflict
from fraudstream.console.rules.lists import ListStore
from fraudstream.console.rules.publisher import Publisher
from fraudstream.console.rules.store import RuleStore
from fraudstream_schemas.control import Rule
from fraudstream_schemas.drift import DriftReport
from fraudstream_schemas.time import to_datetime
from tests.console.support import alert
from tests.support.detector import eventually
from tests.support.rows import NOON_MS, payment

DECISIONS_URL = "/v1/decisions?deadline_ms=60000"


@cache
def start_worker(site):
    site.detector.start("aggregator", "scorer")


@pytest.fixture
def bank(site):
    start_worker(site)
    return site.client(Role.service)


def records(site, topic, name):
    return [each for each in site.detector.read(getattr(site.detector.topics, topic)) if each["transaction_id"] == name]


def test_a_missed_deadline_is_504_and_the_retry_gets_the_decision(site):
    bank, late = site.client(Role.service), payment("late", card="c-late")
    assert bank.post("/v1/decisions?deadline_ms=1", json=late).status_code == 504
    start_worker(site)
    assert [bank.post(DECISIONS_URL, json=late).json()] == records(site, "decisions", "late")
    assert len(records(site, "transactions", "late")) == 1


def test_retries_get_one_answer_and_count_once(site, bank):
    with ThreadPoolExecutor(6) as pool:
        answers = list(pool.map(lambda _: bank.post(DECISIONS_URL, json=payment("once")).json(), range(6)))
    bank.post(DECISIONS_URL, json=payment("next", 1))
    answers.append(bank.post(DECISIONS_URL, json=payment("once") | {"event_time": "2026-03-02T13:00:00+01:00"}).json())

    assert answers == records(site, "decisions", "once") * 7
    assert site.detector.features()["next"]["card_count_1h"] == 1
    assert bank.post(DECISIONS_URL, json=payment("once", amount=11)).status_code == 409


def test_a_payment_that_the_console_never_saw_gets_its_first_decision(site, bank):
    site.detector.send([payment(name, card="c-2") for name in ("direct", "altered")])
    first = eventually(lambda: records(site, "decisions", "altered") and records(site, "decisions", "direct"))
    assert [bank.post(DECISIONS_URL, json=payment("direct", card="c-2")).json()] == first
    assert bank.post(DECISIONS_URL, json=payment("altered", amount=11, card="c-2")).status_code == 409


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        (payment("x", amount="ten"), 422, "$.amount"),
        ({"amount": 1}, 422, "transaction_id"),
        (payment("x") | {"event_time": "2199-01-01T00:00:00Z"}, 422, "in the future"),
        (payment("x", card=None), 422, "card_id is missing"),
        (payment("x", padding="x" * 300_000), 413, "256 KB"),
    ],
)
def test_a_bad_transaction_gets_a_message_that_names_the_fault(bank, body, status, message):
    response = bank.post(DECISIONS_URL, json=body)
    assert (response.status_code, message in response.json()["error"]) == (status, True)


def test_alerts_come_in_pages_as_openapi_describes_them(site):
    analyst, names = site.client(Role.analyst), [f"paged-{number}" for number in range(5)]
    site.detector.send(
        [b"{broken", *(msgspec.to_builtins(alert(name, "paged")) for name in names)], site.detector.topics.alerts
    )
    eventually(lambda: len(analyst.get("/v1/alerts?card_id=paged").json()["alerts"]) == 5)

    pages = [analyst.get("/v1/alerts?card_id=paged&limit=2").json()]
    while pages[-1]["next"]:
        pages.append(analyst.get(f"/v1/alerts?card_id=paged&limit=2&cursor={pages[-1]['next']}").json())
    assert [each["transaction_id"] for page in pages for each in page["alerts"]] == names[::-1]
    document = analyst.get("/openapi.json").json()
    schema = document["paths"]["/v1/alerts"]["get"]["responses"]["200"]["content"]["application/json"]["schema"]
    jsonschema.validate(pages[0], schema | {"components": document["components"]})
    assert "limit" in analyst.get("/v1/alerts?limit=0").json()["error"]


def test_a_verdict_and_its_correction_reach_the_labels_topic_across_a_crash(site):
    analyst, name = site.client(Role.analyst), "odd/id 1"
    site.detector.send([msgspec.to_builtins(alert(name, "judged"))], site.detector.topics.alerts)
    eventually(lambda: analyst.post("/v1/alerts/odd%2Fid 1/verdict", json={"is_fraud": True}).is_success)
    assert analyst.post("/v1/alerts/odd%2Fid 1/verdict", json={"is_fraud": "no"}).status_code == 422
    site.crash()
    with site.database.writing() as connection:
        verdicts.label_transaction(connection, name, False, User("second", Role.analyst))
    site.start()

    eventually(lambda: False in [label["is_fraud"] for label in records(site, "labels", name)])
    first, *_, last = records(site, "labels", name)
    assert (first["is_fraud"], last["is_fraud"], last["source"]) == (True, False, "analyst")
    assert [each["is_fraud"] for each in analyst.get("/v1/alerts?card_id=judged").json()["alerts"]] == [False]


def test_commands_add_a_user_a_rule_and_a_long_list_that_all_take_effect(site, bank):
    def run(*arguments):
        done = site.detector.cli(*arguments, "--json")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    bank.headers["Authorization"] = f"Bearer {run('users', 'add', 'bank', '--role', 'service')['token']}"
    Path("cards.txt").write_text("\n".join(f"listed-{number}" for number in range(100_000)))
    run("lists", "add", "block", "--file", "cards.txt", "--for", "7d")
    version = run("rules", "add", "watch", "amount == 77", "--shadow")["version"]
    tries = (payment(f"try-{number}", amount=77, card="listed-99999") for number in range(10_000))
    decision = eventually(
        lambda: (got := bank.post(DECISIONS_URL, json=next(tries)).json())["rules"] == version and got
    )
    assert (decision["decision"], decision["decided_by"], decision["shadow"]) == ("decline", "list:block", "watch")

    refused = site.detector.cli("rules", "add", "bad", "amout > 1")
    assert (refused.returncode, refused.stderr.splitlines()[1:]) == (1, ["amout > 1", "^"])
    store = ListStore(publisher := Publisher(site.detector.kafka, site.database))
    store.remove_entries("card_id", ["listed-0"], "test")
    store.add_entries("allow", "card_id", ["listed-1"], "", "", "test", not_card_numbers=False)
    assert len(publisher.read().entries) == 99_999


def test_of_two_editors_at_once_neither_undoes_the_other(site, monkeypatch):
    publishers = [Publisher(site.detector.kafka, site.database) for _ in range(2)]
    slow, quick = map(RuleStore, publishers)
    read = slow.read
    monkeypatch.setattr(
        publishers[0], "read", lambda: (read(), quick.put_rule(Rule("quick", "amount == 1.23", "review")))[0]
    )
    with pytest.raises(Conflict, match="at the same moment"):
        slow.put_rule(Rule("slow", "amount == 3.21", "review"))
    assert read().rules.keys() & {"quick", "slow"} == {"quick"}


def test_the_pages_show_a_drift_diagnosis_and_a_shadow_rules_hits(site, bank):
    moment, admin = to_datetime(NOON_MS), site.client(Role.admin)
    report = DriftReport(
        moment, moment, "m", 9_000, "alarm", 0.1, {"amount": 3.5}, ["amount"], "field broke", "in cents"
    )
    site.detector.send([msgspec.to_builtins(report)], site.detector.topics.drift)
    eventually(lambda: "<strong>Field broke.</strong> in cents" in admin.get("/health").text)

    form = {"name": "lurking", "condition": "amount == 55", "action": "decline", "mode": "shadow"}
    assert admin.post("/rules", data=form).status_code == 303
    tries = (payment(f"lurk-{number}", amount=55, card=f"lurk-{number}") for number in range(10_000))
    eventually(lambda: bank.post(DECISIONS_URL, json=next(tries)).json()["shadow"] == "lurking")
    eventually(lambda: re.search(r'(?s)>lurking<.*?"decided">0</td>\s*<td[^>]*>1<', admin.get("/rules").text))

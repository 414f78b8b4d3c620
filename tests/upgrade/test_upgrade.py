"""A release stores all that it can and is killed in mid-stream. Today's code then takes over what it left."""

import re
from collections import Counter
from contextlib import ExitStack, chdir, suppress
from types import SimpleNamespace

import httpx
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from fraudstream.sandbox.processes import free_ports
from fraudstream.settings import Settings
from fraudstream_schemas.time import DAY_MS, day_start, to_datetime
from tests.console.support import csrf_of
from tests.support.card_numbers import VISA, with_check_digit
from tests.support.detector import Detector, eventually, isolated_settings
from tests.support.rows import NOT_EXPORTED, between
from tests.upgrade.released import RELEASES, Version

pytestmark = pytest.mark.slow

DECISIONS_URL = "/v1/decisions?deadline_ms=60000"
ALL_ROLES = ("aggregator", "scorer", "retrainer", "console")
# The files in the order in which they are sent, each with the day after the first model at which it ends.
FILES = {"history": 0, "fused": 4, "unscored": 4.5, "waiting": 5, "after": 9}


def _write_files(stream, start_ms):
    """With a number for each card, so that the release makes a card key."""
    tables, from_ms = {}, 0
    for name, days in FILES.items():
        rows = pa.table(between(stream, from_ms, from_ms := start_ms + days * DAY_MS).whole())
        rows = rows.drop_columns(NOT_EXPORTED)
        cards = [
            with_check_digit(f"4539{int(re.sub(r'[^0-9]', '', card)):011}") for card in rows["card_id"].to_pylist()
        ]
        tables[name] = rows.set_column(rows.schema.get_field_index("card_id"), "card_id", pa.array(cards))
        pq.write_table(tables[name], f"{name}.parquet")
    pq.write_table(pa.concat_tables(tables.values()), "all.parquet")
    return {name: table["transaction_id"].to_pylist() for name, table in tables.items()}


def _audit_rows(browser):
    return re.findall(r'<tr><td class="soft">.*</tr>', browser.get("/audit").text)


def _wait_for_console(client, child):
    def answers():
        assert child.running, child.log_tail()
        with suppress(httpx.TransportError):
            return client.get("/healthz").is_success

    eventually(answers)


def _sign_in(browser, password):
    form = {"name": "admin", "password": password, "csrf": csrf_of(browser.get("/sign-in"))}
    assert browser.post("/sign-in", data=form).status_code == 303


def _payment(name, time_ms, **fields):
    return {"transaction_id": name, "event_time": to_datetime(time_ms).isoformat(), "amount": 12.5, **fields}


def _use_the_release(run):
    """Leaves something in each store, and notes what the release says of it."""
    old, detector, admin = run.old, run.detector, run.admin
    run.model = old.cli_json("train", "history.parquet", "--promote")["model"]
    old.cli_json("warm", "history.parquet")
    old.cli_json("models", "pin")
    old.cli_json("rules", "add", "watched", 'merchant_id == "m-watched"', "--action", "review")
    old.cli_json("lists", "add", "block", VISA, "--note", "reported stolen")
    run.user = old.cli_json("users", "add", "admin", "--role", "admin")
    admin.headers["Authorization"] = f"Bearer {run.user['token']}"

    roles = old.start(*ALL_ROLES)
    _wait_for_console(admin, roles)
    eventually(lambda: detector.kafka.members("retrainer") and detector.kafka.members("aggregator"))
    old.cli_json("replay", "fused.parquet")
    detector.send([b"unreadable"])
    run.request = _payment("by-http", run.start_ms + 4 * DAY_MS, card_id=VISA)
    run.answer = admin.post(DECISIONS_URL, json=run.request).raise_for_status().json()
    eventually(lambda: admin.post("/v1/alerts/by-http/verdict", json={"is_fraud": True}).is_success)
    (alert,) = admin.get("/v1/alerts", params={"card_id": VISA}).json()["alerts"]
    run.case = f"/cases/{alert['case_id']}"
    assert admin.post(f"{run.case}/notes", data={"note": "Called the holder"}).status_code == 303
    with (run.folder / "waiting.parquet").open("rb") as file:
        run.upload = admin.post("/uploads", files={"file": file}).headers["location"]
    run.uploaded = admin.get(f"{run.upload}/result.csv").raise_for_status().text
    _sign_in(run.browser, run.user["password"])
    run.audited = _audit_rows(run.browser)
    run.listings = {
        command: old.cli_json(*command) for command in (("rules", "list"), ("lists", "show"), ("users", "list"))
    }
    detector.drain()
    roles.stop(0)

    # An aggregator alone leaves feature batches that nobody has scored, and the last file waits in the log.
    aggregator = old.start("aggregator")
    old.cli_json("replay", "unscored.parquet")
    detector.drain()
    aggregator.stop(0)
    old.cli_json("replay", "waiting.parquet")
    old.cli_json("features", "all.parquet", "--out", "features.parquet")


@pytest.fixture(scope="module", params=RELEASES)
def run(request, servers, stream, cut_ms, tmp_path_factory):
    folder = tmp_path_factory.mktemp("upgrade")
    settings = Settings(**isolated_settings(servers, folder, listen=f"127.0.0.1:{free_ports(1)[0]}"))
    with ExitStack() as stack, chdir(folder):
        run = SimpleNamespace(folder=folder, start_ms=day_start(cut_ms), topics=settings.topics)
        run.ids = _write_files(stream, run.start_ms)
        # The release creates the topics, and this only reads them.
        run.detector = stack.enter_context(Detector(settings, folder, with_topics=False))
        run.old, run.new = Version(run.detector, request.param), Version(run.detector)
        run.admin, run.browser, run.visitor = (
            stack.enter_context(httpx.Client(base_url=f"http://{settings.listen}", timeout=90, trust_env=False))
            for _ in range(3)
        )
        _use_the_release(run)

        run.roles = run.new.start(*ALL_ROLES)
        _wait_for_console(run.admin, run.roles)
        run.detector.wait_for(
            run.topics.decisions, sum(len(run.ids[name]) for name in ("fused", "unscored", "waiting"))
        )
        eventually(lambda: "The retrainer is at work" in run.roles.log.read_text())
        run.new.cli_json("replay", "after.parquet")
        run.decided = [name for part, names in run.ids.items() if part != "history" for name in names]
        run.decisions = run.detector.wait_for(run.topics.decisions, len(run.decided) + 1)
        yield run


def test_each_transaction_is_decided_once_by_the_same_model(run):
    assert Counter(each["transaction_id"] for each in run.decisions) == Counter([*run.decided, "by-http"])
    assert {each["model"] for each in run.decisions} == {run.model}
    assert len(run.detector.read(run.topics.dead_letters)) == 1


def test_cards_keep_their_tokens_and_windows_without_a_rebuild_from_nothing(run):
    expected = pq.read_table(run.folder / "features.parquet")
    names = [name for name in expected.column_names if name.startswith("card_")]
    wanted = expected.filter(pc.is_in(expected["transaction_id"], pa.array(run.decided))).to_pylist()
    found = run.detector.features()
    for name in names:
        values = np.array([found[row["transaction_id"]][name] for row in wanted], float)
        np.testing.assert_allclose(values, np.array([row[name] for row in wanted], float), rtol=1e-6, err_msg=name)
    assert "card_count_24h" in names
    assert "has no state" not in run.roles.log.read_text()


def test_a_decision_of_either_version_is_computed_again_the_same(run):
    for part in ("fused", "unscored", "after"):
        explained = run.new.cli_json("explain", run.ids[part][-1])
        assert explained["matches"], explained["differences"]


def test_the_retrainer_goes_on_with_its_archive_its_journal_and_the_pin(run):
    everything = Counter([*run.ids["history"], *run.decided, "by-http"])

    def archived():
        with suppress(OSError):  # The retrainer merges files meanwhile.
            parts = (run.folder / "home/archive/transactions").glob("*/*.parquet")
            ids = Counter(name for part in parts for name in pq.read_table(part)["transaction_id"].to_pylist())
            return all(ids[name] == 1 for name in everything)

    eventually(archived)
    days = [report["window_end"] for report in run.detector.read(run.topics.drift)]
    assert days == sorted(set(days)) and days[0] < to_datetime(run.start_ms + 4 * DAY_MS).isoformat()
    assert days[-1].startswith(str(to_datetime(run.start_ms + 8 * DAY_MS).date()))
    models = run.new.cli_json("models")
    assert (models["live"], models["pinned"]) == (run.model, True)
    assert run.model in [each["version"] for each in models["models"]]


def test_rules_and_lists_are_kept_and_still_decide(run):
    assert {command: run.new.cli_json(*command) for command in run.listings} == run.listings
    time_ms = run.start_ms + 8.9 * DAY_MS
    for request, decision in (
        (_payment("blocked", time_ms, card_id=VISA), ("decline", run.answer["decided_by"])),
        (_payment("watched", time_ms, card_id="c-new", merchant_id="m-watched"), ("review", "rule:watched")),
    ):
        answer = run.admin.post(DECISIONS_URL, json=request).json()
        assert (answer["decision"], answer["decided_by"]) == decision


def test_the_console_keeps_its_users_sessions_cases_answers_and_uploads(run):
    _sign_in(run.visitor, run.user["password"])
    assert "Called the holder" in run.browser.get(run.case).text
    alerts = run.admin.get("/v1/alerts", params={"card_id": VISA}).json()["alerts"]
    assert [each["is_fraud"] for each in alerts if each["transaction_id"] == "by-http"] == [True]
    assert run.admin.post(DECISIONS_URL, json=run.request).json() == run.answer
    assert run.admin.get(f"{run.upload}/result.csv").text == run.uploaded
    assert "waiting.parquet" in run.browser.get("/uploads").text and run.browser.get(run.upload).is_success
    assert len(run.audited) >= 7 and _audit_rows(run.browser)[-len(run.audited) :] == run.audited

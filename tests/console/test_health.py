"""The health page, with each server and role stopped, and its figures beside Kafka's."""

import re
import signal
from collections import Counter
from contextlib import closing, contextmanager

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sqlalchemy import delete, select

from fraudstream.console.auth.roles import Role
from fraudstream.console.cases.builder import store_labels
from fraudstream.console.db import tables
from fraudstream.console.db.database import Database
from fraudstream.console.health import checks, figures
from fraudstream.console.sync import counters
from fraudstream.sandbox.processes import free_ports
from fraudstream.settings import Settings
from fraudstream_retrainer.store.data_dir import DataDir
from fraudstream_schemas.columns import TIME
from fraudstream_schemas.control import Rule, Rules
from fraudstream_schemas.events import Label
from fraudstream_schemas.time import DAY_MS, HOUR_MS, day_start, to_datetime, wall_clock_ms
from tests.console.forms import words_of
from tests.console.support import Site, alert, file, installation
from tests.faults.infrastructure import Infrastructure
from tests.support.detector import eventually
from tests.support.postgres import postgres_server
from tests.support.rows import NOON_MS, between, payment

PARTS = ("Kafka", "Redis", "Database", "Aggregator", "Scorer", "Retrainer", "Console")


def count(connection, times_ms, decisions=("allow",)):
    nothing = pa.nulls(rows := len(times_ms) * len(decisions), pa.string())
    times = pa.array([time_ms for time_ms in times_ms for _ in decisions], TIME)
    columns = [times, [*decisions] * len(times_ms), nothing, nothing, pa.nulls(rows, pa.int32())]
    counters.count(connection, [(0, pa.record_batch(columns, names=counters.COLUMNS))])


def shows(site, *problems, **states):
    """Waits until the page has these problems and no other, and every part that is not named is up."""
    client, wanted = site.client(Role.analyst), dict.fromkeys(PARTS, "up") | states

    def matches():
        page = client.get("/health").raise_for_status()
        shown = dict(re.findall(r'<tr><td>(\w+)</td><td><span class="badge[^>]*>(\w+)', page.text))
        found = re.findall("data-problem>(.*?)</p>", page.text)
        # A failure's output shows what the page said.
        print(shown, found)
        return shown == wanted and len(found) == len(problems) and all(map(str.__contains__, found, problems)) and page

    return words_of(eventually(matches))


@pytest.mark.parametrize(("days_later", "matured"), [(7, False), (8, True)])
def test_precision_follows_the_latest_labels_and_leaves_out_unlabelled_declines(database, days_later, matured):
    file(database, alert("a"), alert("b"), alert("declined", decision="decline"))
    with database.writing() as connection:
        for name, is_fraud, time_ms in (("a", True, NOON_MS + 2), ("a", False, NOON_MS + 1)):
            store_labels(connection, [Label(name, is_fraud, to_datetime(time_ms))])
        for time_ms in (NOON_MS, NOON_MS + days_later * DAY_MS):
            count(connection, [time_ms], ["review", "review", "decline", "allow"])
        assert figures.days(connection, Settings())[0] == figures.Day(day_start(NOON_MS), 4, 3, 0.01, 0.5, matured)


@pytest.fixture(scope="module")
def sqlite(tmp_path_factory):
    database = Database(Settings(home=tmp_path_factory.mktemp("clock")))
    yield database
    database.close()


@settings(max_examples=30)
@given(st.lists(st.lists(st.integers(0, 500), min_size=1, max_size=30), max_size=5))
def test_the_clock_follows_the_latest_payments_in_any_order_and_no_mistyped_date(sqlite, batches):
    with sqlite.writing() as connection:
        for table in (tables.counters, tables.stream_clock):
            connection.execute(delete(table))
        readings, batches = [], [[0] * 21, [100_000], *batches]
        for hours in batches:
            count(connection, [NOON_MS + each * HOUR_MS for each in hours])
            readings.append(connection.scalar(select(tables.stream_clock.c.time_ms)))
    assert readings == sorted(readings)
    assert readings[-1] == NOON_MS + sorted(each for hours in batches for each in hours)[-11] * HOUR_MS


@pytest.mark.parametrize(
    ("alerts", "decisions", "warns"), [(1, 10, False), (110, 10_000, False), (150, 10_000, True), (20, 100, True)]
)
def test_an_overrun_is_one_that_chance_does_not_explain(alerts, decisions, warns):
    assert figures.Day(0, decisions, alerts, 0.01, None, False).is_over_budget == warns


def test_after_a_replay_and_a_late_payment_the_figures_are_those_of_kafkas_last_day(site, stream, cut_ms):
    detector, end_ms = site.detector, day_start(cut_ms) + 6 * DAY_MS
    detector.publish([Rules(1, (Rule("wide", "amount > 60", "review"),))])
    workers = detector.start("aggregator", "scorer")
    detector.replay(between(stream, cut_ms, end_ms))
    detector.drain()
    detector.send([payment("late", card="late") | {"event_time": to_datetime(cut_ms).isoformat()}])
    detector.drain()
    decisions, last = detector.read(detector.topics.decisions), to_datetime(end_ms - DAY_MS)
    totals = Counter(each["decision"] != "allow" for each in decisions if each["event_time"][:10] == f"{last:%F}")
    late_day = sum(each["event_time"][:10] == f"{to_datetime(cut_ms):%F}" for each in decisions)

    def has_counted_all():
        with site.database.reading() as connection:
            return counters.series(connection, counters.DECISIONS, 0, 2**62).get(day_start(cut_ms)) == late_day

    eventually(has_counted_all)
    words = shows(site, "No retrainer", f"Over budget: {totals[True]} alerts on {last:%d %b}", Retrainer="down")
    assert f"{totals[True]} of {totals.total():,} on {last:%d %b}" in words
    assert workers.stop() == 0


def test_a_console_is_behind_until_it_has_read_the_decisions(servers, first_model, tmp_path, monkeypatch):
    with installation(servers, first_model, tmp_path) as detector, closing(Database(detector.settings)) as database:
        health = checks.HealthChecks(detector.kafka, database, DataDir(detector.settings.home).registry)
        detector.start("aggregator", "scorer")
        detector.send([payment("unread")])
        detector.drain()
        monkeypatch.setattr(checks, "wall_clock_ms", lambda: 0)
        assert health.run().parts["console"].state == "up"
        monkeypatch.setattr(checks, "wall_clock_ms", lambda: wall_clock_ms() + HOUR_MS)
        part = health.run().parts["console"]
        assert (part.state, "has yet to read decisions" in part.problem) == ("behind", True)
        Site(detector)
        eventually(lambda: health.run().parts["console"].state == "up")


def test_it_names_each_role_that_is_stopped_fused_or_apart(servers, first_model, tmp_path, monkeypatch):
    with installation(servers, first_model, tmp_path) as detector:
        site, neither = Site(detector), "run aggregator scorer<"
        shows(site, neither, "run retrainer<", Aggregator="down", Scorer="down", Retrainer="down")
        detector.start("retrainer")
        fused = detector.start("aggregator", "scorer")
        assert "Fused with the aggregator" in shows(site)
        detector.send([payment("first")])
        detector.drain()
        assert fused.stop() == 0
        shows(site, neither, Aggregator="down", Scorer="down")

        # No commit has told yet that this one runs apart.
        aggregator = detector.start("aggregator")
        shows(site, "No scorer is running", Scorer="down")
        scorer = detector.start("scorer")
        assert "Fused" not in shows(site)
        assert aggregator.stop() == 0
        detector.send([payment(f"waiting-{number}") for number in range(5)])
        assert "Aggregator down 5 " in shows(site, "No aggregator is running", Aggregator="down")

        monkeypatch.setattr(checks, "STALL_SECONDS", 0)
        health = checks.HealthChecks(detector.kafka, site.database, DataDir(detector.settings.home).registry)
        assert scorer.stop() == 0
        with _hung_member(detector):
            eventually(lambda: health.run().parts["aggregator"].state == "stalled")


@contextmanager
def _hung_member(detector):
    """A member of the aggregator's group that commits nothing."""
    consumer = detector.kafka.consumer("aggregator", **{"auto.offset.reset": "earliest"})
    consumer.subscribe([detector.topics.transactions])
    eventually(lambda: consumer.poll(0.1) is not None)
    yield
    consumer.close()


@pytest.mark.slow
@pytest.mark.servers
def test_it_names_each_server_that_is_stopped(first_model, tmp_path):
    with Infrastructure(tmp_path) as infra, postgres_server() as postgres:
        own = {"listen": f"127.0.0.1:{free_ports(1)[0]}", "console": {"database": postgres.new_database()}}
        with infra.detector(partitions=3, **own) as detector:
            site, (redis,) = Site(detector), infra.redis.nodes
            detector.start("aggregator", "scorer", "retrainer")
            shows(site, "No model is live", Aggregator="waiting", Scorer="waiting")
            detector.publish(first_model.records("first"))
            shows(site)

            redis.kill()
            detector.send([payment("during")])
            eventually(lambda: not detector.kafka.members("aggregator"))
            assert "fraudstream run" not in shows(
                site, "Redis does not answer", Redis="down", Aggregator="waiting", Scorer="waiting"
            )
            redis.start()
            shows(site)

            infra.broker.kill()
            file(site.database, alert("judged"))
            assert site.client(Role.analyst).post("/v1/alerts/judged/verdict", json={"is_fraud": True}).is_success
            unknown = dict.fromkeys(("Aggregator", "Scorer", "Retrainer"), "unknown")
            problems = "Kafka does not answer", "1 verdict will be sent"
            assert "Unsent verdicts 1" in shows(site, *problems, Kafka="down", **unknown)
            infra.start_brokers()
            eventually(lambda: "Unsent verdicts 0" in shows(site))

            postgres.child.process.send_signal(signal.SIGINT)
            postgres.child.stop()
            page = site.client(Role.analyst).get("/health")
            assert (page.status_code, "The console cannot use its database" in page.text) == (503, True)

"""Cases, claims and verdicts, on the database alone."""

import socket
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import msgspec
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import insert, select

from fraudstream.console.auth import audit
from fraudstream.console.auth.accounts import User
from fraudstream.console.auth.roles import Role
from fraudstream.console.cases import actions, queue, verdicts
from fraudstream.console.db import tables
from fraudstream.console.errors import Conflict
from fraudstream.console.sync.label_sender import send_labels
from fraudstream.settings import Settings
from fraudstream_core.kafka.cluster import Kafka
from fraudstream_retrainer.store.history import FRAUD, GENUINE, History
from fraudstream_schemas.codecs.json import decode_labels
from fraudstream_schemas.errors import Unreachable
from fraudstream_schemas.time import DAY_MS, HOUR_MS, day_start
from tests.console.support import alert, file
from tests.support.rows import NOON_MS, batch_of, payment

FIRST, SECOND = User("first", Role.analyst), User("second", Role.analyst)


def do(database, action, *arguments):
    with database.writing() as connection:
        return action(connection, *arguments)


def cases(database, **filters):
    return do(database, queue.list_cases, queue.QueueFilters(**filters), FIRST.name)[0]


def unsent(database):
    with database.reading() as connection:
        return connection.scalars(select(tables.unsent_labels.c.body).order_by("id")).all()


def test_the_migrations_build_the_declared_tables(database):
    with database.reading() as connection:
        assert compare_metadata(MigrationContext.configure(connection), tables.metadata) == []


def test_alerts_make_one_case_for_each_card_ranked_by_expected_loss(database):
    file(database, alert("a", "small", 100, 0.9), alert("b", "big", 1_000, 0.05), alert("r", "big", -900))
    file(database, alert("c", "big", 100, 0.5), alert("a", "small", 100, 0.9), alert("n", None, 10))
    ranked = [(case.subject, case.alerts, case.expected_loss) for case in cases(database)]
    assert ranked == [("big", 3, 100), ("small", 1, 90), ("n", 1, 5)]


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        ({"q": "CAFÉ"}, ["c-1"]),
        ({"q": "%"}, ["c-2"]),
        ({"q": "' OR 1=1 --"}, []),
        ({"q": "t\0-3"}, ["c\N{SYMBOL FOR NULL}3"]),
        ({"kind": "declined"}, ["c-2"]),
        ({"least": 150}, ["c-2"]),
        ({"view": "mine"}, ["c-1"]),
        ({"view": "closed"}, []),
    ],
)
def test_filters_and_search_find_their_cases(database, filters, expected):
    file(database, alert("t-1", merchant="Le Café"), alert("t-2", "c-2", 200, merchant="50% off", decision="decline"))
    file(database, alert("t\0-3", "c\0003"))
    do(database, actions.claim, 1, FIRST)
    assert [case.subject for case in cases(database, **filters)] == expected


def test_of_analysts_who_claim_at_once_one_gets_the_case(database):
    file(database, alert("a"))
    with ThreadPoolExecutor(8) as pool:
        claims = [pool.submit(do, database, actions.claim, 1, User(f"u{n}", Role.analyst)) for n in range(8)]
    assert [type(claim.exception()) for claim in claims].count(Conflict) == 7


def test_two_analysts_cannot_overwrite_each_other(database):
    file(database, alert("a"))
    do(database, actions.claim, 1, FIRST)
    with pytest.raises(Conflict, match="first has claimed"):
        do(database, verdicts.label_alerts, 1, [1], False, SECOND, {})
    do(database, verdicts.label_alerts, 1, [1], True, FIRST, {})
    with pytest.raises(Conflict, match=r"on a was open, and is now fraud \(first\)"):
        do(database, verdicts.label_alerts, 1, [1], False, SECOND, {})
    assert [(case.is_fraud, case.assignee) for case in cases(database, view="closed")] == [(True, None)]
    assert [(each.who, each.action) for each in do(database, audit.latest_entries, 9)] == [
        ("first", "gave a verdict"),
        ("first", "claimed"),
    ]


def test_a_verdict_leaves_out_an_alert_that_came_after_the_page_was_opened(database):
    file(database, alert("seen"), alert("unseen", amount=10))
    do(database, verdicts.label_alerts, 1, [1], False, FIRST, {})
    assert [case.expected_loss for case in cases(database)] == [5]

    do(database, verdicts.label_transaction, "unseen", True, SECOND)
    file(database, alert("later"))
    assert [(case.id, case.alerts) for case in cases(database)] == [(2, 1)]


def test_a_verdict_in_a_replay_of_the_past_reaches_the_next_training_and_so_does_its_correction(database, tmp_path):
    file(database, alert("a"))
    do(
        database,
        lambda connection: connection.execute(insert(tables.stream_clock).values(id=1, time_ms=NOON_MS + HOUR_MS)),
    )
    history, today = History(tmp_path / "archive", 7 * DAY_MS), day_start(NOON_MS)
    history.transactions.add(batch_of([payment("a")]))
    for is_fraud, outcome in ((True, FRAUD), (True, FRAUD), (False, GENUINE)):
        do(database, verdicts.label_transaction, "a", is_fraud, FIRST)
        history.labels.add(decode_labels(unsent(database)[::-1]).batch)
        assert history.outcomes(today, today + DAY_MS)[today].tolist() == [outcome]
    assert len(unsent(database)) == 2


def test_a_verdict_is_kept_while_kafka_is_away(database):
    file(database, alert("a"))
    do(database, verdicts.label_transaction, "a", True, FIRST)
    with socket.socket() as dead, pytest.raises(Unreachable, match="Kafka"):
        dead.bind(("127.0.0.1", 0))
        send_labels(Kafka(Settings(kafka=f"127.0.0.1:{dead.getsockname()[1]}")), database, Event())
    assert [msgspec.json.decode(body)["transaction_id"] for body in unsent(database)] == ["a"]

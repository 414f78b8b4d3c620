"""Undo, the next case, assignment, snooze and the team's figures, on the database alone."""

from contextlib import closing

import msgspec
import pytest
from sqlalchemy import select, true

from fraudstream.console.auth import audit
from fraudstream.console.auth.accounts import Accounts, User
from fraudstream.console.auth.roles import Role
from fraudstream.console.cases import actions, queries, queue, team, verdicts
from fraudstream.console.cases.builder import store_labels
from fraudstream.console.db import tables
from fraudstream.console.db.database import Database
from fraudstream.console.errors import Conflict, RequestError, Stale
from fraudstream.settings import Settings
from fraudstream_schemas.events import Label
from fraudstream_schemas.time import HOUR_MS, MINUTE_MS, to_datetime, wall_clock_ms
from tests.console.support import alert, back_to_the_first_schema, file
from tests.console.test_case_actions import FIRST, SECOND, cases, do, unsent
from tests.support.rows import NOON_MS


def released(database):
    """Ends the time for an undo, and returns every label that has been made."""
    do(database, verdicts.release, true())
    return [(each["transaction_id"], each["is_fraud"]) for each in map(msgspec.json.decode, unsent(database))]


def subjects(database, **filters):
    return [case.subject for case in cases(database, **filters)]


def test_an_undone_verdict_never_becomes_a_label_and_its_case_reopens(database):
    file(database, alert("a"), alert("b"))
    batch = do(database, verdicts.label_alerts, 1, [1, 2], False, FIRST, {})
    assert (subjects(database), unsent(database)) == ([], [])
    with pytest.raises(Conflict):
        do(database, verdicts.undo, batch, SECOND)
    do(database, verdicts.undo, batch, FIRST)

    file(database, alert("c"))
    assert [(case.id, case.alerts, case.expected_loss, case.is_fraud) for case in cases(database)] == [
        (1, 3, 150, None)
    ]
    assert {(each.verdict, each.is_fraud) for each in do(database, queries.case_alerts, 1)[0]} == {(None, None)}
    assert released(database) == []


def test_an_undo_is_refused_once_the_verdict_is_a_label(database):
    file(database, alert("a"))
    batch = do(database, verdicts.label_alerts, 1, [1], True, FIRST, {})
    assert released(database) == [("a", True)]
    with pytest.raises(Conflict, match="too late"):
        do(database, verdicts.undo, batch, FIRST)
    assert subjects(database, view="closed") == ["c-1"]


def test_undoing_a_correction_brings_back_the_verdict_before_it(database):
    file(database, alert("a"))
    do(database, verdicts.label_alerts, 1, [1], True, FIRST, {})
    seen = verdicts.verdict_state("a", True, FIRST.name)
    do(database, verdicts.undo, do(database, verdicts.label_alerts, 1, [1], False, SECOND, seen), SECOND)
    assert [(each.verdict, each.verdict_by) for each in do(database, queries.case_alerts, 1)[0]] == [(True, "first")]
    assert (cases(database, view="closed")[0].is_fraud, released(database)) == (True, [("a", True)])


def test_an_undo_works_after_the_card_has_got_another_case(database):
    file(database, alert("a"))
    batch = do(database, verdicts.label_alerts, 1, [1], True, FIRST, {})
    file(database, alert("b"))
    do(database, verdicts.undo, batch, FIRST)
    file(database, alert("c"))
    assert [(case.id, case.alerts) for case in cases(database)] == [(2, 2), (1, 1)]


@pytest.mark.parametrize(("order", "expected"), [("loss", [2, 1, 5]), ("oldest", [5, 1, 2])])
def test_the_next_case_follows_the_queue_and_passes_over_what_others_work_on(database, order, expected):
    file(database, *(alert(f"t-{number}", f"c-{number}", 100 * number) for number in range(1, 7)))
    do(database, actions.claim, 4, SECOND)
    do(database, queue.record_viewer, 6, SECOND.name)
    case_id, worked = 3, []
    while case_id:
        case = do(database, queries.get_case, case_id)
        do(database, verdicts.label_alerts, case_id, [case_id], True, FIRST, {})
        worked.append(case_id := do(database, queue.next_case, queue.QueueFilters(order=order), case, FIRST.name))
    assert worked == [*expected, None]


def test_a_snoozed_case_comes_back_at_its_time_or_with_a_new_alert(database, monkeypatch):
    file(database, alert("a", "timed"), alert("b", "active"))
    for case_id in (1, 2):
        do(database, actions.snooze, case_id, FIRST, "an hour")
    assert (subjects(database), len(subjects(database, view="snoozed"))) == ([], 2)
    file(database, alert("c", "active"))
    assert subjects(database) == ["active"]
    monkeypatch.setattr(queue, "wall_clock_ms", lambda: wall_clock_ms() + HOUR_MS)
    assert (subjects(database), subjects(database, view="snoozed")) == (["active", "timed"], [])


def test_a_snooze_does_not_hide_an_alert_that_came_after_the_page_was_opened(database):
    file(database, alert("seen"), alert("unseen"))
    with pytest.raises(Stale, match="alerts was 1, and is now 2"):
        do(database, actions.snooze, 1, FIRST, "a week", "1")
    assert subjects(database) == ["c-1"]


def test_a_case_is_assigned_only_to_an_analyst_and_never_from_a_stale_page(database):
    file(database, alert("a"))
    for name, role in (("first", Role.analyst), ("bank", Role.service)):
        Accounts(database).add(name, role, "test")
    unclaimed = actions.claim_state(cases(database)[0])
    with pytest.raises(RequestError, match="Choose an analyst"):
        do(database, actions.assign, 1, SECOND, "bank", unclaimed)
    do(database, actions.assign, 1, SECOND, "first", unclaimed)
    with pytest.raises(Stale, match="was nobody, and is now first"):
        do(database, actions.assign, 1, User("boss", Role.admin), None, unclaimed)
    assert subjects(database, view="mine") == ["c-1"]


def test_an_exact_id_comes_first_even_if_its_case_is_closed(database):
    file(database, alert("a", "c-1", 1), alert("b", "c-10", 1_000))
    assert subjects(database, q="c-1") == ["c-1", "c-10"]
    do(database, verdicts.label_transaction, "a", True, FIRST)
    assert subjects(database, q="c-1") == ["c-1", "c-10"]


def test_the_teams_figures_count_each_person_rule_and_model(database, monkeypatch):
    def ruled(name, version, amount):
        return msgspec.structs.replace(
            alert(name, name, amount, decision="decline"), decided_by="rule:r", rules=version
        )

    file(database, ruled("old", 1, 7), ruled("caught", 2, 40), ruled("wrong", 3, 9), ruled("refund", 3, -5))
    file(database, alert("reviewed", amount=300), alert("waiting"))
    given = (("caught", True, FIRST, 10), ("wrong", False, FIRST, 30), ("refund", True, SECOND, 50))
    for name, is_fraud, user, minutes in given:
        monkeypatch.setattr(verdicts, "wall_clock_ms", lambda minutes=minutes: wall_clock_ms() + minutes * MINUTE_MS)
        do(database, verdicts.label_transaction, name, is_fraud, user)
    do(database, store_labels, [Label("reviewed", True, to_datetime(NOON_MS))])

    everyone, by_user = do(database, team.work, 0)
    figures = [(each.alerts, each.frauds, each.median_ms // MINUTE_MS) for each in (everyone, *by_user.values())]
    assert (list(by_user), figures) == (["first", "second"], [(3, 2, 30), (2, 1, 20), (1, 1, 50)])
    by_rule, by_model = do(database, team.results, 0, NOON_MS, {"rule:r": 2})
    assert by_rule == {"rule:r": team.Results(3, 2, 1, 40, 0, 9), "rule:r, as it was earlier": team.Results(1)}
    assert (by_model, by_rule["rule:r"].precision) == ({"model-1": team.Results(2, 1, 0, 0, 300, 0)}, 2 / 3)
    by_rule, by_model = do(database, team.results, 0, NOON_MS + 1, {})
    assert (by_rule["rule:r"].precision, by_model["model-1"].precision) == (2 / 3, 1 / 2)
    assert do(database, team.results, NOON_MS + 1, 0, {}) == ({}, {})


def test_cases_users_and_the_audit_trail_of_the_first_schema_open_whole(database, database_url, tmp_path):
    def stored(database):
        with database.reading() as connection:
            kept = (
                select(tables.audit).order_by("id"),
                select(tables.users),
                select(*(each for each in tables.cases.c if each.name != "opened_ms")).order_by("id"),
                select(*(each for each in tables.alerts.c if each.name not in ("stored_ms", "verdict_ms"))).order_by(
                    "id"
                ),
            )
            return [connection.execute(query).all() for query in kept]

    user = Accounts(database).add("first", Role.analyst, "test")
    file(database, alert("a", decision="decline"), alert("b\0", "c-2"))
    do(database, verdicts.label_transaction, "a", True, FIRST)
    do(database, actions.claim, 2, FIRST)
    do(database, actions.add_note, 2, FIRST, "Called the holder")
    before = stored(database)
    do(database, back_to_the_first_schema)

    with closing(Database(Settings(home=tmp_path, console={"database": database_url}))) as opened:
        assert stored(opened) == before and Accounts(opened).by_token(user.token).name == "first"
        assert [case.opened_ms for case in cases(opened, view="mine")] == [NOON_MS]
        assert do(opened, team.work, 0)[1] == {"first": team.Work(1, 1, None, None)}
        do(opened, verdicts.label_alerts, 2, [2], False, FIRST, {})
        assert released(opened) == [("a", True), ("b\0", False)]
        assert do(opened, audit.latest_entries, 1)[0].id == len(before[0]) + 1

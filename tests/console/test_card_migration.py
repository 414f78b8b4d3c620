"""A database and uploads in which card numbers and security codes lie in clear."""

import json
from contextlib import closing

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sqlalchemy import delete, event, insert, select

from fraudstream.console.auth import audit
from fraudstream.console.auth.accounts import User
from fraudstream.console.auth.roles import Role
from fraudstream.console.cases import actions, queries, verdicts
from fraudstream.console.cases.builder import redacted_labels, store_labels
from fraudstream.console.db import tables
from fraudstream.console.db.card_migration import migrate
from fraudstream.console.db.database import Database
from fraudstream.settings import Settings
from fraudstream_core.pan.card_key import CardPolicy
from fraudstream_core.pan.tokens import CardTokens
from fraudstream_schemas.drift import DriftReport
from fraudstream_schemas.events import Label, Reason
from fraudstream_schemas.time import to_datetime
from tests.console.support import alert, back_to_the_first_schema, file
from tests.support.card_numbers import AMEX, KEY, MASTERCARD, VISA, everything_under, grouped, leaks, with_check_digit
from tests.support.rows import NOON_MS

ANALYST, NOON = User("first", Role.analyst), to_datetime(NOON_MS)
IMEI, MISTYPED, EXPIRED = with_check_digit("35693803564380"), "4111111111111112", "6011000990139424"
NUMBERS = [VISA, MASTERCARD, AMEX, MISTYPED, EXPIRED]
SECRETS = [b"2812101", b"7391", b"cvv 737", b'"cvv2":737', b"cvv2 is 37"]


def old_alerts():
    secret = alert("secret", "c-1")
    secret.transaction.attributes = {"cvv2": 737.0, "auth.pin": 7391.0, "cvv_match": 1.0}
    secret.transaction.device_id = MASTERCARD
    secret.reasons = [Reason("attributes.auth.pin", 7391.0, 1.0, "auth.pin is 7391"), *secret.reasons]
    harmless = alert(IMEI, "c-3")
    harmless.transaction.device_id = IMEI
    return [
        alert("sequence", f"{VISA}-01"),
        alert("track", f"{VISA}=2812101"),
        alert("dots", grouped(VISA, ".")),
        alert(AMEX, "c-2", merchant=MASTERCARD),
        alert(f"{MASTERCARD}-7", None),
        secret,
        harmless,
    ]


def answer(name, card):
    body = json.dumps({"transaction_id": name, "card_id": card, "decision": "allow"}).encode()
    return {"transaction_id": name, "digest": b"digest", "body": body, "time_ms": NOON_MS}


@pytest.fixture
def tokens(tmp_path):
    return CardTokens(CardPolicy(key=KEY), tmp_path)


@pytest.fixture
def stored(database, database_url, tmp_path):
    """Opened again from the first schema, while the first connection keeps SQLite's log in being."""
    file(database, *old_alerts())
    report = DriftReport(NOON, NOON, "m", 1, "alarm", 0.1, {}, [], "fraud changed", f"merchant_id is {MASTERCARD}")
    summary = {"name": f"{grouped(VISA, '.')}.csv", "why_set_aside": [f"row 2: {grouped(AMEX, '.')}"], "notes": []}
    with database.writing() as connection:
        verdicts.label_transaction(connection, AMEX, True, ANALYST)
        actions.add_note(connection, 1, ANALYST, f"She read out {grouped(VISA, '.')}, cvv 737")
        store_labels(connection, [Label(f"{VISA}-later", True, NOON, AMEX), Label(IMEI, False, NOON)])
        for detail in (f"card_id {VISA}\tA Holder, {MISTYPED}", f"merchant_id {MASTERCARD}", f"device_id {IMEI}"):
            audit.record(connection, "admin", "added to the block list", detail)
        connection.execute(insert(tables.answers), [answer(AMEX, f"{VISA}-01"), answer("plain", "c-1")])
        connection.execute(insert(tables.drift_reports).values(body=msgspec.json.encode(report)))
        connection.execute(
            insert(tables.uploads).values(id="a", who="", time_ms=0, summary=json.dumps(summary).encode())
        )
        back_to_the_first_schema(connection)
        connection.execute(insert(tables.answers), [answer(f"gone-{number}", EXPIRED) for number in range(500)])
    with database.writing() as connection:
        connection.execute(delete(tables.answers).where(tables.answers.c.transaction_id.startswith("gone-")))
        connection.exec_driver_sql("ANALYZE")
    result = {
        "transaction_id": [AMEX, "plain"],
        "card_id": [f"{VISA}-01", "c-1"],
        "merchant_id": [MASTERCARD, None],
        "reasons": [f"an amount of 5.00; cvv2 is 37; category {grouped(VISA, '.')}", None],
    }
    (tmp_path / "uploads").mkdir()
    pq.write_table(pa.table(result), tmp_path / "uploads/a.parquet")
    with closing(Database(Settings(home=tmp_path, console={"database": database_url}))) as reopened:
        yield reopened


def rows(database, table):
    with database.reading() as connection:
        return connection.execute(select(table).order_by(*table.primary_key)).all()


def test_no_number_or_code_stays_in_any_file(stored, database_url, tokens, tmp_path, request):
    def found():
        folders = [tmp_path, *([request.getfixturevalue("postgres").files_of(database_url)] if database_url else [])]
        files = [each for folder in folders for each in everything_under(folder)]
        texts = b"".join(repr(rows(stored, table)).encode() for table in tables.metadata.sorted_tables)
        texts += repr(pq.read_table(tmp_path / "uploads/a.parquet").to_pylist()).encode()
        numbers = set().union(*leaks([*files, ("rows", texts)], NUMBERS).values())
        in_files = {secret for secret in SECRETS[2:] if any(secret in data for _, data in files)}
        return numbers | in_files | {secret for secret in SECRETS if secret in texts}

    assert found() == {*NUMBERS, *SECRETS}
    migrate(stored, tmp_path / "uploads", tokens)
    assert found() == set()


def test_cases_verdicts_and_answers_stay_whole_under_their_new_ids(stored, tokens, tmp_path):
    migrate(stored, tmp_path / "uploads", tokens)
    token, paid = tokens.card(VISA), tokens.text("transaction_id", AMEX)
    cardless = tokens.text("transaction_id", f"{MASTERCARD}-7")
    subjects = [case.subject for case in rows(stored, tables.cases)]
    assert subjects == [f"{token}-01", token, token, "c-2", cardless, "c-1", "c-3"]
    file(stored, alert("next", token), later := alert(tokens.text("transaction_id", f"{VISA}-later"), "c-4"))
    with stored.writing() as connection:
        store_labels(connection, redacted_labels(connection, [], [later], tokens))
        filed = {each.alert.transaction_id: each for each in queries.newest_alerts(connection, 20, None, None)}
        assert queries.search_text(connection, MASTERCARD, tokens) == tokens.text("merchant_id", MASTERCARD)
    assert (filed["next"].case_id, filed[paid].verdict, filed[paid].is_fraud) == (2, True, True)
    assert (filed[IMEI].alert, filed[IMEI].is_fraud) == (old_alerts()[-1], False)
    assert filed[later.transaction_id].is_fraud
    assert filed["secret"].alert.transaction.attributes == {"cvv_match": 1.0}
    assert [json.loads(row.body)["transaction_id"] for row in rows(stored, tables.unsent_labels)] == [paid]
    assert {row.transaction_id: json.loads(row.body)["card_id"] for row in rows(stored, tables.answers)} == {
        paid: f"{token}-01",
        "plain": "c-1",
    }
    assert [row.detail for row in rows(stored, tables.audit)][-2:] == [
        "merchant_id ************5100",
        f"device_id {IMEI}",
    ]


def test_a_start_that_is_cut_short_is_repeated_and_a_finished_one_is_not(stored, tokens, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(stored, "erase_old_rows", lambda: 1 / 0)
        migrate(stored, tmp_path / "uploads", tokens)
    once, statements = [rows(stored, table) for table in (tables.alerts, tables.labels, tables.audit)], []
    with stored.reading() as connection:
        event.listen(connection.engine, "before_cursor_execute", lambda *call: statements.append(call[2]))
    for erases in (True, False):
        statements.clear()
        migrate(stored, tmp_path / "uploads", tokens)
        assert any(statement.startswith("VACUUM") for statement in statements) == erases
    assert [rows(stored, table) for table in (tables.alerts, tables.labels, tables.audit)] == once


def test_security_codes_go_even_where_ids_are_not_tokenised_and_numbers_once_they_are(stored, tokens, tmp_path):
    migrate(stored, tmp_path / "uploads", CardTokens(CardPolicy(tokenise=False), tmp_path))
    bodies = b"".join(row.body for row in rows(stored, tables.alerts))
    assert (VISA.encode() in bodies, b"7391" in bodies) == (True, False)
    migrate(stored, tmp_path / "uploads", tokens)
    assert not any(VISA.encode() in row.body for row in rows(stored, tables.alerts))


def test_neither_a_damaged_result_nor_two_ids_that_become_one_stop_the_start(stored, tokens, tmp_path, caplog):
    (tmp_path / "uploads/b.parquet").write_bytes(b"PAR1 cut short")
    file(stored, alert(tokens.text("transaction_id", AMEX), "c-9"))
    migrate(stored, tmp_path / "uploads", tokens)
    assert "b.parquet" in caplog.text and len(rows(stored, tables.alerts)) == len(old_alerts()) + 1
    assert not any(AMEX in row.transaction_id for row in rows(stored, tables.alerts))

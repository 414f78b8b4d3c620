"""A console on real servers, and alerts to fill one with."""

import re
from contextlib import closing, contextmanager, suppress

import httpx
from alembic import command
from alembic.config import Config
from sqlalchemy import MetaData, insert, select

from fraudstream.console.auth.accounts import Accounts
from fraudstream.console.auth.roles import Role
from fraudstream.console.cases.builder import store_alerts
from fraudstream.console.db.database import Database
from fraudstream.console.db.tables import metadata
from fraudstream.sandbox.processes import free_ports
from fraudstream_retrainer.deployment.registry import ModelRecord
from fraudstream_retrainer.store.data_dir import DataDir
from fraudstream_schemas.events import Alert, Reason, Transaction
from fraudstream_schemas.time import to_datetime
from tests.support.detector import eventually, isolated_detector
from tests.support.rows import NOON_MS


def alert(name, card="c-1", amount=100.0, score=0.5, merchant="m-1", decision="review"):
    time = to_datetime(NOON_MS)
    return Alert(
        transaction_id=name,
        card_id=card,
        event_time=time,
        score=score,
        decision=decision,
        model="model-1",
        release="release-1",
        merchant_risk=None,
        partial_history=False,
        rules=None,
        decided_by=None,
        shadow=None,
        transaction=Transaction(name, time, amount, card, merchant),
        reasons=[Reason("amount", amount, 1.5, f"an amount of {amount}")],
    )


def file(database, *alerts):
    with database.writing() as connection:
        store_alerts(connection, alerts)


def back_to_the_first_schema(connection):
    """Rebuilds the database with the tables and columns of migration 0001, keeping what those can hold."""
    ordered = {name: select(table).order_by(*table.primary_key) for name, table in metadata.tables.items()}
    rows = {name: connection.execute(query).mappings().all() for name, query in ordered.items()}
    metadata.drop_all(connection)
    connection.exec_driver_sql("DROP TABLE alembic_version")
    config, first = Config(attributes={"connection": connection}), MetaData()
    config.set_main_option("script_location", "fraudstream.console.db:migrations")
    command.upgrade(config, "0001")
    first.reflect(connection)
    for table in first.sorted_tables:
        for row in rows.get(table.name, []):
            # The database numbers the rows again, so that PostgreSQL's sequences follow.
            numbered = table.autoincrement_column
            values = {each.name: row.get(each.name, 0) for each in table.columns if each is not numbered}
            connection.execute(insert(table), values)


def csrf_of(page):
    return re.search(r'name="csrf" value="(\w+)"', page.text)[1]


@contextmanager
def installation(servers, model, folder, **console):
    """A detector of its own on the shared servers, with the model live and in its home."""
    with isolated_detector(servers, folder, listen=f"127.0.0.1:{free_ports(1)[0]}", console=console) as detector:
        registry, bundle = DataDir(detector.settings.home).registry, model.bundle
        registry.save(bundle, model.merchant_risk)
        registry.register(ModelRecord(bundle.version, bundle.manifest.training.as_of, "test", True, "first"))
        detector.publish(model.records("first"))
        yield detector


class Site:
    def __init__(self, detector, users=None):
        """A second console on one database is given the `users` of the first."""
        self.detector, self.url = detector, f"http://{detector.settings.listen}"
        self.database = detector.enter_context(closing(Database(detector.settings)))
        self.accounts = Accounts(self.database)
        self.users = users or {role: self.accounts.add(f"the-{role}", role, "test") for role in Role}
        self.start()

    def start(self):
        self.child, visitor = self.detector.start("console"), self.client()

        def answers():
            assert self.child.running, self.child.log_tail()
            with suppress(httpx.TransportError):
                return visitor.get("/healthz").is_success

        eventually(answers)

    def crash(self):
        self.child.stop(0)

    def client(self, role=None):
        headers = {"Authorization": f"Bearer {self.users[role].token}"} if role else {}
        return self.detector.enter_context(
            httpx.Client(base_url=self.url, headers=headers, timeout=90, trust_env=False)
        )

    def sign_in(self, name, password, address="/sign-in"):
        browser = self.client()
        form = {"name": name, "password": password, "csrf": csrf_of(browser.get("/sign-in"))}
        return browser, browser.post(address, data=form)

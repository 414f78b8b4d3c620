"""A small detector with its console, for the benchmarks of rules, pages and the HTTP decision."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from tempfile import TemporaryDirectory

from fraudstream.console.auth.accounts import Accounts
from fraudstream.console.auth.roles import Role
from fraudstream.console.db.database import Database
from fraudstream.offline.files import FirstModel, train_file
from fraudstream.run.roles import start_roles
from fraudstream.sandbox.processes import free_ports
from fraudstream.sandbox.servers import sandbox
from fraudstream.settings import Settings
from fraudstream_aggregator.recovery.backfill import Backfill
from fraudstream_core.control.records import publish_control
from fraudstream_core.kafka.admin import create_topics
from fraudstream_core.kafka.cluster import Kafka
from fraudstream_producer.pacing import Pace
from fraudstream_producer.service import Replay
from fraudstream_producer.simulator.scenario_schema import Fraud, Scenario
from fraudstream_producer.simulator.scenarios import simulate
from fraudstream_producer.stream import Stream
from fraudstream_retrainer.training.trainer import TrainingPolicy


def stream_and_model(folder: Path, cards: int) -> tuple[Stream, int, FirstModel]:
    """Returns sixty days of payments, the time three quarters through them, and a model trained up to that time."""
    fraud = (Fraud(pattern="stolen-cards", incidents=cards // 8), Fraud(pattern="tiny-charges", incidents=cards // 20))
    stream = simulate(Scenario(name="small", cards=cards, days=60, fraud=fraud))
    cut_ms = stream.time_at_share(0.75)
    return (
        stream,
        cut_ms,
        train_file(
            stream, Settings.model_construct(training=TrainingPolicy(discover=False)), folder, cut_ms, lambda rows: None
        ),
    )


@contextmanager
def running_console(home: Path | None = None) -> Iterator[tuple[Kafka, str, Stream]]:
    """Runs a console and a warmed worker. Yields Kafka, an admin's token, and the payments not yet sent."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory(prefix="fraudstream-")))
        stream, cut_ms, model = stream_and_model(folder / "training", cards=600)
        addresses = stack.enter_context(sandbox()).addresses
        kafka = Kafka(Settings(**addresses, home=home or folder, listen=f"127.0.0.1:{free_ports(1)[0]}"))
        create_topics(kafka)
        publish_control(kafka, model.records("first"))
        with closing(Database(kafka.settings)) as database:
            token = Accounts(database).add(f"admin-{folder.name}", Role.admin, "benchmark").token
        rows, cut = stream.whole(), stream.rows_before(cut_ms)
        Replay(kafka, Backfill, Pace(), 0, cut_ms).run(Stream.of("history", rows[:cut]), kafka.settings.label_delay.ms)
        children = []
        for roles in (("aggregator", "scorer"), ("console",)):
            children.append(start_roles(kafka.settings, folder / f"{roles[0]}.log", *roles))
            stack.callback(children[-1].stop)
        while not (kafka.members("aggregator") and _answers(kafka.settings.listen)):
            if stopped := [child for child in children if not child.running]:
                raise SystemExit(stopped[0].log_tail())
            time.sleep(0.2)
        yield kafka, token, Stream.of("rest", rows[cut:])


def _answers(address: str) -> bool:
    try:
        with closing(HTTPConnection(address)) as connection:
            connection.request("GET", "/healthz")
            return connection.getresponse().status == 200
    except OSError:
        return False

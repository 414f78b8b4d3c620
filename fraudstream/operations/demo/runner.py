"""The whole system on local servers: train on a stream's first part, then replay the rest."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import msgspec
import pyarrow as pa
from pydantic import SecretStr

from fraudstream.evaluation.backtest import Period, backtest
from fraudstream.evaluation.metrics import Outcomes, detection
from fraudstream.evaluation.policy_metrics import first_alarms
from fraudstream.offline.driver import Driver, settings_for_stream
from fraudstream.offline.files import train_file
from fraudstream.run.roles import start_roles
from fraudstream.sandbox.processes import Child
from fraudstream.sandbox.servers import NoServers, sandbox
from fraudstream.settings import Settings
from fraudstream_aggregator.recovery.backfill import Backfill
from fraudstream_core.kafka.admin import create_topics
from fraudstream_core.kafka.cluster import Kafka
from fraudstream_core.kafka.records import TopicPartition, to_bytes
from fraudstream_core.kafka.transport import BEGINNING
from fraudstream_core.mapping.config import FieldMapping
from fraudstream_core.pan.card_key import CardKey
from fraudstream_producer.pacing import Pace
from fraudstream_producer.service import Replay
from fraudstream_producer.stream import Stream
from fraudstream_retrainer.deployment.manual import promote
from fraudstream_retrainer.deployment.registry import ModelRecord
from fraudstream_retrainer.store.data_dir import DataDir
from fraudstream_schemas.drift import DriftReport
from fraudstream_schemas.errors import FraudstreamError
from fraudstream_schemas.events import Alert, Decision
from fraudstream_schemas.time import to_ms
from fraudstream_scorer.stage import Scored

log = logging.getLogger(__name__)


@dataclass
class DemoState:
    """What the live view shows."""

    total: int
    stage: str = "Starting"
    bus: str = "kafka"
    addresses: dict[str, str] = field(default_factory=dict)
    decisions: int = 0
    alerts: int = 0
    latest: Decision | None = None
    latest_alerts: list[Alert] = field(default_factory=list)
    drift: list[DriftReport] = field(default_factory=list)
    models: list[ModelRecord] = field(default_factory=list)

    def see(self, decisions: list[Decision], alerts: list[Alert]) -> None:
        self.decisions += len(decisions)
        self.alerts += len(alerts)
        self.latest = decisions[-1] if decisions else self.latest
        self.latest_alerts = (self.latest_alerts + alerts)[-5:]


class Demo:
    def __init__(self, stream: Stream, settings: Settings, start_ms: int, rate: float | None) -> None:
        self._stream, self.settings = stream, settings_for_stream(stream, settings)
        self._start_ms, self._rate = start_ms, rate
        self.state = DemoState(total=len(stream) - stream.rows_before(start_ms))

    def run(self, stack: ExitStack, onset_ms: int | None) -> dict[str, Any]:
        """The servers and the workers stay up until the stack closes."""
        self.state.stage = "Starting Kafka and Redis"
        try:
            self.state.addresses = stack.enter_context(sandbox()).addresses
        except NoServers as error:
            log.warning("%s The demo runs the same stages in this process instead.", error)
            self.state.bus = "in-process"
        outcomes = self._over_kafka(stack) if self.state.addresses else self._in_process()
        self.state.stage = "Done"
        return self._summary(outcomes, onset_ms)

    def _in_process(self) -> Outcomes:
        def watch(scored: Scored, driver: Driver) -> None:
            self.state.stage = "Replaying in process"
            self.state.see(list(scored.decisions()), scored.alerts())
            self.state.drift = list(driver.drift_reports)
            self.state.models = list(driver.models)

        self.state.stage = "Training the first model"
        return backtest(self._stream, self.settings, Period(self._start_ms), on_scored=watch).outcomes

    def _over_kafka(self, stack: ExitStack) -> Outcomes:
        folder = Path(stack.enter_context(TemporaryDirectory(prefix="fraudstream-demo-")))
        addresses, state = self.state.addresses, self.state
        # The stream's tokens are already made, with the key of the real home.
        key = CardKey(self.settings.cards, self.settings.home).read()
        cards = self.settings.cards.model_copy(update={"key": key and SecretStr(key)})
        own = {"home": folder, "cards": cards, "mapping": FieldMapping(), "rekey_from": None}
        settings = self.settings.on_sandbox(addresses["kafka"], addresses["redis"]).model_copy(update=own)
        self.settings = settings
        kafka, home = Kafka(settings), DataDir(folder)
        create_topics(kafka)

        state.stage = "Training the first model"
        with home.staging_folder() as scratch:
            model = train_file(self._stream, settings, scratch, self._start_ms, lambda rows: None, keep=True)
            home.submit_import(scratch)
        home.registry.save(model.bundle, model.merchant_risk)
        home.registry.register(
            ModelRecord(model.bundle.version, model.bundle.manifest.training.as_of, "demo", True, "first")
        )
        promote(kafka, home.registry, model.bundle.version, "first model")

        state.stage = "Starting the workers"
        children = []
        for roles in (("aggregator", "scorer"), ("retrainer",)):
            children.append(start_roles(settings, folder / f"{roles[0]}.log", *roles))
            stack.callback(children[-1].stop)
        while not (kafka.members("aggregator") and kafka.members("retrainer")):
            _require_running(children)
            time.sleep(0.1)

        state.stage = "Warming the windows"
        replay = Replay(
            kafka,
            Backfill,
            Pace(rate=self._rate),
            self._start_ms - settings.features.retention_ms,
            self._start_ms,
            on_sent=lambda rows: _require_running(children),
        )
        pool = ThreadPoolExecutor(1, "replay")
        stack.callback(pool.shutdown, wait=False)
        stack.callback(replay.cancel)
        sending = pool.submit(replay.run, self._stream, settings.label_delay.ms)

        def finished() -> bool:
            _require_running(children)
            state.models = home.registry.list_models()[1:]
            if not sending.done():
                return False
            sending.result()
            handled = kafka.committed("aggregator", kafka.topics.transactions)
            return all(
                handled.get(number, 0) >= end for number, end in kafka.offsets(kafka.topics.transactions).items()
            )

        return Outcomes.of(self._stream, self._watch(kafka, finished))

    def _watch(self, kafka: Kafka, finished: Callable[[], bool]) -> pa.Table:
        """Reads the outputs back from Kafka, as a bank's systems would."""
        topics, state = kafka.topics, self.state
        kinds: dict[str, Any] = {topics.decisions: Decision, topics.alerts: Alert, topics.drift: DriftReport}
        decoders = {topic: msgspec.json.Decoder(kind) for topic, kind in kinds.items()}
        decided: list[Decision] = []
        ends: dict[TopicPartition, int] | None = None
        with closing(kafka.open_reader()) as reader:
            reader.assign(dict.fromkeys(kafka.topic_partitions(*kinds), BEGINNING))
            while ends is None or any(reader.positions[tp] < end for tp, end in ends.items()):
                arrived: dict[str, list[Any]] = {topic: [] for topic in kinds}
                for topic, batch in reader.poll(0.2, 50_000).items():
                    arrived[topic] = [decoders[topic].decode(value or b"") for value in to_bytes(batch.values)]
                decided += arrived[topics.decisions]
                state.see(arrived[topics.decisions], arrived[topics.alerts])
                state.drift += arrived[topics.drift]
                if decided:
                    state.stage = "Replaying through Kafka"
                if ends is None and finished():
                    ends = {
                        TopicPartition(topic, number): end
                        for topic in kinds
                        for number, end in kafka.offsets(topic).items()
                    }
        return pa.table(
            {name: [getattr(each, name) for each in decided] for name in ("transaction_id", "score", "decision")}
        )

    def _summary(self, outcomes: Outcomes, onset_ms: int | None) -> dict[str, Any]:
        state = self.state
        promoted_ms = [to_ms(entry.trained_at) for entry in state.models if entry.promoted]
        summary: dict[str, Any] = detection(outcomes) | {
            "transactions": state.total,
            "decisions": state.decisions,
            "alerts": state.alerts,
            "promotions": len(promoted_ms),
            "bus": state.bus,
            "diagnoses": [
                {"day": each.window_end, "diagnosis": each.kind, "detail": each.detail, "response": each.response}
                for each in first_alarms(state.drift)
            ],
            "models": state.models,
        }
        if onset_ms is not None:
            # The answer is the first model that could have seen a label of the new fraud.
            answered_ms = min((ms for ms in promoted_ms if ms > onset_ms + self.settings.label_delay.ms), default=2**62)
            phases = {
                "before": (0, onset_ms),
                "during": (onset_ms, answered_ms),
                "after": (answered_ms, 2**62),
            }
            summary["phases"] = {
                name: detection(outcomes[(outcomes.times >= start) & (outcomes.times < end)])
                for name, (start, end) in phases.items()
            }
        return summary


def _require_running(children: list[Child]) -> None:
    for child in children:
        if not child.running:
            raise FraudstreamError(f"The {child.log.stem} has stopped: {child.log_tail()}")

"""The steps of a demo: start the detector, train its first model, replay, and read the decisions back."""

import logging
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import cache
from typing import Any

import msgspec
import pyarrow as pa

from fraudstream.evaluation.backtest import Period, backtest
from fraudstream.evaluation.metrics import Outcomes
from fraudstream.offline.driver import Driver
from fraudstream.offline.files import train_file
from fraudstream.operations.demo.detector import LocalDetector
from fraudstream.operations.demo.state import DemoState
from fraudstream.sandbox.servers import NoServers
from fraudstream.settings import Settings
from fraudstream_aggregator.recovery.backfill import Backfill
from fraudstream_core.kafka.records import TopicPartition
from fraudstream_core.kafka.transport import BEGINNING, Transport
from fraudstream_producer.pacing import Pace
from fraudstream_producer.service import Replay
from fraudstream_producer.stream import Stream
from fraudstream_retrainer.deployment.manual import promote
from fraudstream_retrainer.deployment.registry import ModelRecord
from fraudstream_schemas.columns import times_ms
from fraudstream_schemas.drift import DriftReport
from fraudstream_schemas.events import Alert, Decision
from fraudstream_scorer.stage import Scored

log = logging.getLogger(__name__)


class Demo:
    """Trains on the rows before `start_ms`, and decides the rest. `search` is for the first model's hyperparameters."""

    def __init__(self, stream: Stream, settings: Settings, start_ms: int, rate: float | None, search: bool) -> None:
        self._stream, self._settings, self._start_ms, self._rate = stream, settings, start_ms, rate
        self._search = search
        self.state = DemoState(len(stream) - stream.rows_before(start_ms))

    def run(self, stack: ExitStack, await_kernels: Callable[[], object]) -> Outcomes:
        """Returns the decisions with their labels. The detector stays up until the stack closes."""
        # The stack closes in reverse, so the thread has ended before the detector is stopped.
        self.detector = LocalDetector(self._settings, stack.enter_context(ExitStack()))
        thread = ThreadPoolExecutor(1, "demo")
        stack.callback(thread.shutdown, cancel_futures=True)
        try:
            self._start(thread, await_kernels)
        except NoServers as error:
            log.warning("%s The demo runs the same stages in this process instead.", error)
            return self._run_in_process()
        return Outcomes.of(self._stream, self._replay(thread, stack))

    def _start(self, thread: Executor, await_kernels: Callable[[], object]) -> None:
        """Trains the first model and promotes it, while the thread starts the servers and then the workers."""
        self.state.enter("Starting Kafka and Redis, and training the first model")
        detector, home = self.detector, self.detector.home
        servers = thread.submit(detector.start_servers)

        def start_workers() -> None:
            servers.result()
            await_kernels()
            detector.start_workers(self._history())

        workers = cache(lambda: thread.submit(start_workers))

        def on_rows(_count: int) -> None:
            if servers.done():
                servers.result()
            # The first rows have compiled the aggregator's kernels, so the worker now finds them in Numba's cache.
            workers()

        settings = self._settings.model_copy(update={"cards": detector.settings.cards})
        with home.staging_folder() as folder:
            model = train_file(self._stream, settings, folder, self._start_ms, on_rows, True, self._search)
            self.state.addresses = servers.result()
            home.submit_import(folder)
        self.state.enter("Starting the workers")
        version, trained_at = model.bundle.version, model.bundle.manifest.training.as_of
        home.registry.save(model.bundle, model.merchant_risk)
        home.registry.register(ModelRecord(version, trained_at, "demo", True, "first"))
        promote(detector.kafka, home.registry, version, "first model")
        workers().result()

    def _history(self) -> Iterator[pa.RecordBatch]:
        """Yields the rows before the start that the cards' windows still hold."""
        from_ms = self._start_ms - self._settings.features.retention_ms
        for batch in self._stream.batches():
            first, stop = times_ms(batch).searchsorted([from_ms, self._start_ms])
            if first < stop:
                yield batch[first:stop]

    def _replay(self, thread: Executor, stack: ExitStack) -> pa.Table:
        self.state.enter("Replaying through Kafka")
        detector, kafka = self.detector, self.detector.kafka
        replay = Replay(kafka, Backfill, Pace(rate=self._rate), self._start_ms, self._start_ms)
        stack.callback(replay.cancel)
        sending = thread.submit(replay.run, self._stream, self._settings.label_delay.ms)

        def finished() -> bool:
            detector.require_running()
            self.state.models = detector.home.registry.list_models()[1:]
            if not sending.done():
                return False
            sending.result()
            return not kafka.lag("aggregator", kafka.topics.transactions)

        return self._read_outputs(kafka, finished)

    def _read_outputs(self, kafka: Transport, finished: Callable[[], bool]) -> pa.Table:
        """Reads decisions, alerts and drift reports from Kafka, as a bank's systems would. Returns the decisions."""
        topics = kafka.topics
        types: dict[str, Any] = {topics.decisions: Decision, topics.alerts: Alert, topics.drift: DriftReport}
        decoders = {topic: msgspec.json.Decoder(kind) for topic, kind in types.items()}
        decisions: list[Decision] = []
        ends: dict[TopicPartition, int] = {}
        with closing(kafka.open_reader()) as reader:
            reader.assign(dict.fromkeys(kafka.topic_partitions(*types), BEGINNING))
            while not ends or any(reader.positions[tp] < end for tp, end in ends.items()):
                arrived: dict[str, list[Any]] = {topic: [] for topic in types}
                for topic, batch in reader.poll(0.2, 50_000).items():
                    arrived[topic] = [decoders[topic].decode(record.value or b"") for record in batch]
                decisions += arrived[topics.decisions]
                self.state.add(arrived[topics.decisions], arrived[topics.alerts])
                self.state.drift += arrived[topics.drift]
                if not ends and finished():
                    ends = {TopicPartition(topic, p): end for topic in types for p, end in kafka.offsets(topic).items()}
        names = ("transaction_id", "score", "decision")
        return pa.table({name: [getattr(each, name) for each in decisions] for name in names})

    def _run_in_process(self) -> Outcomes:
        def on_scored(scored: Scored, driver: Driver) -> None:
            self.state.enter("Replaying in process")
            self.state.add(list(scored.decisions()), scored.alerts())
            self.state.drift, self.state.models = list(driver.drift_reports), list(driver.models)

        self.state.enter("Training the first model")
        return backtest(self._stream, self._settings, Period(self._start_ms), on_scored=on_scored).outcomes

"""Rehearses retraining policies: runs each over the same stream, through the real stages."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from functools import partial
from itertools import dropwhile, takewhile
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import get_args

import pyarrow as pa

from fraudstream.evaluation.metrics import Outcomes
from fraudstream.evaluation.policy_metrics import PolicyResult
from fraudstream.offline.driver import Driver, OnRows
from fraudstream.offline.entity_choices import training_settings
from fraudstream.offline.files import is_before, train_on
from fraudstream.settings import Settings
from fraudstream_producer.simulator.scenario_schema import Scenario
from fraudstream_producer.simulator.scenarios import apply_scenario, simulate
from fraudstream_producer.stream import Stream
from fraudstream_producer.timeline import timeline
from fraudstream_retrainer.schedule import Schedule
from fraudstream_retrainer.stage import ONLINE
from fraudstream_schemas.errors import BadSetting
from fraudstream_schemas.time import DAY_MS, day_start, to_date


@dataclass(frozen=True)
class RehearsalData:
    """The stream that the detector sees, and as `truth` the same payments with their true amounts and labels.

    The first model goes live at `start_ms`, and the scenario's change begins at `onset_ms`.
    """

    name: str
    stream: Stream
    truth: Stream
    start_ms: int
    onset_ms: int | None

    @classmethod
    def of(cls, scenario: Scenario, user_stream: Stream | None = None) -> "RehearsalData":
        """Simulates the scenario, or applies it to the user's stream."""
        generate = (lambda each: apply_scenario(each, user_stream)) if user_stream else simulate
        faultless = scenario.without_faults()
        if not len(truth := generate(faultless)):
            raise BadSetting(f"The scenario {scenario.name} has no payments")
        stream = truth if faultless == scenario else generate(scenario)
        first_ms, onset_day = day_start((user_stream or truth).times[0]), scenario.onset_day
        onset_ms = None if onset_day is None else first_ms + int(onset_day * DAY_MS)
        name = f"{scenario.name} over {user_stream.name}" if user_stream else scenario.name
        return cls(name, stream, truth, first_ms + scenario.live_from_day * DAY_MS, onset_ms)


class RehearsalRun:
    """A detector part of the way through a stream, which can be forked to go on in several ways."""

    def __init__(
        self, data: RehearsalData, settings: Settings, folder: Path, on_rows: OnRows = lambda rows: None
    ) -> None:
        """Runs the stream up to `data.start_ms`, and trains the first model there."""
        stream, start_ms = data.stream, data.start_ms
        if not 0 < stream.rows_before(start_ms) < len(stream):
            raise BadSetting(
                f"A rehearsal needs rows both before and after its first model, on {to_date(start_ms)}; "
                f"the data runs {to_date(stream.times[0])} to {to_date(stream.times[-1])}"
            )
        self._data, self._folder, self._on_rows = data, folder, on_rows
        self.settings = training_settings(stream, settings)
        self.driver = Driver(self.settings, folder, keyed=False)
        self._steps = list(timeline(stream, self.settings.label_delay.ms, (start_ms,)))
        self._decided: list[pa.RecordBatch] = []
        self.advance(start_ms)
        self.driver.fast_path.publish(train_on(self.driver, stream, start_ms).records("first model"))

    def advance(self, until_ms: int = 2**62) -> "RehearsalRun":
        steps = list(takewhile(partial(is_before, until_ms), self._steps))
        self._steps, self._until_ms = self._steps[len(steps) :], until_ms
        for scored in self.driver.run(steps, self._on_rows, explain=False):
            if "decision" in scored.rows.batch.schema.names:
                self._decided.append(scored.rows.batch.select(["transaction_id", "score", "decision", "model"]))
        return self

    def fork(self, settings: Settings, data: RehearsalData | None = None) -> "RehearsalRun":
        """Returns a copy that continues under these settings. Other `data` must equal this run's up to here."""
        fork = copy(self)
        if data:
            steps = timeline(data.stream, settings.label_delay.ms, (data.start_ms,))
            fork._data, fork._steps = data, list(dropwhile(partial(is_before, self._until_ms), steps))
        fork.settings, fork._decided = settings, list(self._decided)
        fork.driver = Driver(settings, Path(mkdtemp(dir=self._folder)), parent=self.driver)
        return fork

    def result(self) -> PolicyResult:
        decided, data = pa.Table.from_batches(self._decided), self._data
        outcomes, models, drift = Outcomes.of(data.truth, decided), self.driver.models, self.driver.drift_reports
        return PolicyResult(self.settings.retrain, data.onset_ms, decided, outcomes, models, drift)


def with_policy(policy: str, settings: Settings) -> Settings:
    """Returns the settings with this retraining policy: a schedule, which may end in `+online`."""
    schedule = policy.removesuffix(f"+{ONLINE}")
    if schedule not in get_args(Schedule):
        choices = ", ".join(get_args(Schedule))
        raise BadSetting(f"There is no policy {policy!r}; choose from {choices}, and add +{ONLINE} to any")
    retrain = settings.retrain.model_copy(update={"policy": schedule, "online": schedule != policy})
    return settings.model_copy(update={"retrain": retrain})


def rehearse(
    data: RehearsalData, settings: Settings, policies: Sequence[str], on_rows: OnRows = lambda rows: None
) -> dict[str, PolicyResult]:
    """Returns each policy's result. All start from the same first model."""
    settings = training_settings(data.stream, settings)
    policy_settings = {policy: with_policy(policy, settings) for policy in policies}
    with TemporaryDirectory() as folder:
        first = RehearsalRun(data, settings, Path(folder), on_rows)
        return {policy: first.fork(its_settings).advance().result() for policy, its_settings in policy_settings.items()}

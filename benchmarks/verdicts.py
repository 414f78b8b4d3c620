"""How soon a verdict on a device counts for another card's payment: `python -m benchmarks.verdicts`.

After each verdict, payments of its device are sent every 20 ms. The delay ends when the first that counts it was sent.
"""

import time
from contextlib import ExitStack, closing
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec
import numpy as np

from benchmarks.small_detector import stream_and_model
from fraudstream.run.roles import start_roles
from fraudstream.sandbox.servers import sandbox
from fraudstream.settings import Settings
from fraudstream_aggregator.features.definitions import FeatureSet
from fraudstream_core.control.records import publish_control, read_index
from fraudstream_core.kafka.admin import create_topics
from fraudstream_core.kafka.cluster import Kafka
from fraudstream_core.kafka.records import Records
from fraudstream_core.kafka.transport import BEGINNING
from fraudstream_schemas.control import Rule, Rules
from fraudstream_schemas.events import ANALYST_SOURCE, Label, Transaction
from fraudstream_schemas.time import to_datetime, wall_clock_ms

FEATURE, RULE = "device_fraud_count_30d", "reported-device"
WARM_UP, VERDICTS, GAP_SECONDS = 5, 60, 0.02


def _delays(kafka: Kafka) -> list[float]:
    """Returns the seconds that each verdict took. It is given as soon as its payment has been decided."""
    sent_at, numbers, delays = dict[str, float](), count(), []
    with closing(kafka.open_producer()) as producer, closing(kafka.open_reader()) as reader:
        reader.assign(dict.fromkeys(kafka.topic_partitions(kafka.topics.decisions), BEGINNING))

        def send(topic: str, event: Transaction | Label) -> None:
            producer.send(Records(topic, [msgspec.json.encode(event)], [event.transaction_id]))
            producer.flush(10)

        def pay(device: int) -> str:
            name, now = f"{device}-{next(numbers)}", to_datetime(wall_clock_ms())
            sent_at[name] = time.perf_counter()
            send(kafka.topics.transactions, Transaction(name, now, 10, card_id=name, device_id=f"device-{device}"))
            return name

        def decided(device: int, rule: str | None) -> list[str]:
            time.sleep(GAP_SECONDS)
            decisions = (msgspec.json.decode(each.value or b"") for batch in reader.poll(0).values() for each in batch)
            names = (each["transaction_id"] for each in decisions if each["decided_by"] == rule)
            return [name for name in names if name.startswith(f"{device}-")]

        for device in range(WARM_UP + VERDICTS):
            fraud = pay(device)
            while not decided(device, None):
                pass
            start = time.perf_counter()
            send(kafka.topics.labels, Label(fraud, True, to_datetime(wall_clock_ms()), ANALYST_SOURCE))
            while not (counted := decided(device, f"rule:{RULE}")):
                pay(device)
            delays.append(min(sent_at[name] for name in counted) - start)
    return delays[WARM_UP:]


def main() -> None:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory(prefix="fraudstream-")))
        model = stream_and_model(folder / "training", cards=300)[2]
        kafka = Kafka(Settings(**stack.enter_context(sandbox()).addresses, home=folder))
        create_topics(kafka)
        rule = Rule(RULE, f"{FEATURE} > 0", "decline", features=FeatureSet.of([FEATURE]).request())
        publish_control(kafka, [*model.records("first"), Rules(1, (rule,))])
        children = []
        for roles in (("aggregator", "scorer"), ("retrainer",)):
            children.append(start_roles(kafka.settings, folder / f"{roles[0]}.log", *roles))
            stack.callback(children[-1].stop)
        while not (kafka.members("aggregator") and read_index(kafka).report_versions()):
            if stopped := [child for child in children if not child.running]:
                raise SystemExit(stopped[0].log_tail())
            time.sleep(0.2)
        figures = 1000 * np.percentile(_delays(kafka), [50, 90, 100])
    print(f"{VERDICTS} verdicts.\n\n| p50 | p90 | Longest |\n|---|---|---|")
    print(f"| {' | '.join(f'{figure:.0f} ms' for figure in figures)} |")


if __name__ == "__main__":
    main()

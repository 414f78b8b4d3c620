"""What entity windows cost, and how soon they cross workers: `python -m benchmarks.entities [SECTION ...]`."""

import argparse
import json
import time
from dataclasses import replace
from statistics import median

import numpy as np
import pyarrow as pa

from benchmarks.streaming.contenders import DEFAULT
from benchmarks.streaming.harness import Harness, open_harness
from benchmarks.streaming.latency import LOW_RATE, measure_latency
from benchmarks.streaming.loads import FEW, MILLION
from benchmarks.streaming.models import Models
from benchmarks.streaming.rates import measure_rate
from fraudstream.run.roles import start_roles
from fraudstream_schemas.codecs.arrow import read_batch
from fraudstream_schemas.columns import to_numpy
from fraudstream_schemas.time import to_datetime, wall_clock_ms

_MEASURES = ("count_1h", "count_24h", "amount_sum_24h", "distinct_cards_24h")
_FEATURES = tuple(f"{entity}_{measure}" for entity in ("merchant", "device", "email") for measure in _MEASURES)
ENTITIES = replace(DEFAULT, name="entities", title="With windows on three more entities", extra_features=_FEATURES)
KEYED = replace(FEW, name="keyed", days=200, with_keys=True)
DEVICES = replace(MILLION, title="A million devices", with_keys=True)
_ALTERNATING = (DEFAULT, ENTITIES, ENTITIES, DEFAULT)
_PROBE_DELAYS_MS, _DEVICES_A_SECOND, _SECONDS = (0, 5, 20, 100, 1_000), 160, 10


def rate(harness: Harness) -> None:
    runs = [(each, measure_rate(harness, each, KEYED, None, 5).per_second) for each in _ALTERNATING]
    _compare("a second", runs)


def latency(harness: Harness) -> None:
    measure_latency(harness, DEFAULT, KEYED, None, LOW_RATE, 3, swapping=False)
    runs = [(each, measure_latency(harness, each, KEYED, None, LOW_RATE, 8, False).p99) for each in _ALTERNATING]
    _compare(f"ms at p99, at {LOW_RATE:,} a second", runs)


def memory(harness: Harness) -> None:
    devices = len(harness.rows(DEVICES)["device_id"].unique())
    for contender in (DEFAULT, ENTITIES):
        found = measure_rate(harness, contender, DEVICES, None, 5)
        print(f"{contender.title}, {devices:,} devices: {found.worker_megabytes:,.0f} MB, {found.per_second:,.0f}/s")


def visibility(harness: Harness) -> None:
    """Each device pays 1,000 through one worker, and then 1 through the other after each delay."""
    with harness.running(ENTITIES, KEYED, None, backlog=False) as running:
        kafka, topic = running.kafka, running.kafka.topics.transactions
        second = start_roles(kafka.settings, running.children[0].log.with_suffix(".second"), "aggregator", "scorer")
        try:
            while "works on partitions" not in second.log.read_text() and second.running:
                time.sleep(0.1)
            producer, last = kafka.producer(**{"linger.ms": 0}), kafka.partitions(topic)[-1]
            starts_ms = np.arange(_DEVICES_A_SECOND * _SECONDS) * 1_000 / _DEVICES_A_SECOND
            steps = [(-1, 0), *enumerate(_PROBE_DELAYS_MS)]
            plan = sorted((at + delay, step, device) for device, at in enumerate(starts_ms) for step, delay in steps)
            began = time.monotonic()
            for at_ms, step, device in plan:
                time.sleep(max(0, began + at_ms / 1_000 - time.monotonic()))
                payment = {
                    "transaction_id": f"{step}/{device}",
                    "card_id": f"{step}/{device}",
                    "device_id": str(device),
                }
                payment |= {"event_time": to_datetime(wall_clock_ms()).isoformat(), "amount": 1_000 if step < 0 else 1}
                producer.produce(topic, json.dumps(payment), partition=0 if step < 0 else last)
            producer.flush()
            running.reach(len(plan))
        finally:
            second.stop(0)
        rows = pa.Table.from_batches(read_batch(each.value) for each in kafka.read_all(kafka.topics.features))
    probes = np.array([int(each.partition("/")[0]) for each in rows["transaction_id"].to_pylist()])
    for step, delay_ms in enumerate(_PROBE_DELAYS_MS):
        counted = to_numpy(rows["device_amount_sum_24h"])[probes == step] >= 1_000
        print(f"Sent {delay_ms:,} ms later: {counted.sum():,} of {len(counted):,} decisions count the other's payment")


def _compare(unit: str, runs: list[tuple[object, float]]) -> None:
    figures = {each: [value for contender, value in runs if contender == each] for each in (DEFAULT, ENTITIES)}
    for contender, values in figures.items():
        print(f"{contender.title}: {' and '.join(f'{value:,.0f}' for value in values)} {unit}")
    print(f"Ratio: {median(figures[ENTITIES]) / median(figures[DEFAULT]):.2f}", flush=True)


if __name__ == "__main__":
    sections = {each.__name__: each for each in (rate, latency, memory, visibility)}
    parser = argparse.ArgumentParser("python -m benchmarks.entities")
    parser.add_argument("sections", nargs="*", help=f"of {', '.join(sections)}; by default all")
    chosen = [sections[name] for name in parser.parse_args().sections or sections]
    with open_harness(Models.cached()) as opened:
        for section in chosen:
            section(opened)

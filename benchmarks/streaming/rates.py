"""The top rate: a contender works through a backlog, and is timed from one commit to a later one."""

import math
import time
from dataclasses import dataclass
from typing import NamedTuple

import psutil

from benchmarks.streaming.contenders import QUIX, QUIX_PAIR, Contender, Tuning
from benchmarks.streaming.harness import Harness, Running
from benchmarks.streaming.loads import BANK, MILLION, Load
from fraudstream_schemas.errors import FraudstreamError


@dataclass(frozen=True)
class Rate:
    per_second: float
    # Both for a million transactions.
    cpu_seconds: float
    broker_cpu_seconds: float
    peak_megabytes: float
    # The part of the peak that is not Redis.
    worker_megabytes: float
    alert_share: float


class _Mark(NamedTuple):
    at: float
    records: int
    cpu: float
    broker_cpu: float
    alerts: int


def measure_rate(harness: Harness, contender: Contender, load: Load, tuning: Tuning | None, seconds: float) -> Rate:
    total, warm_seconds = len(harness.rows(load)), contender.warm_seconds
    if load.name in (MILLION.name, BANK.name) and contender not in (QUIX, QUIX_PAIR):
        # These loads test a large state, so they run to their end. Quix Streams would need minutes for that.
        warm_seconds = seconds = math.inf
    with harness.running(contender, load, tuning) as running:
        began, start, last, peak, worker_peak = math.inf, None, 0, 0, 0
        for committed in running.progress():
            if committed == last:
                continue
            now, last, memory = time.monotonic(), committed, [each.memory_info().rss for each in running.processes]
            began, peak, worker_peak = min(began, now), max(peak, sum(memory)), max(worker_peak, memory[0])
            if start and (committed >= total or now - start.at >= seconds):
                break
            if committed >= total:
                raise FraudstreamError(f"{load.title} is too short to time {contender.title} after its warm-up")
            if not start and (committed >= total / 3 or now - began >= warm_seconds):
                start = _mark(harness, running, now, committed)
            before_last = _mark(harness, running, now, committed) if start and tuning else None
        end = _mark(harness, running, now, committed)
    assert start
    # A peer commits by the clock, so the interval in which the load ran out was partly idle.
    if committed >= total and before_last and before_last.at > start.at:
        end = before_last
    elapsed, records, cpu, broker_cpu, alerts = (after - before for before, after in zip(start, end, strict=True))
    millions = records / 1e6
    return Rate(
        records / elapsed, cpu / millions, broker_cpu / millions, peak / 1e6, worker_peak / 1e6, alerts / records
    )


def _mark(harness: Harness, running: Running, now: float, committed: int) -> _Mark:
    cpu, broker_cpu, kafka = sum(map(_cpu, running.processes)), _cpu(harness.broker), running.kafka
    # Commit markers take offsets too, so this overcounts by a few for each batch.
    alerts = sum(kafka.offsets(kafka.topics.alerts).values()) if running.contender.alert_share else 0
    return _Mark(now, committed, cpu, broker_cpu, alerts)


def _cpu(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system

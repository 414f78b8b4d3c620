"""The fault run: seeded faults strike workers, Kafka and Redis while transactions flow."""

import random
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice

from confluent_kafka import KafkaException

from fraudstream_schemas.errors import Unreachable
from tests.faults.failpoints import CHECKPOINT_STEPS, COMMIT_STEPS
from tests.faults.infrastructure import SESSION_SECONDS
from tests.faults.outputs import differences, outputs_of
from tests.faults.traffic import send, traffic
from tests.support.detector import eventually

FUSED, SEPARATE = [("aggregator", "scorer")] * 2, [("aggregator",), ("scorer",)] * 2
EVERY_FAULT = (
    "kill",
    *(f"kill {step}" for step in COMMIT_STEPS + CHECKPOINT_STEPS),
    "pause",
    "pause outputs-sent",
    "pause before-cards",
    "join",
    "leave",
    "restart_broker",
    "restart_redis",
    "empty_redis",
    "roll_back_redis",
)
# Each kills the broker that leads a partition of that topic, or that coordinates the workers' group.
LEADER_KILLS = tuple(
    f"kill_leader {led}" for led in ("transactions", "decisions", "features", "control", "group", "transaction-log")
)
_TRICKLE, _TIMEOUT_SECONDS = 10, 300


@dataclass
class Report:
    faults: Counter
    expected: dict
    differences: dict


def fault_run(infra, model, faults, transactions, seed, workers=FUSED, environment=None, then=None, **settings):
    """Runs the same traffic twice, undisturbed and under the faults in a seeded order. `then` is given the second."""
    cards = transactions // 100
    with infra.detector() as baseline:
        baseline.publish(model.records("first"))
        baseline.start("aggregator", "scorer")
        producer = baseline.kafka.producer()
        send(producer, baseline.topics.transactions, traffic(seed, transactions, cards))
        assert producer.flush(60) == 0
        baseline.drain(seconds=900)
        expected = outputs_of(baseline)
    with infra.detector(**settings) as faulty:
        faulty.publish(model.records("first"))
        injector = _FaultInjector(infra, faulty, traffic(seed, transactions, cards), random.Random(seed), environment)
        injector.run(workers, faults, transactions)
        found = differences(outputs_of(faulty), expected)
        if then:
            then(faulty)
    return Report(injector.injected, {kind: len(records) for kind, records in expected.items()}, found)


class _FaultInjector:
    def __init__(self, infra, detector, records, rng, environment):
        self._infra, self._detector, self._records, self._rng = infra, detector, records, rng
        self._environment, self._producer = environment, detector.kafka.producer()
        self._workers, self._sent, self.injected = {}, 0, Counter()

    def run(self, workers, faults, transactions):
        for roles in workers:
            self._start(roles)
        self._settle()
        started = time.monotonic()
        for number, fault in enumerate(self._rng.sample(faults, len(faults)), start=1):
            self._send(number * transactions // (len(faults) + 2) - self._sent)
            time.sleep(self._rng.random() * 0.3)
            print(f"{time.monotonic() - started:5.0f} s: fault {number} of {len(faults)}, {fault}", flush=True)
            action, *step = fault.split()
            getattr(self, f"_{action}")(*step)
            self.injected[fault] += 1
            # Now and then, the next fault strikes during the recovery from this one.
            if self._rng.random() < 0.75:
                self._settle()
        self._send(2 * transactions)
        assert self._producer.flush(120) == 0
        self._detector.drain(seconds=900)
        if ("scorer",) in workers:
            eventually(lambda: not self._detector.kafka.lag("scorer", self._detector.topics.features), 900)

    def _kill(self, step=None):
        victim = self._signal(signal.SIGKILL, step)
        victim.stop(0)
        self._start(self._workers.pop(victim))

    def _pause(self, step=None):
        victim, until = self._signal(signal.SIGSTOP, step), time.monotonic() + SESSION_SECONDS + 1
        self._wait(lambda: time.monotonic() > until)
        self._catch_up()
        victim.process.send_signal(signal.SIGCONT)

    def _hang(self, step):
        victim = self._rng.choice(list(self._workers))
        victim.failpoint.write_text(f"{step} HANG")
        words = "does not take the offsets" if step == "sending-offsets" else "has hung"
        self._wait(lambda: words in victim.log.read_text())

    def _join(self):
        """A further worker joins, and then the oldest of its kind leaves."""
        oldest = next(iter(self._workers))
        newcomer = self._start(self._workers[oldest])
        self._wait(lambda: "works on" in newcomer.log.read_text())
        self._dismiss(oldest)

    def _leave(self):
        self._settle()
        roles = self._dismiss(self._rng.choice(list(self._workers)))
        self._catch_up()
        self._start(roles)

    def _restart_broker(self):
        self._all_started()
        self._infra.broker.kill()
        self._infra.broker.start()
        self._catch_up()

    def _kill_leader(self, led):
        """It dies while a worker's transaction is open, and decisions must go on before it is back."""
        self._all_started()
        broker, worker = self._leader_of(led), self._signal(signal.SIGSTOP, "outputs-sent")
        broker.kill()
        worker.process.send_signal(signal.SIGCONT)
        self._while_down(broker)

    def _rolling_restart(self):
        self._all_started()
        for broker in self._infra.brokers:
            self._meanwhile(broker.stop)
            self._while_down(broker)

    def _while_down(self, broker):
        self._send(_TRICKLE)
        self._wait(lambda: not self._producer.flush(2))
        self._catch_up()
        self._meanwhile(broker.start)
        self._wait(self._infra.in_sync)

    def _meanwhile(self, action):
        with ThreadPoolExecutor(1) as pool:
            self._wait((acting := pool.submit(action)).done)
        acting.result()

    def _leader_of(self, led):
        kafka = self._detector.kafka
        if led == "group":
            group = kafka.group("aggregator")
            return self._infra.brokers[kafka.admin.describe_consumer_groups([group])[group].result().coordinator.id - 1]
        topic = "__transaction_state" if led == "transaction-log" else getattr(kafka.topics, led)
        return self._infra.leader(topic, self._rng.choice(kafka.partitions(topic)))

    def _restart_redis(self):
        node = self._snapshot()
        self._infra.redis.restart(node)

    def _roll_back_redis(self):
        node = self._snapshot()
        until = time.monotonic() + 3
        self._wait(lambda: time.monotonic() > until)
        self._catch_up()
        self._infra.redis.restart(node)

    def _empty_redis(self):
        self._infra.redis.client(self._rng.choice(self._infra.redis.nodes)).flushall()

    def _snapshot(self):
        self._all_started()
        node = self._rng.choice(self._infra.redis.nodes)
        self._infra.redis.client(node).save()
        return node

    def _signal(self, number, step):
        """Returns the worker that got the signal: any one now, or one that is then at the step."""
        able = [each for each, roles in self._workers.items() if step not in CHECKPOINT_STEPS or "aggregator" in roles]
        victim = self._rng.choice(able)
        if step:
            victim.failpoint.write_text(f"{step} {number.name}")
            self._wait(lambda: not victim.failpoint.exists(), dying=victim)
        else:
            victim.process.send_signal(number)
        return victim

    def _start(self, roles):
        child = self._detector.start_with_failpoints(*roles, environment=self._environment)
        self._workers[child] = roles
        return child

    def _dismiss(self, worker):
        self._wait(lambda: "works on" in worker.log.read_text())
        assert worker.stop(90) == 0
        return self._workers.pop(worker)

    def _all_started(self):
        """A worker that finds no server when it starts takes that for a wrong address, and exits."""
        self._wait(lambda: all("works on" in worker.log.read_text() for worker in self._workers))

    def _settle(self):
        self._all_started()
        self._catch_up()

    def _catch_up(self):
        kafka, topic, ends = self._detector.kafka, self._detector.topics.transactions, {}

        def caught_up():
            try:
                ends.update(ends or kafka.offsets(topic))
                committed = kafka.committed("aggregator", topic)
            except (KafkaException, Unreachable):
                return False
            return all(committed.get(partition, 0) >= end for partition, end in ends.items())

        self._wait(caught_up)

    def _wait(self, condition, dying=None):
        """Transactions keep coming meanwhile, and no worker may end unless it was told to."""
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while not condition():
            assert time.monotonic() < deadline, "the detector did not recover"
            assert all(worker.running or worker is dying for worker in self._workers), "a worker has stopped"
            self._send(_TRICKLE)
            time.sleep(0.2)

    def _send(self, count):
        self._sent += send(self._producer, self._detector.topics.transactions, islice(self._records, max(0, count)))

"""Servers of a test's own, which it may stop, empty and roll back."""

import subprocess
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from tempfile import mkdtemp

from confluent_kafka import KafkaException
from confluent_kafka.admin import AdminClient
from redis import Redis
from redis.backoff import NoBackoff
from redis.exceptions import RedisError
from redis.retry import Retry

from fraudstream.sandbox.processes import free_ports
from fraudstream.sandbox.servers import (
    QUICK_START,
    Server,
    formatted_broker,
    java,
    kafka_server,
    new_cluster_id,
    redis_server,
)
from tests.support.detector import eventually, isolated_detector

# Shorter than the defaults, so that a hundred faults do not take an hour.
BROKER_TIMEOUTS = {
    "group.min.session.timeout.ms": 1_000,
    "broker.session.timeout.ms": 2_000,
    "broker.heartbeat.interval.ms": 300,
    # Longer than a restart takes. A lone broker that aborts a transaction before it is back in service leaves it open.
    "transaction.abort.timed.out.transaction.cleanup.interval.ms": 7_000,
}
# Three brokers share the cores, and one that only waits for its turn must not be taken for dead.
CLUSTER_TIMEOUTS = BROKER_TIMEOUTS | {"broker.session.timeout.ms": 4_000, "replica.lag.time.max.ms": 10_000}
SESSION_SECONDS = 3
CLIENT_TIMEOUTS = {
    "session.timeout.ms": SESSION_SECONDS * 1_000,
    "transaction.timeout.ms": 4_000,
    "max.poll.interval.ms": 30_000,
}


class RedisNodes(ExitStack):
    """One server, or a cluster of several."""

    def __init__(self, folder, count):
        super().__init__()
        self.nodes, ports = [], free_ports(2 * count)
        for number in range(count):
            (home := folder / f"redis-{number}").mkdir()
            options = ["--cluster-enabled", "yes", "--cluster-port", str(ports[count + number])] if count > 1 else []
            self.nodes.append(redis_server(home, ports[number], options))
            self.nodes[-1].start()
            self.callback(self.nodes[-1].kill)
        if count > 1:
            addresses = [f"127.0.0.1:{node.port}" for node in self.nodes]
            command = ["redis-cli", "--cluster", "create", *addresses, "--cluster-yes"]
            subprocess.run(command, check=True, capture_output=True)
        self.url = f"redis://127.0.0.1:{ports[0]}"
        self.wait_until_ready()

    def client(self, node):
        return Redis("127.0.0.1", node.port, retry=Retry(NoBackoff(), 0), protocol=2)

    def wait_until_ready(self):
        def ready(node):
            try:
                client = self.client(node)
                return client.ping() and (len(self.nodes) == 1 or client.cluster("INFO")["cluster_state"] == "ok")
            except RedisError:
                return False

        eventually(lambda: all(map(ready, self.nodes)))

    def restart(self, node):
        """It comes back with its last snapshot, if it has one."""
        node.kill()
        node.start()
        self.wait_until_ready()


class Infrastructure(ExitStack):
    """Redis and Kafka. Given the address `shared_kafka`, it starts no broker and has none to stop."""

    def __init__(self, folder, redis_nodes=1, short_timeouts=True, replicated=False, shared_kafka=None):
        super().__init__()
        self.folder, self._client = folder, CLIENT_TIMEOUTS if short_timeouts else {}
        self.address, self.brokers = shared_kafka, []
        if not shared_kafka:
            if replicated:
                self.brokers = kafka_cluster(folder, CLUSTER_TIMEOUTS if short_timeouts else {})
            else:
                self.brokers = [kafka_server(folder, properties=BROKER_TIMEOUTS if short_timeouts else {})]
            self.address = ",".join(f"127.0.0.1:{broker.port}" for broker in self.brokers)
            self.start_brokers()
        for broker in self.brokers:
            self.callback(broker.kill)
        self.redis = self.enter_context(RedisNodes(folder, redis_nodes))

    @property
    def broker(self):
        return self.brokers[0]

    def start_brokers(self):
        """Starts them together, since none opens its port before most of the controllers are up."""
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda broker: broker.start(), self.brokers))
        eventually(self.in_sync)

    def metadata(self):
        """None while no broker answers."""
        try:
            return AdminClient({"bootstrap.servers": self.address, "log_level": 0}).list_topics(timeout=3)
        except KafkaException:
            return None

    def in_sync(self):
        if not (cluster := self.metadata()) or len(cluster.brokers) < len(self.brokers):
            return False
        partitions = (each for topic in cluster.topics.values() for each in topic.partitions.values())
        return all(len(each.isrs) == len(each.replicas) for each in partitions)

    def leader(self, topic, partition=0):
        """The broker that leads the partition, once one does."""

        def node():
            return (cluster := self.metadata()) and max(0, cluster.topics[topic].partitions[partition].leader)

        return self.brokers[eventually(node) - 1]

    def detector(self, partitions=6, bus=None, **settings):
        folder, bus = Path(mkdtemp(dir=self.folder)), {"partitions": partitions, "client": self._client} | (bus or {})
        return isolated_detector({"kafka": self.address, "redis": self.redis.url}, folder, bus, **settings)


def kafka_cluster(folder: Path, properties: Mapping[str, object] | None = None) -> list[Server]:
    """Returns three brokers, each also a controller. Only Kafka's internal topics default to three replicas."""
    free = free_ports(6)
    ports, cluster_id = list(zip(free[:3], free[3:], strict=True)), new_cluster_id()
    shared = {
        "controller.quorum.voters": ",".join(f"{node}@127.0.0.1:{pair[1]}" for node, pair in enumerate(ports, 1)),
        "offsets.topic.replication.factor": 3,
        "offsets.topic.num.partitions": 3,
        "transaction.state.log.replication.factor": 3,
        "transaction.state.log.min.isr": 2,
        "transaction.state.log.num.partitions": 3,
        **(properties or {}),
    }
    jvm, brokers = [*java(), *QUICK_START], []
    for node, pair in enumerate(ports, 1):
        (home := folder / f"broker-{node}").mkdir()
        brokers.append(formatted_broker(home, pair, {**shared, "node.id": node}, jvm, ["-t", cluster_id]))
    return brokers

"""Checks that each server answers, and is set up as the detector needs."""

from collections.abc import Iterator
from contextlib import closing
from typing import Any

from redis import RedisCluster

from fraudstream.operations.doctor.findings import Finding, fault, ok, warning
from fraudstream.settings import Settings
from fraudstream_aggregator.state.redis_store import Keys
from fraudstream_core.connection_errors import registry_advice
from fraudstream_core.kafka.cluster import Kafka
from fraudstream_core.redis_client import connect_redis
from fraudstream_core.serde.framing import Framing
from fraudstream_schemas.errors import Unreachable

REDIS_NEEDS = "Allow the user `+@all -@dangerous +info` on the keys `~NAMESPACE:* ~{NAMESPACE:*`."
_NEARLY_FULL = 0.8


def kafka(kafka: Kafka) -> Iterator[Finding]:
    brokers = len(kafka.metadata().brokers)
    protocol = str(kafka.settings.bus.client.get("security.protocol", "plaintext")).upper()
    yield ok("kafka", f"{brokers} broker(s) at {kafka.settings.kafka}, over {protocol}.")


def registry(settings: Settings) -> Iterator[Finding]:
    if settings.schema_registry.url:
        try:
            Framing(settings.schema_registry).check()
        except Unreachable as error:
            raise Unreachable(f"{error}. {registry_advice(str(error))}") from error
        yield ok("registry", f"It answers. We write {settings.schema_registry.write}.")


def redis(settings: Settings) -> Iterator[Finding]:
    with closing(connect_redis(settings)) as client:
        keys = Keys(settings.bus.namespace)
        for key in (keys.marker(0), keys.figures_prefix):
            client.eval("return redis.call('EXISTS', KEYS[1])", 1, key)
        # INFO has the eviction policy too, and managed services that block CONFIG allow it.
        if isinstance(client, RedisCluster):
            nodes = {f"Node {node.name}": client.get_redis_connection(node).info() for node in client.get_primaries()}
        else:
            nodes = {"Redis": client.info()}
    findings = [finding for name, info in nodes.items() for finding in _node(name, info)]
    yield from findings or [ok("redis", f"{len(nodes)} server(s), which run scripts and evict nothing.")]


def _node(name: str, info: dict[str, Any]) -> Iterator[Finding]:
    limit, policy = info.get("maxmemory", 0), info.get("maxmemory_policy", "noeviction")
    if info.get("role") == "slave":
        yield fault("redis", f"{name} is a replica.", "Name the master, or its sentinels with redis+sentinel://.")
    if policy != "noeviction":
        # Our keys have no expiry, which the volatile policies look for.
        finding = fault if limit and policy.startswith("allkeys") else warning
        detail = f"{name} has the eviction policy {policy}. Each eviction of our keys makes a worker stop and rebuild."
        mend = "Run `CONFIG SET maxmemory-policy noeviction`, and put that in the server's settings."
        yield finding("redis", detail, mend)
    if limit and info["used_memory"] > _NEARLY_FULL * limit:
        detail = f"{name} uses {info['used_memory'] / limit:.0%} of its memory limit. When it is full, decisions stop."
        yield warning("redis", detail, "Raise maxmemory, or add nodes to the cluster.")

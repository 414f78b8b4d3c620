import secrets
from pathlib import Path

import pytest

from fraudstream.sandbox.servers import maven_build
from fraudstream.settings import Settings
from fraudstream_core.kafka.acls import grants
from fraudstream_schemas.topics import Topics
from tests.support.secured import Certificates, SecuredBroker, secured_redis

# The least that the manual gives a Redis user.
REDIS_RULES = "~{0}:* ~{{{0}:* +@all -@dangerous +info"


@pytest.fixture(scope="package")
def certificates(tmp_path_factory):
    return Certificates(tmp_path_factory.mktemp("tls") / "bank")


@pytest.fixture(scope="package")
def broker(tmp_path_factory, certificates):
    with SecuredBroker(tmp_path_factory.mktemp("broker"), certificates) as running:
        yield running


@pytest.fixture(scope="package")
def bank_jars():
    pom = Path(__file__).with_name("bank") / "pom.xml"
    return maven_build("Bank", pom, "dependency:copy-dependencies", "-DoutputDirectory=target")


@pytest.fixture
def namespace():
    return f"test-{secrets.token_hex(4)}"


@pytest.fixture
def redis(tmp_path, certificates, namespace):
    """Its `url` names a user who may touch only the namespace's keys."""
    secret = secrets.token_hex(8)
    user = f"user fraud on >{secret} {REDIS_RULES.format(namespace)}"
    server = secured_redis(tmp_path / "redis", certificates, user)
    server.start()
    server.settings = {"redis": server.url.replace("//", "//fraud@"), "redis_password": secret}
    yield server
    server.kill()


@pytest.fixture
def bank(broker, redis, namespace, tmp_path):
    """Makes settings for the secured servers, as a user with the grants that `allowed` chooses."""

    def settings(topics=None, bus=None, allowed=lambda grant: True, **others):
        names = {field: f"{namespace}.{field}" for field in Topics.model_fields} | (topics or {})
        bus = {"namespace": namespace, "partitions": 3, "client": client} | (bus or {})
        made = Settings(kafka=broker.scram, home=tmp_path / "home", topics=names, bus=bus, **redis.settings | others)
        if chosen := list(filter(allowed, grants(made))):
            broker.allow(namespace, chosen)
        return made

    client = broker.user(namespace)
    return settings

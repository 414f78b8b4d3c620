import os
import secrets
from contextlib import ExitStack

import pytest
from hypothesis import settings as hypothesis_settings

from fraudstream.offline.files import train_file
from fraudstream.sandbox.servers import sandbox
from fraudstream.settings import Settings
from fraudstream_producer.simulator.scenarios import Fraud, Scenario, simulate
from fraudstream_schemas.topics import Topics
from tests.support.detector import Detector
from tests.support.programs import installed
from tests.support.registry import registry_server, stand_in_server

hypothesis_settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
hypothesis_settings.load_profile("seeded")

KAFKA_IMAGE, REDIS_IMAGE = "confluentinc/cp-kafka:7.9.2", "redis:7.4.5"
SERVER_FIXTURES = {"servers", "registry", "infra", "standalone", "three_brokers", "broker", "redis", "postgres"}


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """A test that lacks a program fails, since a run of skipped tests would pass for a good one."""
    report = yield
    if report.skipped:
        report.outcome, report.longrepr = "failed", f"Run `make programs`, as no test may skip: {report.longrepr}"
    return report


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if SERVER_FIXTURES.intersection(item.fixturenames):
            item.add_marker(pytest.mark.servers)


@pytest.fixture(autouse=True)
def _apart_from_the_users_settings(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("FRAUDSTREAM_")]:
        monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session", autouse=True)
def _environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        # A test's servers do not live long enough to repay Java's optimising compiler.
        patch.setenv("JDK_JAVA_OPTIONS", "-XX:TieredStopAtLevel=1")
        # Card keys are made there.
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
        yield


def _docker_answers():
    import docker

    try:
        return docker.from_env(timeout=3).ping()
    except docker.errors.DockerException:
        return False


def _containers(stack):
    from testcontainers.community.kafka import KafkaContainer
    from testcontainers.community.redis import RedisContainer

    kafka = KafkaContainer(KAFKA_IMAGE).with_kraft()
    for setting in ("REPLICATION_FACTOR", "MIN_ISR", "NUM_PARTITIONS"):
        kafka.with_env(f"KAFKA_TRANSACTION_STATE_LOG_{setting}", "1")
    kafka, redis = stack.enter_context(kafka), stack.enter_context(RedisContainer(REDIS_IMAGE))
    return {
        "kafka": kafka.get_bootstrap_server(),
        "redis": f"redis://{redis.get_container_host_ip()}:{redis.get_exposed_port(6379)}",
    }


@pytest.fixture(scope="session")
def servers():
    """Real Kafka and Redis: containers where a Docker engine answers, else the sandbox."""
    with ExitStack() as stack:
        with installed():
            addresses = _containers(stack) if _docker_answers() else stack.enter_context(sandbox()).addresses
        yield addresses


@pytest.fixture(scope="session")
def registry(tmp_path_factory):
    """The URL of a real Schema Registry, for Avro and JSON Schema."""
    with installed(), registry_server(tmp_path_factory.mktemp("registry")) as server:
        yield server.url


@pytest.fixture(scope="session")
def protobuf_registry():
    """The URL of a stand-in, which takes Protobuf too."""
    with stand_in_server() as server:
        yield server.url


@pytest.fixture
def detector(servers, tmp_path):
    """An installation of its own on the shared servers, with its topics made."""
    name = f"test-{secrets.token_hex(4)}"
    topics = {field: f"{name}.{field}" for field in Topics.model_fields}
    settings = Settings(**servers, home=tmp_path / "home", topics=topics, bus={"namespace": name, "partitions": 3})
    with Detector(settings, tmp_path) as running:
        yield running


@pytest.fixture(scope="session")
def stream():
    """Sixty days of 300 cards, with enough fraud to train on."""
    fraud = (
        Fraud(pattern="stolen-cards", incidents=40),
        Fraud(pattern="tiny-charges", incidents=15),
        Fraud(pattern="compromised-merchants", incidents=2),
    )
    return simulate(Scenario(name="small", cards=300, days=60, fraud=fraud))


@pytest.fixture(scope="session")
def cut_ms(stream):
    """Where the first model's training ends."""
    return stream.time_at_share(0.75)


@pytest.fixture(scope="session")
def first_model(stream, cut_ms, tmp_path_factory):
    return train_file(stream, Settings.model_construct(), tmp_path_factory.mktemp("first"), cut_ms, lambda rows: None)

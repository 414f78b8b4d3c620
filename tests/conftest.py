import os
from pathlib import Path

import pytest
from hypothesis import settings as hypothesis_settings

from fraudstream.offline.files import train_file
from fraudstream.settings import Settings
from fraudstream_producer.simulator.scenario_schema import Fraud, Scenario
from fraudstream_producer.simulator.scenarios import simulate
from fraudstream_retrainer.training.trainer import TrainingPolicy
from tests.support.detector import isolated_detector
from tests.support.kernels import compile_kernels
from tests.support.registry import registry_server, stand_in_server
from tests.support.servers import start_servers
from tests.support.sharing import shared

hypothesis_settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
hypothesis_settings.load_profile("seeded")

SERVER_FIXTURES = {"servers", "registry", "infra", "own_broker", "three_brokers", "broker", "redis", "postgres"}
# These need no server, but train many models or simulate months of payments.
TRAINING_FILES = {
    Path(__file__).parent / name
    for name in (
        "evaluation/test_backtest.py",
        "investigation/test_links.py",
        "live/test_rehearsal.py",
        "retrainer/test_budget_over_time.py",
        "retrainer/test_promotion.py",
        "test_api.py",
    )
}


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Fails a test that skips, since a run of skipped tests would pass for a good one."""
    report = yield
    if report.skipped:
        report.outcome, report.longrepr = "failed", f"No test may skip: {report.longrepr}"
    return report


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Adds the markers `servers` and `training`, keeps each file on one xdist worker, and puts the longest first."""
    for item in items:
        if SERVER_FIXTURES.intersection(item.fixturenames):
            item.add_marker(pytest.mark.servers)
        if item.path in TRAINING_FILES:
            item.add_marker(pytest.mark.training)
        # Some tests of the secured broker compare all of its topics, so no two may run at once.
        item.add_marker(pytest.mark.xdist_group("secured-broker" if "broker" in item.fixturenames else item.path.stem))
    long_files = TRAINING_FILES | {item.path for item in items if item.get_closest_marker("servers")}
    items.sort(key=lambda item: ("broker" not in item.fixturenames, item.path not in long_files))
    # In a new checkout this compiles the link kernels beside the first model's, and before each console would.
    items.sort(key=lambda item: item.path.name != "test_links.py")


@pytest.fixture(autouse=True)
def _isolated_from_user_settings(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("FRAUDSTREAM_")]:
        monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session", autouse=True)
def _environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TESTS_FORK", os.environ.get("TESTS_FORK", "1"))
        # A test's servers do not live long enough to repay Java's optimising compiler.
        patch.setenv("JDK_JAVA_OPTIONS", "-XX:TieredStopAtLevel=1")
        # Card keys are made there.
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
        yield


@pytest.fixture(scope="session")
def servers(tmp_path_factory, request):
    """The addresses of the real Kafka and Redis that all tests share."""
    addresses = shared(tmp_path_factory, "servers", start_servers)
    # It compiles the kernels, which must come before the first child process.
    request.getfixturevalue("first_model")
    return addresses


@pytest.fixture(scope="session")
def registry(tmp_path_factory):
    """The URL of a real Schema Registry, for Avro and JSON Schema."""
    return shared(tmp_path_factory, "registry", lambda folder, stack: stack.enter_context(registry_server(folder)).url)


@pytest.fixture(scope="session")
def protobuf_registry():
    """The URL of a stand-in, which takes Protobuf too."""
    with stand_in_server() as server:
        yield server.url


@pytest.fixture
def detector(servers, tmp_path):
    """An installation of its own on the shared servers, with its topics made."""
    with isolated_detector(servers, tmp_path) as running:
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
    def train(folder, _):
        # Without discovery, since each test has a card key of its own, under which no fraud history was hashed.
        settings = Settings.model_construct(training=TrainingPolicy(discover=False))
        model = train_file(stream, settings, folder, cut_ms, lambda rows: None)
        compile_kernels(model, folder)
        return model

    return shared(tmp_path_factory, "first-model", train)

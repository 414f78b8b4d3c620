import os

import pytest

from fraudstream.sandbox.servers import NoServers
from tests.faults.infrastructure import Infrastructure


def _infra(folder, redis_nodes, replicated=False):
    try:
        with Infrastructure(folder, redis_nodes, replicated=replicated) as running:
            yield running
    except NoServers as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def standalone(tmp_path_factory):
    yield from _infra(tmp_path_factory.mktemp("infra"), 1)


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    yield from _infra(tmp_path_factory.mktemp("infra"), 3)


@pytest.fixture(scope="module")
def three_brokers(tmp_path_factory):
    yield from _infra(tmp_path_factory.mktemp("infra"), 1, replicated=True)


@pytest.fixture(scope="session", params=["standalone", pytest.param("cluster", marks=pytest.mark.long)])
def infra(request):
    """Kafka with one Redis server, and in the longer suite with a Redis Cluster of three."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def detector(infra, first_model):
    """An installation of its own, with a live model."""
    with infra.detector(partitions=3) as running:
        running.publish(first_model.records("first"))
        yield running

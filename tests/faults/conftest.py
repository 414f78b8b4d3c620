import os

import pytest

from fraudstream.sandbox.servers import NoServers
from tests.faults.rig import Rig


def _rig(folder, redis_nodes, replicated=False):
    try:
        with Rig(folder, redis_nodes, replicated=replicated) as running:
            yield running
    except NoServers as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def single(tmp_path_factory):
    yield from _rig(tmp_path_factory.mktemp("rig"), 1)


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    yield from _rig(tmp_path_factory.mktemp("rig"), 3)


@pytest.fixture(scope="module")
def three_brokers(tmp_path_factory):
    yield from _rig(tmp_path_factory.mktemp("rig"), 1, replicated=True)


@pytest.fixture(scope="session", params=["single", pytest.param("cluster", marks=pytest.mark.long)])
def rig(request):
    """Kafka with one Redis server, and in the longer suite with a Redis Cluster of three."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def detector(rig, first_model):
    """An installation of its own, with a live model."""
    with rig.detector(partitions=3) as running:
        running.publish(first_model.records("first"))
        yield running

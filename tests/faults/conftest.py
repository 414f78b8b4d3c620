import pytest

from tests.faults.infrastructure import Infrastructure


@pytest.fixture(scope="session")
def standalone(servers, tmp_path_factory):
    """The shared broker, and one Redis server that a test may stop or empty."""
    with Infrastructure(tmp_path_factory.mktemp("infra"), shared_kafka=servers["kafka"]) as running:
        yield running


@pytest.fixture(scope="module")
def own_broker(tmp_path_factory):
    """One broker and one Redis server, both of which a test may stop."""
    with Infrastructure(tmp_path_factory.mktemp("infra")) as running:
        yield running


@pytest.fixture(scope="session")
def redis_cluster(tmp_path_factory):
    """One broker and a Redis Cluster of three, all of which a test may stop."""
    with Infrastructure(tmp_path_factory.mktemp("infra"), redis_nodes=3) as running:
        yield running


@pytest.fixture(scope="module")
def three_brokers(tmp_path_factory):
    with Infrastructure(tmp_path_factory.mktemp("infra"), replicated=True) as running:
        yield running


@pytest.fixture(params=["standalone", pytest.param("redis_cluster", marks=pytest.mark.long)])
def infra(request):
    """Kafka with one Redis server, and in the long suite with a Redis Cluster."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def detector(infra, first_model):
    """An installation of its own, with a live model."""
    with infra.detector(partitions=3) as running:
        running.publish(first_model.records("first"))
        yield running

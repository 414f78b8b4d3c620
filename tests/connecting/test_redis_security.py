"""Real Redis with TLS and passwords: alone, behind a sentinel, and as a cluster."""

import json
from contextlib import ExitStack
from urllib.parse import quote

import pytest
from redis import Redis, RedisCluster

from fraudstream.operations.doctor import servers
from fraudstream.sandbox.processes import free_ports
from fraudstream.sandbox.servers import redis_server
from fraudstream.settings import Settings
from fraudstream_core.connection_errors import redis_advice
from fraudstream_core.redis_client import connect_redis
from fraudstream_schemas.errors import Unreachable
from tests.support.detector import Detector, eventually
from tests.support.rows import features_by_id, payment
from tests.support.secured import Certificates, password, secured_redis


@pytest.fixture
def started():
    with ExitStack() as stack:

        def start(server):
            server.start()
            stack.callback(server.kill)
            return server

        yield start


def client_of(server):
    return Redis.from_url(server.url, password=server.password, protocol=2)


def refusal(url, secret=None, **others):
    with pytest.raises(Unreachable) as raised:
        connect_redis(Settings(redis=url, redis_password=secret, **others))
    assert not any(each and each in str(raised.value) for each in (secret, *others.values()))
    return str(raised.value)


def test_a_password_may_be_in_the_url_or_a_setting_of_its_own(redis):
    assert connect_redis(Settings(redis=redis.url, redis_password=redis.password)).ping()
    assert connect_redis(Settings(redis=redis.url.replace("//", f"//:{quote(redis.password, safe='')}@"))).ping()


def test_each_way_to_fail_names_its_cause_and_no_password(redis, certificates, started, tmp_path):
    url, secret, strangers = redis.url, redis.password, Certificates(tmp_path / "strangers")
    assert "refused the credentials" in refusal(url, password())
    assert "refused the credentials" in refusal(url)
    assert "not trusted" in refusal(url.replace(certificates.ca, strangers.ca), secret)
    assert "another host name" in refusal(url.replace("127.0.0.1", "localhost"), secret)
    assert "missing" in refusal(url + ".absent", secret)
    assert "rediss://" in refusal(f"redis://127.0.0.1:{redis.port}", secret)
    assert "wants no password" in refusal(f"redis://127.0.0.1:{started(redis_server(tmp_path)).port}", secret)

    mutual = started(secured_redis(tmp_path / "mutual", certificates, "tls-auth-clients yes"))
    # Whether its alert or the closed socket is seen first is a race.
    for _ in range(20):
        assert "client certificate" in refusal(mutual.url, mutual.password)
    with_certificate = f"{mutual.url}&ssl_certfile={certificates.identity}"
    assert connect_redis(Settings(redis=with_certificate, redis_password=mutual.password)).ping()


@pytest.mark.parametrize(
    "cause",
    [
        "Connection closed by server",
        "Error 104 while writing to socket. Connection reset by peer",
        "Error 32 while writing to socket. Broken pipe",
        "Error 8 while writing to socket. EOF occurred in violation of protocol (_ssl.c:2427)",
    ],
)
def test_a_connection_that_is_only_closed_is_attributed_to_tls(cause):
    assert "client certificate" in redis_advice(cause, tls=True)
    assert "rediss://" in redis_advice(cause, tls=False)


def test_a_cluster_is_found_through_tls_and_a_password(certificates, started, tmp_path):
    secret, ports, nodes = password(), free_ports(2), []
    for port, slots in zip(ports, ((0, 8191), (8192, 16383)), strict=True):
        lines = "cluster-enabled yes", f"cluster-port {port}"
        nodes.append(started(secured_redis(tmp_path / str(port), certificates, *lines, secret=secret)))
        client_of(nodes[-1]).execute_command("CLUSTER ADDSLOTSRANGE", *slots)
    client_of(nodes[0]).execute_command("CLUSTER MEET", "127.0.0.1", nodes[1].port, ports[1])
    eventually(lambda: all(client_of(node).cluster("INFO")["cluster_state"] == "ok" for node in nodes))

    cluster = connect_redis(settings := Settings(redis=nodes[0].url, redis_password=secret))

    assert isinstance(cluster, RedisCluster)
    cluster.mset_nonatomic({f"key-{number}": number for number in range(20)})
    assert all(client_of(node).dbsize() for node in nodes)
    client_of(nodes[1]).config_set("maxmemory-policy", "allkeys-lru")
    (finding,) = servers.redis(settings)
    assert f"{nodes[1].port} has the eviction policy" in finding.detail


def test_a_failover_that_loses_writes_changes_no_feature(bank, first_model, certificates, started, tmp_path):
    master = started(secured_redis(tmp_path / "master", certificates, "repl-diskless-sync-delay 0"))
    follows = f"replicaof 127.0.0.1 {master.port}"
    replica = started(secured_redis(tmp_path / "replica", certificates, follows, secret=master.password))
    eventually(lambda: client_of(replica).info("replication")["master_link_status"] == "up")
    watching = (
        f"sentinel monitor cards 127.0.0.1 {master.port} 1",
        f'sentinel auth-pass cards "{master.password}"',
        "sentinel down-after-milliseconds cards 3000",
    )
    sentinel = started(secured_redis(tmp_path / "sentinel", certificates, *watching, sentinel=True))
    eventually(lambda: [each for each in client_of(sentinel).sentinel_slaves("cards") if each["runid"]])
    # The first sentinel is down.
    url = (
        f"rediss+sentinel://127.0.0.1:{free_ports(1)[0]},127.0.0.1:{sentinel.port}/cards?ssl_ca_certs={certificates.ca}"
    )
    secrets = {"redis_password": master.password, "sentinel_password": sentinel.password}
    assert "FRAUDSTREAM_SENTINEL_PASSWORD" in refusal(url, master.password, sentinel_password=password())
    misnamed = url.replace("/cards", "/crads")
    assert "no working master named crads" in refusal(misnamed, master.password, sentinel_password=sentinel.password)
    payments = [payment(number, number, card=f"c-{number % 7}") for number in range(90)]

    with Detector(bank(redis=url, **secrets), tmp_path) as detector:
        detector.publish(first_model.records("first"))
        worker = detector.start("aggregator", "scorer")
        detector.send(payments[:30])
        detector.checkpointed()
        # From here on the replica hears nothing, so it takes over without the next thirty.
        client_of(replica).config_set("masterauth", "wrong")
        client_of(master).client_kill_filter(_type="replica")
        detector.send(payments[30:60])
        detector.checkpointed()
        master.kill()
        detector.send(payments[60:])
        eventually(lambda: "Rebuilding partition" in worker.log.read_text())
        assert client_of(replica).info("replication")["role"] == "master"
        detector.checkpointed()

        decided = sorted(int(each["transaction_id"]) for each in detector.read(detector.topics.decisions))
        counts = {name: row["card_count_1h"] for name, row in detector.features().items()}
        assert decided == list(range(90))
        assert counts == {name: row["card_count_1h"] for name, row in features_by_id(payments).items()}
        assert json.loads(client_of(replica).get(f"{detector.settings.bus.namespace}:card:c-0"))["count_1h"] == 13
        assert not any(secret in worker.log.read_text() for secret in secrets.values())

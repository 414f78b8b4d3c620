"""While a server is away, a worker says why, and it resumes by itself."""

import json
from urllib.error import HTTPError, URLError
from urllib.request import ProxyHandler, build_opener

import pytest

from fraudstream.sandbox.processes import free_ports
from tests.support.detector import eventually, wait_for_log
from tests.support.rows import payment

pytestmark = pytest.mark.slow


def _get(port, path):
    try:
        answer = build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}{path}", timeout=30)
    except HTTPError as error:
        answer = error
    except URLError:
        return None, ""
    with answer:
        return answer.status, answer.read().decode()


@pytest.fixture(params=["own_broker", pytest.param("redis_cluster", marks=pytest.mark.long)])
def infra(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("server", ["Redis", "Kafka"])
def test_a_worker_waits_out_an_outage_and_never_scores_without_its_history(infra, detector, server):
    (port,) = free_ports(1)
    # In a new interpreter, so that its imports and its shutdown are in the log too.
    options = "--metrics", f"127.0.0.1:{port}", "--log-json"
    worker = detector.start("aggregator", "scorer", "retrainer", *options, fork=False)
    detector.send([payment("a")])
    detector.checkpointed()
    eventually(lambda: _get(port, "/health") == (200, '{"aggregator+scorer": "ok", "retrainer": "ok"}'))

    away = infra.redis.nodes if server == "Redis" else [infra.broker]
    for each in away:
        each.kill()
    try:
        wait_for_log(worker, f"Cannot reach {server}")
        assert eventually(lambda: (answer := _get(port, "/health"))[0] == 503 and server in answer[1])
        if server == "Redis":
            detector.send([payment("b", 1)])
            assert len(detector.read(detector.topics.decisions)) == 1
    finally:
        for each in away:
            each.start()
        infra.redis.wait_until_ready()
    detector.send([payment("b", 1)])

    assert len(detector.wait_for(detector.topics.decisions, 2)) == 2
    assert detector.features()["b"]["card_count_1h"] == 1
    eventually(lambda: _get(port, "/health")[0] == 200)
    assert 'fraudstream_decisions_total{role="aggregator+scorer"} 2.0' in _get(port, "/metrics")[1]
    assert _get(port, "/other")[0] == 404
    assert worker.stop() == 0
    assert {json.loads(line)["level"] for line in worker.log.read_text().splitlines()} == {"info", "warning"}

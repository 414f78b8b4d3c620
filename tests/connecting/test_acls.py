"""The ACLs that `fraudstream acls` prints are enough for everything, and each of them is used."""

import json
import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest

from fraudstream.sandbox.processes import free_ports
from fraudstream.sandbox.servers import java, kafka_jars
from fraudstream_core.kafka.acls import grants
from fraudstream_schemas.time import DAY_MS
from tests.support.detector import Detector, cli, eventually
from tests.support.rows import between, payment


@pytest.mark.slow
def test_the_printed_acls_are_all_that_is_needed_and_no_more(
    bank, bank_jars, broker, namespace, stream, cut_ms, first_model, tmp_path
):
    settings = bank(allowed=lambda grant: False, listen=f"127.0.0.1:{free_ports(1)[0]}")
    tool = [*java(), "-cp", f"{kafka_jars()}/*:{bank_jars}/*", "org.apache.kafka.tools.AclCommand"]
    Path("kafka-acls.sh").write_text(f'#!/bin/sh\nexec {shlex.join(tool)} "$@"\n')
    Path("kafka-acls.sh").chmod(0o755)
    Path("grant.sh").write_text(cli("acls", f"User:{namespace}", environment=settings.environment()).stdout)
    with_tool = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    subprocess.run(["sh", "-e", "grant.sh", "--bootstrap-server", broker.inside], env=with_tool, check=True)

    with Detector(settings, tmp_path) as detector:
        detector.publish(first_model.records("first"))
        roles = [detector.start("aggregator"), detector.start("scorer", "retrainer", "console")]
        eventually(lambda: all(map(detector.kafka.members, ("aggregator", "scorer", "retrainer"))))
        detector.replay(between(stream, cut_ms - 20 * DAY_MS, cut_ms + 4 * DAY_MS), decide_from_ms=cut_ms)
        detector.send([b"broken"])
        for topic in (detector.topics.alerts, detector.topics.drift, detector.topics.dead_letters):
            detector.wait_for(topic, 1)
        assert detector.cli_json("status", "--seconds", "0")["dead_letters"] == 1
        assert detector.cli_json("doctor")["faults"] == 0
        assert all(role.running for role in roles)

    # In these requests Kafka only tells what is allowed, or tries a wider right before the one that we have.
    asking = "request = (Metadata|DescribeGroups)|resource = (Cluster|Topic:LITERAL:hardcode)"
    rulings = "\n".join(line for line in broker.rulings(namespace) if not re.search(asking, line))
    used = set(re.findall(r"is Allowed operation = (\w+) .*resourceName=([^,]+),.*operation=\1,", rulings))
    assert used == {(grant.operation, grant.name) for grant in grants(settings)}
    assert "is Denied" not in rulings


def test_rekeying_only_reads_the_banks_topic(bank, broker, namespace, first_model, tmp_path):
    broker.create_topic(source := f"{namespace}-bank.payments")
    settings = bank(allowed=lambda grant: not grant.only_for or grant.operation == "CREATE", rekey_from=source)
    administrator = Detector(settings.on_sandbox(broker.inside, settings.redis.get_secret_value()), tmp_path)
    with Detector(settings, tmp_path) as detector:
        detector.publish(first_model.records("first"))
        worker = detector.start("aggregator", "scorer")
        administrator.send([json.dumps(payment(number, number)) for number in range(20)], source)
        assert len(administrator.wait_for(detector.topics.decisions, 20)) == 20
        assert "Waiting to start again" not in worker.log.read_text()

"""A real broker with TLS, SCRAM, client certificates and the authorizer."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from confluent_kafka import KafkaError

from fraudstream.settings import Settings
from fraudstream_core.kafka.admin import create_topics
from fraudstream_core.kafka.cluster import Kafka
from fraudstream_schemas.errors import FraudstreamError, Unreachable
from tests.support.detector import cli, eventually
from tests.support.secured import Certificates, password


def test_each_way_to_fail_names_its_cause_and_no_password(broker, certificates, namespace, tmp_path):
    user, strangers = broker.user(namespace), Certificates(tmp_path / "strangers")
    tls = {"security.protocol": "SSL", "ssl.ca.location": certificates.ca}
    wrong = user | {"sasl.password": password()}

    def identity(file):
        return tls | {"ssl.certificate.location": file, "ssl.key.location": file}

    cases = [
        (broker.scram, user, "connected"),
        (broker.mutual, identity(certificates.identity), "connected"),
        (broker.scram, wrong, "refused the credentials"),
        (broker.scram, user | {"sasl.mechanism": "PLAIN"}, "supported mechanisms: SCRAM-SHA-512"),
        (broker.scram, user | {"ssl.ca.location": strangers.ca}, "certificate is not trusted"),
        (broker.scram.replace("127.0.0.1", "localhost"), user | {"broker.address.family": "v4"}, "another host name"),
        (broker.scram, user | {"ssl.ca.location": "absent.pem"}, "ssl.ca.location failed"),
        (broker.scram, {}, "wants TLS or SASL"),
        (broker.scram, tls, "wants TLS or SASL"),
        (broker.inside, user, "does not seem to speak TLS"),
        (broker.mutual, tls, "wants a client certificate"),
        (broker.mutual, identity(strangers.identity), "wants a client certificate"),
    ]

    def outcome(case):
        try:
            return Kafka(Settings(kafka=case[0], bus={"client": case[1]})).missing_topics() and "connected"
        except FraudstreamError as error:
            return str(error)

    # Each failure takes a timeout, so they wait together.
    with ThreadPoolExecutor(len(cases)) as pool:
        for (_, _, cause), words in zip(cases, pool.map(outcome, cases), strict=True):
            assert cause in words
            assert user["sasl.password"] not in words and wrong["sasl.password"] not in words


def test_the_clients_own_debug_log_can_be_had_and_holds_no_password(bank):
    settings = bank()
    create_topics(Kafka(settings))
    done = cli("dead-letters", "list", environment=settings.environment() | {"FRAUDSTREAM_BUS__CLIENT__DEBUG": "all"})
    assert done.returncode == 0
    assert "SCRAM" in done.stderr
    assert settings.bus.client["sasl.password"] not in done.stderr


@pytest.mark.parametrize("field", ["transactions", "labels", "decisions", "alerts"])
def test_a_misspelt_topic_of_the_banks_stops_the_start_and_nothing_is_created(bank, broker, namespace, field):
    broker.create_topic(f"{namespace}.bank.payments")
    before = broker.topics()
    # As the administrator, whom no ACL would stop.
    settings = bank({field: f"{namespace}.bank.paymnets"}, {"client": {}}).model_copy(update={"kafka": broker.inside})
    with pytest.raises(Unreachable, match=rf"topics.{field} \(is it {namespace}.bank.payments\?\)"):
        create_topics(Kafka(settings))
    assert broker.topics() == before


def test_a_topic_to_rekey_is_never_created_but_its_copy_is(bank, broker, namespace):
    settings = bank({"transactions": f"{namespace}.keyed"}, rekey_from=f"{namespace}.source")
    with pytest.raises(Unreachable, match="Correct rekey_from"):
        create_topics(Kafka(settings))
    broker.create_topic(f"{namespace}.source")
    create_topics(Kafka(settings))
    assert f"{namespace}.keyed" in broker.topics()


def test_renamed_topics_are_created_when_claimed_and_one_that_exists_keeps_its_shape(bank, broker, namespace):
    broker.create_topic(f"{namespace}.acme.payments", partitions=2)
    renamed = {"transactions": f"{namespace}.acme.payments", "alerts": f"{namespace}.acme.alerts"}
    kafka = Kafka(bank(renamed, {"own_topics": [f"{namespace}.acme.*"]}))
    create_topics(kafka)
    assert [len(kafka.partitions(name)) for name in renamed.values()] == [2, 3]


def test_no_client_of_ours_makes_the_broker_create_a_topic(broker, namespace):
    kafka, errors = Kafka(Settings(kafka=broker.inside)), []
    producer = kafka.producer(on_delivery=lambda error, _: errors.append(error.code()), **{"message.timeout.ms": 1_000})
    producer.produce(f"{namespace}.produced", b"x")
    consumer = kafka.consumer()
    consumer.subscribe([f"{namespace}.consumed"])
    assert eventually(lambda: consumer.poll(1) is not None)
    consumer.close()
    kafka.admin.list_topics(f"{namespace}.listed", 30)
    producer.flush(30)
    assert errors == [KafkaError._MSG_TIMED_OUT]

    # The broker does create one for a client that lets it.
    broker.admin.list_topics(f"{namespace}.invited", 30)
    eventually(lambda: f"{namespace}.invited" in broker.topics())
    assert {name for name in broker.topics() if name.startswith(namespace)} == {f"{namespace}.invited"}


def test_a_topic_that_acls_hide_is_not_called_missing(bank, broker, namespace):
    broker.create_topic(hidden := f"{namespace}.bank.payments")
    with pytest.raises(Unreachable, match=rf"does not let this user see the topic {hidden}.*fraudstream acls"):
        create_topics(Kafka(bank({"transactions": hidden}, allowed=lambda grant: grant.name != hidden)))


def test_a_user_who_may_not_create_topics_is_told_so(bank):
    with pytest.raises(FraudstreamError, match=r"Cannot see or create the topic .*fraudstream acls"):
        create_topics(Kafka(bank(allowed=lambda grant: grant.operation != "CREATE")))

"""A user who may not read its topics' settings still finds their size limits."""

from tests.support.detector import Detector
from tests.support.rows import payment


def test_a_backlog_is_decided_under_a_size_limit_that_may_not_be_read(bank, broker, namespace, first_model, tmp_path):
    broker.create_topic(f"{namespace}.decisions", config={"max.message.bytes": "50000"})
    broker.create_topic(f"{namespace}.features", config={"max.message.bytes": "100000"})
    settings = bank(allowed=lambda grant: grant.operation != "DESCRIBE_CONFIGS")
    # Compressed, these batches would fit, and none would be refused.
    settings.bus.client["compression.type"] = "none"
    with Detector(settings, tmp_path) as detector:
        detector.publish(first_model.records("first"))
        detector.send([payment(number, number, card=f"c-{number % 50}") for number in range(5_000)])
        worker = detector.start("aggregator", "scorer")
        detector.drain()
        assert len(detector.wait_for(detector.topics.decisions, 5_000)) == 5_000
        assert "Kafka refused a batch as too large" in worker.log.read_text()

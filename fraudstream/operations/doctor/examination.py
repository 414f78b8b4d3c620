"""Runs the checks in order. One that cannot be made is a finding, and the others go on."""

from collections.abc import Iterable

from fraudstream.operations.doctor import clocks, servers, topics
from fraudstream.operations.doctor.findings import Finding, fault
from fraudstream.operations.doctor.sample import Sample
from fraudstream.settings import Settings
from fraudstream_core.kafka.acls import GRANT
from fraudstream_core.kafka.cluster import Kafka
from fraudstream_core.kafka.transport import KafkaFailure
from fraudstream_core.redis_client import REDIS_ERRORS
from fraudstream_schemas.errors import FraudstreamError


def examine(kafka: Kafka[Settings], sample_size: int) -> list[Finding]:
    findings: list[Finding] = []

    def attempt(check: str, found: Iterable[Finding]) -> bool:
        """Collects the findings of a check, and returns whether it ran to its end."""
        try:
            findings.extend(found)
        except KafkaFailure as error:
            advice = f"{GRANT}." if GRANT in str(error) else "Look at the brokers, and try again."
            findings.append(fault(check, str(error).removesuffix(f" {advice}"), advice))
        except REDIS_ERRORS as error:
            findings.append(fault(check, f"Redis failed: {error}", servers.REDIS_NEEDS))
        except FraudstreamError as error:
            # Our errors give the cause, and then what to do.
            detail, stop, mend = str(error).partition("). " if "). " in str(error) else ". ")
            findings.append(fault(check, detail + stop.strip(), mend or "Check its settings."))
        else:
            return True
        return False

    settings = kafka.settings
    redis_answers = attempt("redis", servers.redis(settings))
    registry_answers = attempt("registry", servers.registry(settings))
    if not attempt("kafka", servers.kafka(kafka)):
        return findings
    missing = kafka.missing_topics()
    present = {purpose: plan for purpose, plan in kafka.plans.items() if plan not in missing}
    attempt("topics", topics.partitions_and_replicas(kafka, present, missing))
    attempt("acls", topics.permissions(kafka, present))
    attempt("retention", topics.retention(kafka, present))
    attempt("offsets", topics.offset_gaps(kafka, present))
    if "control" in present:
        attempt("watermark", clocks.closed_days(kafka))
    attempt("clocks", clocks.timestamps(kafka, present))
    if redis_answers:
        attempt("clocks", clocks.card_state(kafka, present))
    sample = Sample(kafka, present, sample_size)
    attempt("card key", sample.card_key())
    attempt("model", sample.live_model())
    if registry_answers:
        attempt("records", sample.transactions())
        attempt("labels", sample.labels())
    return findings

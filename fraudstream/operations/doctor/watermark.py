"""Whether the retrainer has closed days that have yet to come."""

from collections.abc import Iterator

from fraudstream.operations.doctor.findings import Finding, fault
from fraudstream_core.kafka.cluster import Kafka
from fraudstream_retrainer.store.journal import closed_until_ms
from fraudstream_schemas.limits import CLOCK_SKEW_MS
from fraudstream_schemas.time import to_date, wall_clock_ms


def closed_days(kafka: Kafka) -> Iterator[Finding]:
    for commit in kafka.commits("retrainer", kafka.topics.control).values():
        if (time_ms := closed_until_ms(commit.metadata)) > wall_clock_ms() + CLOCK_SKEW_MS:
            detail = f"The retrainer has closed days until {to_date(time_ms)}, so it reports and learns nothing."
            yield fault("watermark", detail, "Check its clock, and start it again: it then opens those days.")

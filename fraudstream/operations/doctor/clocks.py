"""Checks for times in the future: in the transactions topic, in Redis, and in the retrainer's watermark."""

from collections.abc import Iterator
from contextlib import closing

from fraudstream.operations.doctor.findings import Finding, fault, ok
from fraudstream.operations.doctor.topics import Plans
from fraudstream_aggregator.state.redis_store import PartitionStore
from fraudstream_aggregator.state.watermark import in_the_future
from fraudstream_core.kafka.cluster import Kafka
from fraudstream_core.redis_client import connect_redis
from fraudstream_retrainer.store.journal import closed_until_ms
from fraudstream_schemas.limits import CLOCK_SKEW_MS
from fraudstream_schemas.time import HOUR_MS, to_date, wall_clock_ms


def timestamps(kafka: Kafka, present: Plans) -> Iterator[Finding]:
    """Looks up future timestamps in Kafka's time index, which finds those that a sample would miss."""
    if not (plan := present.get("rekey_from" if "rekey_from" in kafka.plans else "transactions")):
        return
    if found := sorted(kafka.offsets_for_time(plan.name, wall_clock_ms() + HOUR_MS).items()):
        yield fault(
            "clocks",
            f"{plan.name} has records that are stamped over an hour in the future, in {len(found)} partition(s): the "
            f"first is offset {found[0][1]} of partition {found[0][0]}. Payments over 24 hours ahead are dead letters.",
            "Set the producer's clock right. To have Kafka refuse such records, run kafka-configs.sh --alter --topic "
            f"{plan.name} --add-config message.timestamp.after.max.ms={HOUR_MS}",
        )
    else:
        yield ok("clocks", f"No record of {plan.name} is stamped in the future.")


def card_state(kafka: Kafka, present: Plans) -> Iterator[Finding]:
    partitions = kafka.partitions(kafka.topics.transactions) if "transactions" in present else []
    with closing(connect_redis(kafka.settings)) as redis:
        stored = {each: PartitionStore(redis, kafka.settings.bus.namespace, each, "").peek([]) for each in partitions}
    clocks = {partition: found[0].event_clock for partition, found in stored.items() if found}
    if ahead := [each for each, clock in clocks.items() if clock is not None and in_the_future(clock, wall_clock_ms())]:
        yield fault(
            "clocks",
            f"The Redis state of partition(s) {', '.join(map(str, ahead))} is dated in the future, so cards there have "
            "lost their history.",
            "Restart the workers. They build that state again from the log, without the payments that are ahead.",
        )


def closed_days(kafka: Kafka) -> Iterator[Finding]:
    """Checks that the retrainer has closed no day that has yet to come."""
    for commit in kafka.commits("retrainer", kafka.topics.control).values():
        if (time_ms := closed_until_ms(commit.metadata)) > wall_clock_ms() + CLOCK_SKEW_MS:
            detail = f"The retrainer has closed days until {to_date(time_ms)}, so it reports and learns nothing."
            yield fault("watermark", detail, "Check its clock, and start it again: it then opens those days.")

"""Whether a producer's clock has run ahead: in the transactions topic, or in the card state that Redis holds."""

from collections.abc import Iterator
from contextlib import closing

from fraudstream.operations.doctor.findings import Finding, fault, ok
from fraudstream.operations.doctor.topics import Plans
from fraudstream_aggregator.state.redis_store import PartitionStore
from fraudstream_aggregator.state.watermark import in_the_future
from fraudstream_core.kafka.cluster import Kafka
from fraudstream_core.redis_client import connect_redis
from fraudstream_schemas.time import HOUR_MS, wall_clock_ms


def timestamps(kafka: Kafka, present: Plans) -> Iterator[Finding]:
    """Kafka's index finds them anywhere in the topic, where a sample would not."""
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
    clocks = {partition: found[0].clock for partition, found in stored.items() if found}
    if ahead := [each for each, clock in clocks.items() if clock is not None and in_the_future(clock, wall_clock_ms())]:
        yield fault(
            "clocks",
            f"The Redis state of partition(s) {', '.join(map(str, ahead))} is dated in the future, so cards there have "
            "lost their history.",
            "Restart the workers. They build that state again from the log, without the payments that are ahead.",
        )

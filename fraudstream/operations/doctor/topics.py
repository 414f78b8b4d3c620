"""Checks that the topics exist, may be used, and keep what the detector needs of them."""

from collections.abc import Iterator

from fraudstream.consumer_groups import input_topics, is_fused
from fraudstream.operations.doctor.findings import Finding, fault, ok, warning
from fraudstream.run.lost_offsets import offsets_are_lost
from fraudstream_core.kafka.acls import GRANT, grants
from fraudstream_core.kafka.admin import allowed_operations, may_join
from fraudstream_core.kafka.cluster import Kafka
from fraudstream_core.kafka.size_limits import SMALLEST_LIMIT
from fraudstream_core.kafka.topics import (
    FOREVER,
    LARGE_RECORDS,
    TopicPlan,
    known_brokers,
    least_replicas,
    min_insync_replicas,
)
from fraudstream_schemas.time import DAY_MS

# The topics that exist, by their purpose.
Plans = dict[str, TopicPlan]

# What goes wrong if a topic's retention is short.
_IF_SHORT = {
    "transactions": "If Redis is lost, the windows cannot be rebuilt from it without `fraudstream warm`.",
    "features": "A retrainer that is down for longer misses payments for good.",
    "labels": "A retrainer that is down for longer, or a new one, misses labels for good.",
    "dead_letters": "Older dead letters cannot be sent again.",
}


def partitions_and_replicas(kafka: Kafka, present: Plans, missing: list[TopicPlan]) -> Iterator[Finding]:
    findings, to_create = [], []
    for plan in missing:
        cause, mend = kafka.why_missing(plan.name)
        if plan.ours and GRANT not in mend:
            to_create.append(plan.name)
        else:
            findings.append(fault("topics", f"Kafka {cause}.", f"{mend}."))
    if to_create:
        detail = f"These topics of ours do not exist yet: {', '.join(to_create)}."
        findings.append(warning("topics", detail, "`fraudstream run` and `fraudstream train --promote` create them."))
    cluster = kafka.metadata()
    least = least_replicas(kafka.settings.bus, known_brokers(cluster))
    for purpose, plan in present.items():
        partitions = list(cluster.topics[plan.name].partitions.values())
        if purpose == "control" and len(partitions) > 1:
            detail = f"{plan.name} has {len(partitions)} partitions, so its records have no one order."
            findings.append(fault("topics", detail, "Create it again with one partition, and promote the model again."))
        if any(partition.leader < 0 for partition in partitions):
            findings.append(fault("topics", f"A partition of {plan.name} has no leader.", "Start its broker."))
        if (replicas := min(len(partition.replicas) for partition in partitions)) < least:
            harm = "it goes down with one broker" if replicas == 1 else "it outlasts fewer lost brokers than it could"
            detail = f"{plan.name} has {replicas} of {least} replicas, so {harm}."
            in_sync = min_insync_replicas(kafka.settings.bus, least)
            mend = f"Add replicas with kafka-reassign-partitions.sh, and then set min.insync.replicas={in_sync}."
            findings.append(warning("topics", detail, mend))
        elif any(len(partition.isrs) < len(partition.replicas) for partition in partitions):
            findings.append(warning("topics", f"A replica of {plan.name} is out of sync.", "Look at its broker."))
    yield from findings or [ok("topics", f"All {len(present)} exist.")]


def permissions(kafka: Kafka, present: Plans) -> Iterator[Finding]:
    """Checks the ACLs on topics and groups. Kafka does not reveal those on transactional ids."""
    allowed, group = allowed_operations(kafka, [plan.name for plan in present.values()]), kafka.group("aggregator")
    lacking: dict[str | None, list[str]] = {}
    for grant in grants(kafka.settings):
        if grant.name in allowed and grant.operation in {"READ", "WRITE"} - allowed[grant.name]:
            lacking.setdefault(grant.only_for, []).append(f"{grant.operation.lower()} {grant.name}")
    if not may_join(kafka, group):
        lacking.setdefault(None, []).append(f"join the group {group}")
    for purpose, actions in lacking.items():
        detail = f"This user may not {' or '.join(actions)}."
        if purpose:
            yield warning("acls", f"{detail} That is needed only for {purpose}.", f"{GRANT}.")
        else:
            yield fault("acls", detail, f"{GRANT}.")
    if not lacking:
        yield ok("acls", "This user may read and write the topics as needed.")


def retention(kafka: Kafka, present: Plans) -> Iterator[Finding]:
    configs = kafka.topic_configs([plan.name for plan in present.values()])
    findings, hidden, cluster = list[Finding](), [], kafka.metadata()
    for purpose, plan in present.items():
        if (config := configs.get(plan.name)) is None:
            hidden.append(plan.name)
        else:
            findings += _topic_retention(purpose, plan, config, kafka.settings.state_retention_ms)
            replicas = min(len(partition.replicas) for partition in cluster.topics[plan.name].partitions.values())
            in_sync = min(replicas, min_insync_replicas(kafka.settings.bus, replicas))
            if (found := int(config.get("min.insync.replicas", in_sync))) < in_sync:
                detail = f"{plan.name} takes a record that only {found} of {replicas} replicas have, and may lose it."
                findings.append(warning("retention", detail, _alter(plan, f"min.insync.replicas={in_sync}")))
    if hidden:
        detail = f"Not checked, since this user may not read the settings of {', '.join(hidden)}."
        findings.append(warning("retention", detail, "Allow DescribeConfigs on them."))
    yield from findings or ([ok("retention", "Each topic keeps what the detector needs.")] if present else [])


def offset_gaps(kafka: Kafka, present: Plans) -> Iterator[Finding]:
    if {*input_topics(kafka).values()} <= {plan.name for plan in present.values()}:
        for role in input_topics(kafka):
            # Without offsets of its own, a scorer's check reads the whole features topic.
            if (role != "scorer" or not is_fused(kafka)) and offsets_are_lost(kafka, role):
                detail = f"The group {kafka.group(role)} has lost its offsets, so the {role} will not start."
                yield fault("offsets", detail, "Run `fraudstream restore-offsets`.")
    for role, purpose in (("aggregator", "transactions"), ("rekeyer", "rekey_from")):
        if plan := present.get(purpose):
            firsts, committed = kafka.offsets(plan.name, end=False), kafka.committed(role, plan.name)
            if lost := sum(max(0, firsts[partition] - offset) for partition, offset in committed.items()):
                detail = f"{lost:,} offsets of {plan.name} were deleted before the {role} handled them."
                mend = "Send those payments again if you can, and then start it once with --skip-gap."
                yield fault("offsets", detail, mend)


def _alter(plan: TopicPlan, change: str) -> str:
    return f"kafka-configs.sh --alter --topic {plan.name} --add-config {change}"


def _topic_retention(purpose: str, plan: TopicPlan, config: dict[str, str], history_ms: int) -> Iterator[Finding]:
    policy, kept_ms = config.get("cleanup.policy", "delete"), int(config.get("retention.ms", FOREVER))
    limited = int(config.get("retention.bytes", FOREVER)) != FOREVER
    if purpose in LARGE_RECORDS and (max_bytes := int(config.get("max.message.bytes", 2**31))) < SMALLEST_LIMIT:
        detail = f"{plan.name} takes records of at most {max_bytes:,} bytes, and ours are larger."
        yield fault("retention", detail, _alter(plan, "max.message.bytes=1048588"))
    if plan.compacted:
        if "delete" in policy and (kept_ms != FOREVER or limited):
            detail = f"{plan.name} expires its records, and with them the live model."
            yield fault("retention", detail, _alter(plan, "cleanup.policy=compact"))
    elif "compact" in policy and purpose != "labels":
        detail = f"{plan.name} is compacted, so it keeps only the last record of each key and takes none without."
        yield fault("retention", detail, _alter(plan, "cleanup.policy=delete"))
    elif purpose in _IF_SHORT and "delete" in policy:
        if kept_ms != FOREVER and (kept_ms < history_ms or purpose == "dead_letters"):
            detail = f"{plan.name} keeps {kept_ms / DAY_MS:.3g} days. {_IF_SHORT[purpose]}"
            yield warning("retention", detail, _alter(plan, f"retention.ms={plan.retention_ms}"))
        if limited:
            detail = f"{plan.name} is limited by size, so it may keep less than its time. {_IF_SHORT[purpose]}"
            yield warning("retention", detail, _alter(plan, "retention.bytes=-1"))

"""What each role's consumer group reads, and whether the aggregator's workers also score."""

from fraudstream_aggregator.service import UNSCORED
from fraudstream_core.kafka.cluster import Kafka
from fraudstream_core.kafka.transport import Transport

_FUSED_CLIENT, _APART_CLIENT = "fraudstream-aggregator+scorer", "fraudstream-aggregator"


def input_topics(kafka: Transport) -> dict[str, str]:
    """The topic that each role reads as a group."""
    rekeyer = {"rekeyer": source} if (source := kafka.settings.rekey_from) else {}
    return rekeyer | {"aggregator": kafka.topics.transactions, "scorer": kafka.topics.features}


def is_fused(kafka: Kafka) -> bool:
    """Whether the aggregator's workers are all fused. If none runs under a client id of ours, its last commits tell."""
    if clients := {_FUSED_CLIENT, _APART_CLIENT}.intersection(kafka.client_ids("aggregator")):
        return clients == {_FUSED_CLIENT}
    commits = kafka.commits("aggregator", kafka.topics.transactions).values()
    return bool(commits) and all(commit.metadata != UNSCORED for commit in commits)

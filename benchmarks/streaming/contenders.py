"""Who takes part, and with which tuning."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tuning:
    """What a peer's operator would choose by the goal. fraudstream runs with its defaults throughout."""

    commit_ms: int
    threads: int = 1

    def __str__(self) -> str:
        return f"commit every {self.commit_ms:,} ms" + (f", {self.threads} threads" if self.threads > 1 else "")


@dataclass(frozen=True)
class Contender:
    name: str
    title: str
    # The warm-up of a rate run ends after this long, or after a third of the load.
    warm_seconds: float = 3
    # Sent at full speed before a latency run.
    warm_records: int = 50_000
    # Then paced like the rest, and not counted.
    settling_seconds: int = 2
    # Set for the default configuration, and missing for the common job.
    alert_share: float | None = None
    # Features that it computes besides the default ones.
    extra_features: tuple[str, ...] = ()
    # They form one consumer group.
    processes: int = 1
    # Each round runs all of these, and the best counts.
    for_rate: tuple[Tuning | None, ...] = (None,)
    for_low_rate: tuple[Tuning | None, ...] = (None,)
    for_high_rate: tuple[Tuning | None, ...] = (None,)

    def named(self, tuning: Tuning | None) -> str:
        return f"{self.title}, {tuning}" if tuning else self.title


BARE = Contender("bare", "Bare loop")
COLUMNAR = Contender("columnar", "Columnar loop")
OURS = Contender("fraudstream", "fraudstream")
# 300,000 payments fill the 30-day windows of 5,000 cards.
DEFAULT = Contender("default", "fraudstream, default configuration", 5, 300_000, alert_share=0.01)
ALERTING = Contender("alerting", "fraudstream, every transaction alerting", alert_share=1.0)
QUIX = Contender(
    "quix",
    "Quix Streams",
    warm_records=20_000,
    for_rate=(Tuning(1_000),),
    for_low_rate=(Tuning(5), Tuning(20)),
    for_high_rate=(Tuning(30), Tuning(80), Tuning(200)),
)
# The warm-up outlasts the rebalance in which the second process joins.
QUIX_PAIR = Contender("quix2", "Quix Streams, two processes", warm_seconds=10, processes=2, for_rate=QUIX.for_rate)
STREAMS = Contender(
    "streams",
    "Kafka Streams",
    warm_seconds=15,
    warm_records=500_000,
    settling_seconds=5,
    for_rate=(Tuning(1_000), Tuning(1_000, threads=2)),
    for_low_rate=(Tuning(5), Tuning(20)),
    for_high_rate=(Tuning(15), Tuning(40, threads=2), Tuning(100)),
)
PEERS = (QUIX, STREAMS)
RATE_PEERS = (QUIX, QUIX_PAIR, STREAMS)
WITHOUT_REDIS = (BARE, COLUMNAR, *RATE_PEERS)
CONTENDERS = (BARE, COLUMNAR, OURS, DEFAULT, ALERTING, *RATE_PEERS)

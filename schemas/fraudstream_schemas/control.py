"""Records on the control topic: the one way by which the fast path learns anything."""

import re
from collections.abc import Iterable
from datetime import datetime
from typing import ClassVar

import msgspec
from msgspec import Struct

from fraudstream_schemas.errors import require_format
from fraudstream_schemas.events import Action
from fraudstream_schemas.time import DAY_MS, Duration, to_ms

CONTROL_FORMAT = 1
# In base64, a chunk fits any control topic: the least that one must take is 32 KiB.
CHUNK_BYTES = 16 * 1024
# A payment that scores this much is more likely fraud than not, so no budget may allow it.
MAX_REVIEW_THRESHOLD = 0.5
# Workers hold the fraud history of this many days, and give an older row none.
HISTORY_DAYS_IN_FORCE = 3
MAX_DAILY_WINDOW = Duration("30d")
# The fields of the entities whose daily outcomes a record holds if it names none, and a worker if it has no record.
DEFAULT_ENTITIES: tuple[tuple[str, ...], ...] = (("merchant_id",),)


class Record(Struct, tag_field="type", kw_only=True, frozen=True):
    # The template of the Kafka key, in which `0` is the record. Compaction keeps the newest record of each key.
    KEY: ClassVar[str]
    format: int = CONTROL_FORMAT

    @property
    def key(self) -> str:
        return self.KEY.format(self)


class Chunk(Record, tag="chunk", frozen=True):
    """A piece of a blob. All pieces come before the record that names the blob."""

    KEY = "{0.blob}/{0.index}"
    blob: str
    index: int
    count: int
    data: bytes


class Thresholds(Struct, frozen=True):
    """A score at or above a threshold gets its decision. Without `decline`, nothing is declined."""

    review: float
    decline: float | None = None


class FeatureRequest(Struct, frozen=True):
    """The features that a model or a rule needs, and the fields of each entity among them that is not built in."""

    names: tuple[str, ...]
    entities: dict[str, tuple[str, ...]] = {}
    time_zone: str | None = None


class Release(Record, tag="release", frozen=True):
    """Puts a model in force from an event time, or with none for every record scored from now on."""

    KEY = "release/{0.id}"
    id: str
    model: str
    thresholds: Thresholds
    effective_from: datetime | None
    why: str
    # Whether it undoes the promotion of the live model. Releases stored without this field said so in `why`.
    rollback: bool | None = None
    features: FeatureRequest | None = None

    def __post_init__(self) -> None:
        # This also runs on decoding, and so upgrades a release that an earlier version stored.
        if self.rollback is None:
            msgspec.structs.force_setattr(self, "rollback", self.why.startswith("rolled back"))
        if not self.thresholds.review <= MAX_REVIEW_THRESHOLD:
            capped = Thresholds(MAX_REVIEW_THRESHOLD, self.thresholds.decline)
            msgspec.structs.force_setattr(self, "thresholds", capped)

    @property
    def blob(self) -> str:
        """The name of the bundle's blob, which all releases of a model share."""
        return f"model/{self.model}"

    @property
    def own_blob(self) -> str:
        """The name under which earlier versions stored a copy of the bundle with each release."""
        return f"bundle/{self.id}"


class Pin(Record, tag="pin", frozen=True):
    """Whether the retrainer must leave the live model in place."""

    KEY = "pin"
    pinned: bool


class OutcomeChanges(Record, tag="merchant_changes", frozen=True):
    """The daily counts of known outcomes that changed since the last such record, or all of them if `whole`."""

    KEY = "merchants/{0.version}"
    version: str
    effective_from: datetime
    matured_until: datetime
    whole: bool = False
    entities: tuple[tuple[str, ...], ...] = DEFAULT_ENTITIES
    # Beside a bundle, this tells apart the card keys under which values may have been hashed.
    key_check: str = ""

    @property
    def blob(self) -> str:
        return f"tallies/{self.version}"

    def expired(self, latest: "OutcomeChanges") -> bool:
        """Whether all its statistics lie before the windows of every version still in force."""
        reach_ms = MAX_DAILY_WINDOW.ms + HISTORY_DAYS_IN_FORCE * DAY_MS
        return to_ms(self.effective_from) <= to_ms(latest.matured_until) - reach_ms


class ReportWindow(Struct, frozen=True):
    """An entity's fields, and the length of a window over its reported frauds."""

    fields: tuple[str, ...]
    ms: int


class FraudReports(Record, tag="fraud_reports", frozen=True):
    """Reported frauds, for the rows from a midnight on. Number 0 has all, and each later one what has changed."""

    KEY = "frauds/{0.effective_from:%Y-%m-%d}/{0.number}"
    effective_from: datetime
    number: int
    windows: tuple[ReportWindow, ...]
    key_check: str = ""

    @property
    def blob(self) -> str:
        return f"reports/{self.effective_from:%Y-%m-%d}/{self.number}"

    @property
    def first_key(self) -> str:
        return msgspec.structs.replace(self, number=0).key


HistoryRecord = OutcomeChanges | FraudReports


class Rule(Struct, frozen=True):
    """Gives its action to the payments that meet the condition. In shadow, it only marks them."""

    name: str
    condition: str
    action: Action
    shadow: bool = False
    author: str = ""
    # The version since which it has had this name, condition and action. Earlier decisions were another rule's.
    since: int = 0
    features: FeatureRequest | None = None

    def upgraded(self) -> "Rule":
        """In a rule from before rules requested features, `merchant_count_24h` counted labelled payments."""
        names: list[str] = []

        def renamed(match: re.Match[str]) -> str:
            if match[1]:
                names.append(f"merchant_labelled_count_{match[1]}")
            return names[-1] if match[1] else match[0]

        pattern = r"""`[^`]*`|"[^"]*"|'[^']*'|(?<![\w.])merchant_count_([0-9]+[smh])\b"""
        condition = self.condition if self.features else re.sub(pattern, renamed, self.condition)
        return msgspec.structs.replace(self, condition=condition, features=FeatureRequest((*names,))) if names else self


class Rules(Record, tag="rules", frozen=True):
    """All rules, for every record scored from now on. Rules and lists share one sequence of versions."""

    KEY = "rules/{0.version}"
    version: int
    rules: tuple[Rule, ...]

    def __post_init__(self) -> None:
        msgspec.structs.force_setattr(self, "rules", tuple(rule.upgraded() for rule in self.rules))


class Proposal(Struct, frozen=True):
    """A rule that waits for approval. Its author asked for it, and `replaces` is the rule as that admin saw it."""

    rule: Rule
    replaces: Rule | None = None


class Approvals(Record, tag="approvals", frozen=True):
    """Whether a second admin must approve a rule that declines, and what waits for that. Workers ignore it."""

    KEY = "approvals"
    required: bool = False
    proposals: tuple[Proposal, ...] = ()
    # The admin who has asked to end the requirement, which takes a second admin too.
    ending_by: str | None = None


class Lists(Record, tag="lists", frozen=True):
    """All entries of the block and allow lists. Each version reuses the Kafka keys, so compaction drops the last."""

    KEY = "lists"
    version: int

    @property
    def blob(self) -> str:
        return "lists"


class Barrier(Record, tag="tick", frozen=True):
    """A replay has sent everything before `time`, up to these offsets by partition, and waits."""

    KEY = "tick"
    id: str
    time: datetime
    transactions: dict[int, int]
    labels: dict[int, int]


class BarrierAck(Record, tag="tick_answer", frozen=True):
    """The retrainer has reached the barrier and published all that follows from it."""

    KEY = "tick-answer"
    id: str


class Watermark(Record, tag="watermark", frozen=True):
    """The retrainer has done its work up to this event time. Unlike its group's offsets, this never expires."""

    KEY = "watermark"
    time: datetime


class KeyFingerprint(Record, tag="key_fingerprint", frozen=True):
    """Names the key from which this installation makes cards' tokens."""

    PREFIX: ClassVar[str] = "card-key/"
    KEY = PREFIX + "{0.fingerprint}"
    fingerprint: str


ControlRecord = (
    Chunk
    | Release
    | Pin
    | OutcomeChanges
    | FraudReports
    | Rules
    | Approvals
    | Lists
    | Barrier
    | BarrierAck
    | Watermark
    | KeyFingerprint
)


class _FormatOnly(Struct):
    format: int = CONTROL_FORMAT


def decode_control(value: bytes) -> ControlRecord:
    require_format("A control record", msgspec.json.decode(value, type=_FormatOnly).format, CONTROL_FORMAT)
    return msgspec.json.decode(value, type=ControlRecord)


def to_chunks(blob: str, data: bytes) -> list[Chunk]:
    starts = range(0, max(1, len(data)), CHUNK_BYTES)
    return [Chunk(blob, i, len(starts), data[start : start + CHUNK_BYTES]) for i, start in enumerate(starts)]


def join_chunks(chunks: Iterable[Chunk]) -> bytes:
    ordered = sorted(chunks, key=lambda chunk: chunk.index)
    if not ordered or len(ordered) < ordered[0].count:
        raise ValueError("some of its chunks are missing from the control topic")
    return b"".join(chunk.data for chunk in ordered[: ordered[0].count])

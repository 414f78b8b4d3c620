"""Records on the control topic: the one way by which the fast path learns anything."""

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
# A row from before the merchant statistics of these last days is scored as if nothing were known of its merchant.
MERCHANT_DAYS_IN_FORCE = 3
MAX_MERCHANT_WINDOW = Duration("30d")


class Record(Struct, tag_field="type", kw_only=True, frozen=True):
    format: int = CONTROL_FORMAT

    @property
    def key(self) -> str:
        """Compaction keeps the newest record of each key."""
        raise NotImplementedError


class Chunk(Record, tag="chunk", frozen=True):
    """A piece of a blob. All pieces come before the record that names the blob."""

    blob: str
    index: int
    count: int
    data: bytes

    @property
    def key(self) -> str:
        return f"{self.blob}/{self.index}"


class Thresholds(Struct, frozen=True):
    """A score at or above a threshold gets its decision. Without `decline`, nothing is declined."""

    review: float
    decline: float | None = None


class Release(Record, tag="release", frozen=True):
    """Puts a model in force from an event time, or with none for every record scored from now on."""

    id: str
    model: str
    thresholds: Thresholds
    effective_from: datetime | None
    why: str
    # Whether it undoes the promotion of the live model. Releases stored without this field said so in `why`.
    rollback: bool | None = None

    def __post_init__(self) -> None:
        """Also applies to a release that is read back, since a stored one may be of an earlier form."""
        if self.rollback is None:
            msgspec.structs.force_setattr(self, "rollback", self.why.startswith("rolled back"))
        if not self.thresholds.review <= MAX_REVIEW_THRESHOLD:
            capped = Thresholds(MAX_REVIEW_THRESHOLD, self.thresholds.decline)
            msgspec.structs.force_setattr(self, "thresholds", capped)

    @property
    def key(self) -> str:
        return f"release/{self.id}"

    @property
    def blob(self) -> str:
        """The bundle, which all releases of a model share."""
        return f"model/{self.model}"

    @property
    def own_blob(self) -> str:
        """Where a stored release may have a copy of the bundle to itself."""
        return f"bundle/{self.id}"


class Pin(Record, tag="pin", frozen=True):
    """Whether the retrainer must leave the live model in place."""

    pinned: bool

    @property
    def key(self) -> str:
        return "pin"


class MerchantChanges(Record, tag="merchant_changes", frozen=True):
    """Daily tallies of merchants that changed since the last such record, or all of them if `whole`."""

    version: str
    effective_from: datetime
    matured_until: datetime
    whole: bool = False

    @property
    def key(self) -> str:
        return f"merchants/{self.version}"

    @property
    def blob(self) -> str:
        return f"tallies/{self.version}"

    def expired(self, latest: "MerchantChanges") -> bool:
        """Whether all its statistics lie before the windows of every version still in force."""
        reach_ms = MAX_MERCHANT_WINDOW.ms + MERCHANT_DAYS_IN_FORCE * DAY_MS
        return to_ms(self.effective_from) <= to_ms(latest.matured_until) - reach_ms


class Rule(Struct, frozen=True):
    """Gives its action to the payments that meet the condition. In shadow, it only marks them."""

    name: str
    condition: str
    action: Action
    shadow: bool = False
    author: str = ""


class Rules(Record, tag="rules", frozen=True):
    """All rules, for every record scored from now on. Rules and lists share one sequence of versions."""

    version: int
    rules: tuple[Rule, ...]

    @property
    def key(self) -> str:
        return f"rules/{self.version}"


class Lists(Record, tag="lists", frozen=True):
    """All entries of the block and allow lists. Each version takes the keys of the last, which can be large."""

    version: int

    @property
    def key(self) -> str:
        return "lists"

    @property
    def blob(self) -> str:
        return "lists"


class Barrier(Record, tag="tick", frozen=True):
    """A replay has sent everything before `time`, up to these offsets by partition, and waits."""

    id: str
    time: datetime
    transactions: dict[int, int]
    labels: dict[int, int]

    @property
    def key(self) -> str:
        return "tick"


class BarrierAck(Record, tag="tick_answer", frozen=True):
    """The retrainer has reached the tick and published all that follows from it."""

    id: str

    @property
    def key(self) -> str:
        return "tick-answer"


class Watermark(Record, tag="watermark", frozen=True):
    """The retrainer has done its work up to this event time. Unlike its group's offsets, this never expires."""

    time: datetime

    @property
    def key(self) -> str:
        return "watermark"


class KeyFingerprint(Record, tag="key_fingerprint", frozen=True):
    """Names the key from which this installation makes cards' tokens."""

    PREFIX: ClassVar[str] = "card-key/"

    fingerprint: str

    @property
    def key(self) -> str:
        return self.PREFIX + self.fingerprint


ControlRecord = (
    Chunk | Release | Pin | MerchantChanges | Rules | Lists | Barrier | BarrierAck | Watermark | KeyFingerprint
)


class _Stamp(Struct):
    format: int = CONTROL_FORMAT


def decode_control(value: bytes) -> ControlRecord:
    require_format("A control record", msgspec.json.decode(value, type=_Stamp).format, CONTROL_FORMAT)
    return msgspec.json.decode(value, type=ControlRecord)


def in_chunks(blob: str, data: bytes) -> list[Chunk]:
    starts = range(0, len(data), CHUNK_BYTES)
    return [Chunk(blob, i, len(starts), data[start : start + CHUNK_BYTES]) for i, start in enumerate(starts)]


def joined(chunks: Iterable[Chunk]) -> bytes:
    ordered = sorted(chunks, key=lambda chunk: chunk.index)
    if not ordered or len(ordered) < ordered[0].count:
        raise ValueError("some of its chunks are missing from the control topic")
    return b"".join(chunk.data for chunk in ordered[: ordered[0].count])

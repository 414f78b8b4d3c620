"""The retrainer's write-ahead journal: one file that names the committed archive files and what to publish."""

import logging
import secrets
from pathlib import Path

import msgspec
from msgspec import Struct, field, structs

from fraudstream_core.atomic import write_atomically
from fraudstream_core.control.release_history import ReleaseHistory
from fraudstream_retrainer.stage import DayClose
from fraudstream_retrainer.state import RetrainerState
from fraudstream_retrainer.store.archive import ARCHIVE_FORMAT
from fraudstream_schemas.control import Chunk, Release
from fraudstream_schemas.errors import BadFile, require_format
from fraudstream_schemas.events import DeadLetter

log = logging.getLogger(__name__)


def closed_until_ms(receipt: str) -> int:
    closed = receipt.partition(" ")[2]
    return int(closed) if closed.isdecimal() else 0


class Journal(Struct, rename={"state": "progress", "source_offsets": "reached", "commit_id": "stamp"}):
    format: int = ARCHIVE_FORMAT
    flushed: int = 0
    state: RetrainerState = field(default_factory=RetrainerState)
    # The offsets up to which the features and labels topics are archived, and the transactions topic's that they cover.
    topic_id: str = ""
    offsets: dict[str, dict[int, int]] = {}
    source_offsets: dict[int, int] = {}
    # What the last commit has to publish, and a random id by which a restart can tell whether it was published.
    commit_id: str = ""
    close: DayClose = field(default_factory=DayClose)
    letters: list[DeadLetter] = []

    @classmethod
    def read(cls, path: Path) -> "Journal":
        if not path.exists():
            return cls()
        try:
            require_format(f"The journal {path}", msgspec.json.decode(path.read_bytes())["format"], ARCHIVE_FORMAT)
            return msgspec.json.decode(path.read_bytes(), type=cls)
        except (msgspec.DecodeError, KeyError, TypeError) as error:
            raise BadFile(f"The journal {path} is damaged: {error}") from error

    def write(self, path: Path) -> None:
        write_atomically(path, msgspec.json.encode(self))

    def for_topic(self, topic_id: str) -> "Journal":
        """Returns this journal, or if the topic was recreated a new one that keeps only the archive's flush number."""
        return self if topic_id == self.topic_id else Journal(flushed=self.flushed, topic_id=topic_id)

    @property
    def has_output(self) -> bool:
        return self.close != DayClose() or bool(self.letters)

    @property
    def receipt(self) -> str:
        """The metadata committed to Kafka with the offsets, which any retrainer can read."""
        return f"{self.commit_id} {self.state.closed_until_ms}"

    def reconcile(self, receipt: str) -> bool:
        """Compares the journal with the last receipt in Kafka, and returns whether its output is still to be sent."""
        if receipt.partition(" ")[0] == self.commit_id:
            return False
        if (closed_ms := closed_until_ms(receipt)) >= self.state.closed_until_ms:
            # A retrainer with another data folder has closed these days meanwhile, so our results are dropped.
            self.state.closed_until_ms = closed_ms
            self.stage(DayClose(), self.letters)
        return self.has_output

    def stage(self, close: DayClose, letters: list[DeadLetter]) -> None:
        """Sets what to publish next."""
        self.commit_id, self.close, self.letters = secrets.token_hex(8), close, letters

    def withdraw_if_overruled(self, history: ReleaseHistory) -> None:
        """Withdraws the staged release if a person has changed or pinned the live model since the close began."""
        close, release = self.close, self.close.release
        if not release or not history.live:
            return
        # It is there already if Kafka has forgotten the receipt.
        sent = release in history.releases
        if not (sent or self._overruled(release, history.live, history.pinned)):
            return
        blobs = release.blob, release.own_blob
        close.control = [
            each for each in close.control if each != release and not (isinstance(each, Chunk) and each.blob in blobs)
        ]
        if sent:
            return
        why = "the live model was changed or pinned by hand meanwhile"
        log.warning("The release of %s is withdrawn: %s.", release.model, why)
        self.state.probation = None
        close.models = [
            structs.replace(each, promoted=False, why=why) if each.promoted else each for each in close.models
        ]
        for report in close.drift:
            report.rolled_back, report.response = False, f"none: {why}"

    def _overruled(self, release: Release, live: Release, pinned: bool) -> bool:
        if pinned and release.model != live.model:
            return True
        if self.close.replaces:
            return self.close.replaces != live.id
        # A journal from an earlier version lacks `replaces`, so the models' versions are compared instead.
        probation = self.state.probation
        replaced = probation.predecessor if probation and any(each.promoted for each in self.close.models) else None
        return live.effective_from is None and live.model != (replaced or release.model)

"""Scores an uploaded file as `fraudstream score` would, without touching the live state, and keeps the result."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Lock

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from sqlalchemy import delete, insert, select

from fraudstream.console.auth import audit
from fraudstream.console.auth.accounts import User
from fraudstream.console.db.database import Database, console_folder
from fraudstream.console.db.tables import uploads
from fraudstream.console.errors import NotFound, Unavailable
from fraudstream.console.uploads import drafts
from fraudstream.console.uploads.choices import Choices
from fraudstream.console.uploads.history import earlier_payments, short_history_note
from fraudstream.console.uploads.reading import Reading, read_upload
from fraudstream.evaluation.metrics import Outcomes, detection
from fraudstream.offline.files import load_model, score_stream, scoring_path
from fraudstream.offline.output import DECISIONS, decision_rows, open_writer
from fraudstream.settings import Settings
from fraudstream_core.pan.tokens import CardTokens
from fraudstream_producer.stream import Stream
from fraudstream_retrainer.store.data_dir import DataDir
from fraudstream_schemas.columns import TRANSACTIONS
from fraudstream_schemas.control import ControlRecord
from fraudstream_schemas.errors import BadFile
from fraudstream_schemas.time import DAY_MS, wall_clock_ms
from fraudstream_scorer.model.model import Model

KEPT_DAYS = 7
_PAYMENT_COLUMNS = ("event_time", "card_id", "merchant_id", "amount")
_RESULT_SCHEMA = pa.schema([*DECISIONS, *map(TRANSACTIONS.field, _PAYMENT_COLUMNS)])


class Upload(msgspec.Struct):
    """The stored summary of a scored file. `set_aside` counts the rows that got no decision."""

    id: str
    name: str
    who: str
    time_ms: int
    model: str
    rows: int
    alerts: int
    set_aside: int
    why_set_aside: list[str]
    notes: list[str]
    # How the decisions compare with the file's own labels, if it has any.
    detection: dict[str, float | None] | None
    # How many earlier payments came from the archive, and a warning if the history was still too short.
    archived: int = 0
    short_history: str = ""


class Uploads:
    """Reads or scores one upload at a time. A result is visible to its owner and to admins."""

    def __init__(self, settings: Settings, database: Database, tokens: CardTokens) -> None:
        self._settings, self._database, self._tokens = settings, database, tokens
        self.folder, self._lock = console_folder(settings) / "uploads", Lock()
        self.drafts_folder = self.folder / "drafts"

    def read(self, name: str, content: bytes, choices: Choices) -> Reading:
        with self._turn():
            return read_upload(name, content, self._settings.files, choices, self._model()[0].bundle, self._tokens)

    def require_readable(self, name: str, content: bytes) -> None:
        """Refuses a file of which nothing can be shown, and nothing can be asked."""
        reading = self.read(name, content, {})
        if reading.questions and not reading.columns and not any(piece.choices for piece in reading.questions[0]):
            raise BadFile("".join(piece.text for piece in reading.questions[0]))

    def score(self, stream: Stream, user: User, use_archive: bool = True) -> Upload:
        with self._turn():
            upload = self._score(stream, user, use_archive)
        with self._database.writing() as connection:
            row = {"id": upload.id, "who": user.name, "time_ms": upload.time_ms, "summary": msgspec.json.encode(upload)}
            connection.execute(insert(uploads).values(row))
            audit.record(connection, user.name, "scored a file", f"{upload.name}, {upload.rows:,} rows")
        return upload

    def recent(self, user: User, upload_id: str | None = None) -> list[Upload]:
        self._delete_expired()
        query = select(uploads.c.summary).order_by(uploads.c.time_ms.desc()).limit(50)
        if not user.is_admin:
            query = query.where(uploads.c.who == user.name)
        with self._database.reading() as connection:
            summaries = connection.scalars(query if upload_id is None else query.where(uploads.c.id == upload_id))
            return [msgspec.json.decode(summary, type=Upload) for summary in summaries]

    def result(self, upload_id: str, user: User) -> tuple[Upload, pa.Table]:
        for upload in self.recent(user, upload_id):
            if self._path(upload.id).exists():
                return upload, pq.read_table(self._path(upload.id))
        raise NotFound(f"There is no such upload. Results are kept for {KEPT_DAYS} days.")

    def as_csv(self, upload_id: str, user: User) -> bytes:
        upload, rows = self.result(upload_id, user)
        with TemporaryDirectory(dir=self.folder) as folder:
            with open_writer(path := Path(folder, "result.csv"), _RESULT_SCHEMA) as writer:
                for batch in rows.to_batches():
                    writer.write_batch(batch)
            with self._database.writing() as connection:
                audit.record(connection, user.name, "downloaded a result", upload.name)
            return path.read_bytes()

    @contextmanager
    def _turn(self) -> Iterator[None]:
        if not self._lock.acquire(timeout=30):
            raise Unavailable("Another file is being scored. Try again in a moment.")
        try:
            yield
        finally:
            self._lock.release()

    def _model(self) -> tuple[Model, list[ControlRecord]]:
        return load_model(DataDir(self._settings.home).registry)

    def _score(self, stream: Stream, user: User, use_archive: bool) -> Upload:
        model, records = self._model()
        reach_ms = max((each.reach_ms for each in model.inputs.feature_set.card_features), default=0)
        archive = DataDir(self._settings.home).history(self._settings.label_delay.ms)
        earlier = earlier_payments(archive, stream, reach_ms) if use_archive else None
        archived_days = len(archive.days(stream.times[0] - reach_ms, stream.times[0])) if earlier else 0
        upload_id, pipeline = secrets.token_hex(12), scoring_path(self._settings, model, records)
        with open_writer(self._path(upload_id), _RESULT_SCHEMA) as writer:
            for scored in score_stream(stream, pipeline, lambda rows: None, earlier):
                columns = [*decision_rows(scored).columns, *scored.rows.batch.select(_PAYMENT_COLUMNS).columns]
                writer.write_batch(pa.record_batch(columns, schema=_RESULT_SCHEMA))
        rows = pq.read_table(self._path(upload_id), columns=[*DECISIONS.names, "event_time"])
        causes = [f"{count:,} with {cause}" for cause, count in pipeline.set_aside.items()]
        return Upload(
            id=upload_id,
            name=stream.name,
            who=user.name,
            time_ms=wall_clock_ms(),
            model=model.version,
            rows=len(rows),
            alerts=len(rows.filter(pc.field("decision") != "allow")),
            set_aside=len(stream) + stream.skipped.count - len(rows),
            why_set_aside=[*stream.skipped.reasons, *causes],
            notes=stream.notes,
            detection=detection(Outcomes.of(stream, rows)) if stream.labelled and len(rows) else None,
            archived=len(earlier or ()),
            short_history=short_history_note(stream, archived_days, reach_ms, rows),
        )

    def _delete_expired(self) -> None:
        drafts.delete_expired(self.drafts_folder)
        old = delete(uploads).where(uploads.c.time_ms < wall_clock_ms() - KEPT_DAYS * DAY_MS)
        with self._database.writing() as connection:
            for upload_id in connection.scalars(old.returning(uploads.c.id)):
                self._path(upload_id).unlink(missing_ok=True)

    def _path(self, upload_id: str) -> Path:
        return self.folder / f"{upload_id}.parquet"

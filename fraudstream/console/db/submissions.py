"""The results of submitted forms. They are in the database, so that every console on it gives a repeat the same one."""

import time

import msgspec
from sqlalchemy import delete, select

from fraudstream.console.db.database import Database, upsert
from fraudstream.console.db.tables import submissions
from fraudstream.console.errors import Conflict
from fraudstream_schemas.time import DAY_MS, wall_clock_ms

_WAIT_SECONDS, _POLL_SECONDS = 120, 0.05


class Notice(msgspec.Struct):
    """The result of a form: the page that follows it, and the message to show there."""

    address: str
    message: str
    # The class name of the error that refused the form, or "" after a success.
    kind: str = ""
    # The address to post to in order to undo the action.
    undo: str = ""


class Submissions:
    def __init__(self, database: Database) -> None:
        self._database = database

    def begin(self, key: str, who: str) -> Notice | None:
        """Returns None if the caller is the first with this key, and must `finish` or `abandon` it.

        Any other caller waits for the first one's result.
        """
        deadline = time.monotonic() + _WAIT_SECONDS
        while time.monotonic() < deadline:
            with self._database.writing() as connection:
                new = upsert(connection, submissions).values(key=key, who=who, time_ms=wall_clock_ms())
                if connection.scalar(new.on_conflict_do_nothing().returning(submissions.c.key)):
                    return None
            if notice := self.result(key, who):
                return notice
            time.sleep(_POLL_SECONDS)
        raise Conflict("This form was sent before, and has no result yet. See whether it worked before you repeat it.")

    def finish(self, key: str, who: str, notice: Notice) -> None:
        result = {"result": msgspec.json.encode(notice), "time_ms": wall_clock_ms()}
        with self._database.writing() as connection:
            new = upsert(connection, submissions).values(key=key, who=who, **result)
            connection.execute(new.on_conflict_do_update(index_elements=["key"], set_=result))
            connection.execute(delete(submissions).where(submissions.c.time_ms < wall_clock_ms() - DAY_MS))

    def abandon(self, key: str) -> None:
        with self._database.writing() as connection:
            connection.execute(delete(submissions).where(submissions.c.key == key))

    def result(self, key: str, who: str) -> Notice | None:
        query = select(submissions.c.result).where(submissions.c.key == key, submissions.c.who == who)
        with self._database.reading() as connection:
            stored = connection.scalar(query)
        return msgspec.json.decode(stored, type=Notice) if stored else None

"""The console's database: a SQLite file in the home folder, or PostgreSQL by a URL."""

import logging
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Connection, Row, Table, create_engine, event, exc, func, make_url, select, update
from sqlalchemy.dialects import postgresql, sqlite

from fraudstream.console.db.tables import metadata
from fraudstream.settings import Settings
from fraudstream_schemas.errors import BadSetting, NewerFormat, Unreachable, importing_extra

_ADVISORY_LOCK = 0x66726175


class Database:
    def __init__(self, settings: Settings) -> None:
        url = _url(settings)
        self._is_sqlite = url.get_backend_name() == "sqlite"
        with importing_extra("postgres"):
            self._engine = create_engine(url, pool_size=10, max_overflow=40, hide_parameters=True)
        # SQLite has one writer, and makes the others poll. A lock serves this process's threads in turn.
        self._write_lock: AbstractContextManager[Any] = threading.Lock() if self._is_sqlite else nullcontext()
        if self._is_sqlite:
            event.listen(self._engine, "connect", _configure_sqlite)
        self._migrate()

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        try:
            with self._engine.connect() as connection:
                yield connection
        except (exc.OperationalError, exc.TimeoutError) as error:
            cause = str(getattr(error, "orig", error)).splitlines()[0]
            raise Unreachable(f"The console cannot use its database: {cause}") from error

    @contextmanager
    def writing(self, exclusive: bool = False) -> Iterator[Connection]:
        """Opens a write transaction. `exclusive` ones run one at a time across all consoles on the database."""
        with self._write_lock, self.reading() as connection:
            if self._is_sqlite:
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            elif exclusive:
                connection.execute(select(func.pg_advisory_xact_lock(_ADVISORY_LOCK)))
            yield connection
            connection.commit()

    def erase_old_rows(self) -> bool:
        """Vacuums the files to erase changed and deleted rows. Returns False if a reader holds SQLite's log open."""
        with self._write_lock, self.reading() as connection:
            run = connection.execution_options(isolation_level="AUTOCOMMIT").exec_driver_sql
            if self._is_sqlite:
                run("VACUUM")
                return not run("PRAGMA wal_checkpoint(TRUNCATE)").scalar()
            run(f"VACUUM (FULL, ANALYZE) {', '.join(metadata.tables)}")
            # The planner's old statistics hold samples of each column. Only the database's owner may rewrite them.
            run("VACUUM FULL pg_catalog.pg_statistic")
            return True

    def close(self) -> None:
        self._engine.dispose()

    def _migrate(self) -> None:
        # Alembic logs each step, from its import on.
        logging.getLogger("alembic").setLevel(logging.WARNING)
        with importing_extra("console"):
            from alembic import command
            from alembic.config import Config
            from alembic.util import CommandError

        config = Config()
        config.set_main_option("script_location", "fraudstream.console.db:migrations")
        try:
            with self.writing(exclusive=True) as connection:
                config.attributes["connection"] = connection
                command.upgrade(config, "head")
        except CommandError as error:
            raise NewerFormat(f"The console's database is from a newer release ({error}). Upgrade.") from error
        except exc.DatabaseError as error:
            raise BadSetting(f"The console cannot set up its database: {error.orig}") from error


def upsert(connection: Connection, table: Table) -> sqlite.Insert | postgresql.Insert:
    """Returns the dialect's own INSERT, which takes an ON CONFLICT clause."""
    return sqlite.insert(table) if connection.dialect.name == "sqlite" else postgresql.insert(table)


def update_row(connection: Connection, table: Table, row: Row[Any], **values: Any) -> None:
    """Updates the row by its id, unless it has these values already."""
    if any(getattr(row, name) != value for name, value in values.items()):
        connection.execute(update(table).where(table.c.id == row.id).values(values))


def console_folder(settings: Settings) -> Path:
    """Creates the console's folder. It holds payments and password hashes, so only its owner may read it."""
    folder = settings.home / "console"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def _url(settings: Settings) -> URL:
    if settings.console.database is None:
        return URL.create("sqlite", database=str(console_folder(settings).absolute() / "console.db"))
    try:
        url = make_url(settings.console.database.get_secret_value())
    except (exc.ArgumentError, ValueError):
        url = URL.create("unreadable")
    if url.drivername in ("postgres", "postgresql", "postgresql+psycopg"):
        return url.set(drivername="postgresql+psycopg")
    if url.drivername == "sqlite" and url.database not in (None, "", ":memory:"):
        return url
    raise BadSetting("Bad setting console.database: give a URL like postgresql://user@host/name or sqlite:///file")


def _configure_sqlite(connection: Any, _record: Any) -> None:
    # Transactions begin where `writing` says, and not where the driver guesses.
    connection.isolation_level = None
    for pragma in ("busy_timeout = 30000", "journal_mode = WAL", "foreign_keys = ON", "mmap_size = 2147418112"):
        connection.execute(f"PRAGMA {pragma}")

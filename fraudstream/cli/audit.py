"""Records in the console's audit trail what a command changes."""

import getpass
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from importlib.util import find_spec
from typing import TYPE_CHECKING

from fraudstream.console.auth.roles import SHELL
from fraudstream_schemas.errors import importing_extra

if TYPE_CHECKING:
    from fraudstream.settings import Settings


def operator() -> str:
    """Returns the name under which the audit trail knows whoever runs this command."""
    try:
        return SHELL + getpass.getuser()
    except (KeyError, OSError):  # A container's user often has no name.
        return SHELL + "unknown"


@contextmanager
def audit_trail(settings: "Settings") -> Iterator[Callable[[str, str], None]]:
    """Yields a function that records an action and its detail. It fails at once if the database is out of reach."""
    if settings.console.database is None and not (find_spec("sqlalchemy") and find_spec("alembic")):
        # An installation without the console has no audit trail.
        yield lambda action, detail: None
        return
    with importing_extra("console"):
        from fraudstream.console.auth import audit
        from fraudstream.console.db.database import Database

    def record(action: str, detail: str) -> None:
        with database.writing() as connection:
            audit.record(connection, operator(), action, detail)

    with closing(Database(settings)) as database:
        yield record

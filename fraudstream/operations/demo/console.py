"""Opens the console on a demo's detector."""

import socket
import time
from contextlib import closing, suppress

from fraudstream.console.auth.roles import Role
from fraudstream.console.server import listening
from fraudstream.operations.demo.detector import LocalDetector
from fraudstream.settings import Settings
from fraudstream_schemas.errors import importing_extra

with importing_extra("console"):
    from fraudstream.console.auth.accounts import Accounts
    from fraudstream.console.db.database import Database

_USER = "demo"


def console_address(settings: Settings) -> tuple[str, int]:
    """Returns the host and port that the console will listen on, or raises if they are in use."""
    with listening(settings.listen) as listener:
        return listener.getsockname()[:2]


def open_console(detector: LocalDetector, address: tuple[str, int]) -> str:
    """Starts the console with one administrator, and returns the message that says how to sign in."""
    # The demo's users and cases stay out of any database that the settings name.
    own_database = detector.settings.console.model_copy(update={"database": None})
    settings = detector.settings = detector.settings.model_copy(update={"console": own_database})
    with closing(Database(settings)) as database:
        accounts = Accounts(database)
        admin = accounts.add(_USER, Role.admin, _USER)
        link = accounts.link(_USER, f"http://{settings.listen}", _USER)
    detector.start_roles("console")
    while True:
        detector.require_running()
        with suppress(OSError), socket.create_connection(address, 1):
            return (
                f"The console is open. This link signs you in once:\n\n  {link}\n\n"
                f"The user {_USER} has the password {admin.password} and the token {admin.token}"
            )
        time.sleep(0.1)

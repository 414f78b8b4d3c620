"""The console of a demo."""

import socket
import time
from contextlib import ExitStack, closing

from fraudstream.console.auth.roles import Role
from fraudstream.console.server import listening
from fraudstream.run.roles import start_roles
from fraudstream.settings import Settings
from fraudstream_schemas.errors import FraudstreamError, importing_extra

with importing_extra("console"):
    from fraudstream.console.auth.accounts import Accounts
    from fraudstream.console.db.database import Database

_USER = "demo"


class DemoConsole:
    """Made before the demo runs, so that a missing extra or a taken port is named at once."""

    def __init__(self, settings: Settings) -> None:
        with listening(settings.listen) as listener:
            self._address: tuple[str, int] = listener.getsockname()[:2]

    def open(self, settings: Settings, stack: ExitStack) -> str:
        """Serves until the stack closes, and returns the words that tell how to sign in."""
        # The demo's users and cases stay out of any database that the settings name.
        settings = settings.model_copy(update={"console": settings.console.model_copy(update={"database": None})})
        with closing(Database(settings)) as database:
            accounts = Accounts(database)
            admin = accounts.add(_USER, Role.admin, _USER)
            link = accounts.link(_USER, settings.listen, _USER)
        child = start_roles(settings, settings.home / "console.log", "console")
        stack.callback(child.stop)
        while child.running:
            try:
                socket.create_connection(self._address, 1).close()
            except OSError:
                time.sleep(0.1)
            else:
                return (
                    f"The console is open. This link signs you in once:\n\n  {link}\n\n"
                    f"The user {_USER} has the password {admin.password} and the token {admin.token}"
                )
        raise FraudstreamError(f"The console has stopped: {child.log_tail()}")

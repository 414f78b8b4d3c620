"""The accounts and sessions of users who sign in through the identity provider.

Such a user is known only by the provider's issuer and its id for them, and has no password and no token. Their name
begins with `sso:`, which no local name can.
"""

import logging
import re
import secrets
import time
from itertools import count
from typing import Any

import msgspec
from sqlalchemy import Connection, Row, delete, func, select, update

from fraudstream.console.auth import audit
from fraudstream.console.auth.accounts import SESSION, SESSION_MS, User, hashed, insert_user, issue_secret
from fraudstream.console.auth.encryption import decrypt, encrypt
from fraudstream.console.auth.provider import TIMEOUT_SECONDS, Identity, Provider
from fraudstream.console.auth.roles import Role
from fraudstream.console.db.database import Database
from fraudstream.console.db.tables import sessions, users
from fraudstream.console.errors import Forbidden, Unauthorized
from fraudstream.settings import SingleSignOnPolicy
from fraudstream_core.pan.masking import masked
from fraudstream_schemas.time import SECOND_MS, wall_clock_ms

log = logging.getLogger(__name__)

_BY = "sso:"
# Asking takes up to four requests: for the provider's endpoints, its keys, new tokens and the user's claims.
_ASKING_MS = 4 * TIMEOUT_SECONDS * SECOND_MS


class SingleSignOn:
    def __init__(self, policy: SingleSignOnPolicy, database: Database) -> None:
        self.provider, self._policy, self._database = Provider(policy), policy, database

    def sign_in(self, identity: Identity) -> str:
        """Starts a session and returns its secret. The first sign-in makes the account."""
        with self._database.writing(exclusive=True) as connection:
            if user := _apply(connection, identity):
                secret = issue_secret(connection, SESSION, user.name, SESSION_MS)
                _store_confirmation(connection, secret, identity)
                audit.record(connection, user.name, "signed in", "through the identity provider")
        if not user:
            raise Forbidden(
                f"{identity.name} is in none of the groups that may use this console. "
                f"They are read from the provider's claim {self._policy.groups_claim}."
            )
        return secret

    def confirmed_user(self, secret: str) -> User | None:
        """Returns the session's user, after asking the provider for their groups again if that is due."""
        asked_ms = wall_clock_ms()
        while (session := self._session(secret)) and session.confirmed_ms < asked_ms - self._policy.recheck.ms:
            if self._begin_asking(session):
                return self._ask(secret, session)
            time.sleep(0.05)
        return User(session.name, Role(session.role), is_local=False) if session else None

    def _session(self, secret: str) -> Row[Any] | None:
        query = select(sessions, users.c.role).join(users).where(sessions.c.secret_hash == hashed(secret))
        with self._database.reading() as connection:
            return connection.execute(query).first()

    def _begin_asking(self, session: Row[Any]) -> bool:
        """Lets one request ask, of all on all consoles, since a refresh token may serve only once."""
        is_free = func.coalesce(sessions.c.asking_ms, 0) < wall_clock_ms() - _ASKING_MS
        unchanged = sessions.c.secret_hash == session.secret_hash, sessions.c.confirmed_ms == session.confirmed_ms
        claim = update(sessions).where(is_free, *unchanged).values(asking_ms=wall_clock_ms())
        with self._database.writing() as connection:
            return bool(connection.execute(claim).rowcount)

    def _ask(self, secret: str, session: Row[Any]) -> User | None:
        is_this = sessions.c.secret_hash == session.secret_hash
        try:
            identity = self.provider.confirm(msgspec.json.decode(decrypt(secret, session.provider_tokens) or b"{}"))
        except Exception as error:
            has_ended = isinstance(error, Unauthorized)
            change = delete(sessions) if has_ended else update(sessions).values(asking_ms=None)
            with self._database.writing() as connection:
                connection.execute(change.where(is_this))
            if has_ended:
                log.info("A session of single sign-on has ended: %s", error)
                return None
            raise
        with self._database.writing(exclusive=True) as connection:
            # The user may have been removed meanwhile.
            return _apply(connection, identity) if _store_confirmation(connection, secret, identity) else None


def _apply(connection: Connection, identity: Identity) -> User | None:
    """Gives the user the role of their groups. Without one they keep their name, but lose every session."""
    known = connection.execute(select(users).where(users.c.subject == identity.subject)).first()
    if not identity.role:
        if known and connection.execute(delete(sessions).where(sessions.c.name == known.name)).rowcount:
            audit.record(connection, _BY, "ended a user's sessions", f"{known.name}, who is in none of the groups")
        return None
    if not known:
        return User(_add(connection, identity, identity.role), identity.role, is_local=False)
    if known.role != identity.role:
        connection.execute(update(users).where(users.c.name == known.name).values(role=identity.role))
        audit.record(connection, _BY, "changed a user's role", f"{known.name}, from {known.role} to {identity.role}")
    return User(known.name, identity.role, is_local=False)


def _add(connection: Connection, identity: Identity, role: Role) -> str:
    """Adds the user under their name at the provider, with a number after it if another has it."""
    wanted = _BY + re.sub(r"[^\w.@+-]", "_", masked(identity.name))[:60]
    names = (f"{wanted}-{number}" if number > 1 else wanted for number in count(1))
    # No token has this hash.
    columns = {"subject": identity.subject, "token_hash": secrets.token_hex(32)}
    return next(name for name in names if insert_user(connection, name, role, _BY, columns))


def _store_confirmation(connection: Connection, secret: str, identity: Identity) -> bool:
    tokens = encrypt(secret, msgspec.json.encode(identity.tokens))
    confirmed = update(sessions).values(provider_tokens=tokens, confirmed_ms=wall_clock_ms(), asking_ms=None)
    return bool(connection.execute(confirmed.where(sessions.c.secret_hash == hashed(secret))).rowcount)

"""Users with their passwords, API tokens, sessions and sign-in links. Only hashes of the secrets are stored."""

import base64
import hashlib
import hmac
import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from threading import Semaphore
from typing import Any

from argon2 import PasswordHasher
from argon2.exceptions import VerificationError
from sqlalchemy import ColumnElement, Connection, Row, bindparam, delete, insert, select, update

from fraudstream.console.auth import audit
from fraudstream.console.auth.roles import Role
from fraudstream.console.db.database import Database, upsert
from fraudstream.console.db.tables import cases, sessions, uploads, users
from fraudstream.console.errors import Conflict, NotFound, RequestError
from fraudstream_core.pan.masking import masked
from fraudstream_schemas.time import HOUR_MS, wall_clock_ms

MIN_PASSWORD_LENGTH = 12
SESSION_MS, TICKET_MS = 12 * HOUR_MS, HOUR_MS
SESSION, _TICKET = "session", "ticket"
_BY_TOKEN = select(users).where(users.c.token_hash == bindparam("hash"))


@dataclass(frozen=True)
class User:
    name: str
    role: Role
    # Otherwise the identity provider signs them in and gives their role.
    is_local: bool = True

    @property
    def is_admin(self) -> bool:
        return self.role == Role.admin


@dataclass(frozen=True)
class Credentials:
    """A user's new secrets, in clear. A service has no password, and so cannot sign in to the pages."""

    name: str
    role: Role
    token: str
    password: str | None


class Accounts:
    def __init__(self, database: Database) -> None:
        self._database, self._hasher = database, PasswordHasher()
        # Each hash takes 64 MB, so a flood of sign-ins must queue.
        self._hashing = Semaphore(2)

    def add(self, name: str, role: Role, by: str) -> Credentials:
        if not re.fullmatch(r"\w[\w.@+-]{0,63}", name):
            raise RequestError("A user's name has up to 64 letters, digits and marks among . @ + - _")
        if masked(name) != name:
            raise RequestError("A user's name stays in the audit trail, so it cannot look like a card's number")
        credentials, hashes = self._new_secrets(name, role)
        with self._database.writing() as connection:
            if not insert_user(connection, name, role, by, hashes):
                raise Conflict(f"The user {name} exists. `fraudstream users reset {name}` gives it new secrets.")
        return credentials

    def reset(self, name: str, by: str) -> Credentials:
        """Replaces the user's token and password, and ends their sessions."""
        credentials, hashes = self._new_secrets(name, self._get_local(name).role)
        with self._database.writing() as connection:
            connection.execute(update(users).where(users.c.name == name).values(hashes))
            connection.execute(delete(sessions).where(sessions.c.name == name))
            audit.record(connection, by, "reset a user's secrets", name)
        return credentials

    def remove(self, name: str, by: str) -> None:
        self._get(name)
        with self._database.writing() as connection:
            connection.execute(delete(users).where(users.c.name == name))
            connection.execute(update(cases).where(cases.c.assignee == name).values(assignee=None))
            audit.record(connection, by, "removed a user", name)

    def all(self) -> list[User]:
        with self._database.reading() as connection:
            return list(map(_user, connection.execute(select(users).order_by("name"))))

    def set_password(self, name: str, password: str) -> str:
        """Sets the password, ends the user's sessions, and returns the secret of a new session."""
        if len(password) < MIN_PASSWORD_LENGTH:
            raise RequestError(f"A password needs at least {MIN_PASSWORD_LENGTH} characters")
        password_hash = self._hasher.hash(password)
        with self._database.writing() as connection:
            connection.execute(update(users).where(users.c.name == name).values(password_hash=password_hash))
            connection.execute(delete(sessions).where(sessions.c.name == name))
            audit.record(connection, name, "changed their password")
            return issue_secret(connection, SESSION, name, SESSION_MS)

    def has_password(self, name: str, password: str) -> bool:
        with self._database.reading() as connection:
            stored = connection.scalar(select(users.c.password_hash).where(users.c.name == name))
        with self._hashing:
            if stored is None:
                # As slow as a real check, so that the time does not tell which names exist.
                self._hasher.hash(password)
                return False
            try:
                return self._hasher.verify(stored, password)
            except VerificationError:
                return False

    def sign_in(self, name: str, password: str) -> str | None:
        """Starts a session and returns its secret, or returns None if the name or the password is wrong."""
        is_correct = self.has_password(name, password)
        with self._database.writing() as connection:
            if is_correct:
                audit.record(connection, name, "signed in")
                return issue_secret(connection, SESSION, name, SESSION_MS)
            # An unknown name may be a password typed in the wrong box.
            if connection.scalar(select(users.c.name).where(users.c.name == name)):
                audit.record(connection, name, "failed to sign in")
        return None

    def link(self, name: str, console_url: str, by: str) -> str:
        """Returns a URL with a ticket that signs the user in once."""
        if self._get_local(name).role == Role.service:
            raise RequestError(f"{name} is a service, which uses the HTTP API and not the pages")
        with self._database.writing() as connection:
            audit.record(connection, by, "made a sign-in link", name)
            return f"{console_url}/sign-in?ticket={issue_secret(connection, _TICKET, name, TICKET_MS)}"

    def redeem(self, ticket: str) -> str | None:
        """Exchanges a sign-in link's ticket for a session's secret. Returns None if it is used or expired."""
        use_ticket = delete(sessions).where(_is_valid(_TICKET, ticket)).returning(sessions.c.name)
        with self._database.writing() as connection:
            if not (name := connection.scalar(use_ticket)):
                return None
            audit.record(connection, name, "signed in", "by a link")
            return issue_secret(connection, SESSION, name, SESSION_MS)

    def sign_out(self, session: str) -> None:
        with self._database.writing() as connection:
            connection.execute(delete(sessions).where(sessions.c.secret_hash == hashed(session)))

    def by_session(self, secret: str) -> User | None:
        with self._database.reading() as connection:
            row = connection.execute(select(users).join(sessions).where(_is_valid(SESSION, secret))).first()
        return _user(row) if row else None

    def by_token(self, token: str) -> User | None:
        with self._database.reading() as connection:
            row = connection.execute(_BY_TOKEN, {"hash": hashed(token)}).first()
        return _user(row) if row else None

    def draft_secret(self, name: str) -> str:
        """Returns the key with which the user's browser encrypts drafts. It outlasts a session, but not a `reset`."""
        with self._database.reading() as connection:
            token_hash = connection.scalar(select(users.c.token_hash).where(users.c.name == name))
        return base64.b64encode(hmac.digest(token_hash.encode(), b"drafts", "sha256")).decode() if token_hash else ""

    def _get(self, name: str) -> User:
        if user := next((user for user in self.all() if user.name == name), None):
            return user
        raise NotFound(f"There is no user {name}; `fraudstream users list` shows them")

    def _get_local(self, name: str) -> User:
        if not (user := self._get(name)).is_local:
            raise RequestError(f"{name} signs in only through the identity provider")
        return user

    def _new_secrets(self, name: str, role: Role) -> tuple[Credentials, dict[str, str | None]]:
        token = f"fs_{secrets.token_urlsafe(32)}"
        password = None if role == Role.service else secrets.token_hex(12)
        hashes = {"token_hash": hashed(token), "password_hash": password and self._hasher.hash(password)}
        return Credentials(name, role, token, password), hashes


def insert_user(connection: Connection, name: str, role: Role, by: str, columns: Mapping[str, str | None]) -> bool:
    """Adds a user, unless the name is taken."""
    new = upsert(connection, users).values(name=name, role=role, **columns).on_conflict_do_nothing()
    if not connection.scalar(new.returning(users.c.name)):
        return False
    # A removed user may have had this name, and their uploads are not this one's to see.
    connection.execute(update(uploads).where(uploads.c.who == name).values(who=""))
    audit.record(connection, by, "added a user", f"{name}, as {role}")
    return True


def issue_secret(connection: Connection, kind: str, name: str, lifetime_ms: int) -> str:
    secret = secrets.token_urlsafe(32)
    connection.execute(delete(sessions).where(sessions.c.expires_ms < wall_clock_ms()))
    row = {"secret_hash": hashed(secret), "kind": kind, "name": name, "expires_ms": wall_clock_ms() + lifetime_ms}
    connection.execute(insert(sessions).values(row))
    return secret


def _user(row: Row[Any]) -> User:
    return User(row.name, Role(row.role), is_local=row.subject is None)


def _is_valid(kind: str, secret: str) -> ColumnElement[bool]:
    is_unexpired = sessions.c.expires_ms > wall_clock_ms()
    return (sessions.c.secret_hash == hashed(secret)) & (sessions.c.kind == kind) & is_unexpired


def hashed(secret: str) -> str:
    """Hashes a random secret. With 256 bits it cannot be guessed, so a fast hash will do."""
    return hashlib.sha256(secret.encode()).hexdigest()

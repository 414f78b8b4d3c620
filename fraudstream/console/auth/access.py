"""Authenticates and authorises each request before its body is read, and checks CSRF tokens."""

import asyncio
import hashlib
import hmac
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Path, Request
from fastapi.concurrency import run_in_threadpool
from starlette.datastructures import FormData
from starlette.types import Message

from fraudstream.console.auth.accounts import User
from fraudstream.console.auth.roles import Role
from fraudstream.console.context import Console
from fraudstream.console.errors import Forbidden, RequestError, TooLarge, Unauthorized

SESSION_COOKIE = "fraudstream_session"
MAX_FORM_BYTES = 256 * 1024
# Room for a form's other fields beside its file.
_FORM_OVERHEAD_BYTES = 4096

PathId = Annotated[int, Path(ge=1, lt=2**63)]


@dataclass(frozen=True, repr=False)
class RequestContext:
    """What a route is given: the request, the shared objects, the authenticated user and the posted form."""

    request: Request
    console: Console
    user: User
    form: FormData
    # The session's secret or the bearer token.
    secret: str

    def field(self, name: str) -> str:
        return text_field(self.form, name)

    @property
    def not_card_numbers(self) -> bool:
        """Whether the user confirms that the form's ids are not card numbers, though they look like some."""
        return "not_card_numbers" in self.form

    def integers(self, name: str) -> list[int]:
        texts = [str(each) for each in self.form.getlist(name)]
        if not all(text.isdecimal() and len(text) < 19 for text in texts):
            raise RequestError(f"{name} must be a number")
        return list(map(int, texts))


class RequireRole:
    """A FastAPI dependency that admits the given roles and admins, and yields the `RequestContext`.

    A browser sends a session cookie and a CSRF token, and a program a bearer token. `max_form_bytes=None` leaves the
    body for the route to read.
    """

    def __init__(self, *roles: Role, max_form_bytes: int | None = MAX_FORM_BYTES) -> None:
        self.roles, self._max_form_bytes = (*roles, Role.admin), max_form_bytes

    async def __call__(self, request: Request) -> AsyncIterator[RequestContext]:
        console: Console = request.app.state.console
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        session = None if scheme.lower() == "bearer" else request.cookies.get(SESSION_COOKIE, "")
        # Pages run in FastAPI's thread pool. This uses asyncio's, so that slow pages cannot delay a decision.
        if session is None:
            user = await asyncio.to_thread(console.accounts.by_token, token.strip())
        else:
            user = await asyncio.to_thread(console.accounts.by_session, session) if session else None
        if user and not user.is_local:
            # The provider may be slow, and must not hold up the threads that decisions need.
            user = await run_in_threadpool(console.sso.confirmed_user, session) if console.sso and session else None
        if user is None:
            raise Unauthorized("Sign in, or send a valid token as `Authorization: Bearer TOKEN`")
        request.state.user = user
        if user.role not in self.roles:
            raise Forbidden(f"This needs the role {' or '.join(self.roles)}, and {user.name} has the role {user.role}")
        is_write, form = request.method != "GET", FormData()
        if is_write and self._max_form_bytes:
            form = await read_form(request, self._max_form_bytes)
        try:
            if is_write and session:
                require_csrf(form, session)
            yield RequestContext(request, console, user, form, session or token.strip())
        finally:
            await form.close()


Analyst = Annotated[RequestContext, Depends(RequireRole(Role.analyst))]
Admin = Annotated[RequestContext, Depends(RequireRole())]


def csrf_token(cookie: str) -> str:
    """Derives the CSRF token from a cookie's secret, which no other site can read."""
    return hashlib.sha256(b"csrf " + cookie.encode()).hexdigest()


def require_csrf(form: FormData, cookie: str) -> None:
    if not cookie or not hmac.compare_digest(text_field(form, "csrf").encode(), csrf_token(cookie).encode()):
        raise Forbidden("This form is out of date, or came from another site. Open the page again.")


def text_field(form: FormData, name: str) -> str:
    value = form.get(name)
    return value if isinstance(value, str) else ""


async def read_form(request: Request, limit: int) -> FormData:
    return await _with_size_limit(request, limit, _FORM_OVERHEAD_BYTES).form(max_files=1, max_part_size=limit)


async def read_body(request: Request, limit: int) -> bytes:
    return await _with_size_limit(request, limit).body()


def _with_size_limit(request: Request, limit: int, slack: int = 0) -> Request:
    size = f"{limit >> 20} MB" if limit >> 20 else f"{limit >> 10} KB"
    received = 0

    async def receive() -> Message:
        nonlocal received
        message = await request.receive()
        received += len(message.get("body", b""))
        if received > limit + slack:
            raise TooLarge(f"The request is larger than the limit of {size}")
        return message

    return Request(request.scope, receive)

"""How every form is handled. A route does its work and returns `Done`, or raises an error.

Either way the browser is redirected to a page, which shows the notice. `console.js` keeps what was typed.
"""

import hashlib
import secrets
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, cast

import msgspec
from fastapi import Request, Response
from fastapi.responses import RedirectResponse

from fraudstream.console.auth.access import RequestContext
from fraudstream.console.db.submissions import Notice
from fraudstream.console.errors import RequestError
from fraudstream.console.web.addresses import local_address, page_of, with_notice

__all__ = ["Done", "local_address", "once", "page_of", "refused", "seen"]

Parameters = ParamSpec("Parameters")


class Done(RedirectResponse):
    """The response of a route under `once` that has done its work. `undo` is an address that takes a POST."""

    def __init__(self, address: str, message: str = "", undo: str = "") -> None:
        super().__init__(address or "/", 303)
        self.notice = Notice(self.headers["location"], message, undo=undo)


def once(route: Callable[Parameters, Response]) -> Callable[Parameters, Response]:
    """Runs the route once for a form that is sent several times from one page. Each repeat gets the first's `Done`."""

    @wraps(route)
    def run(*arguments: Parameters.args, **named: Parameters.kwargs) -> Response:
        ctx = cast(RequestContext, named["ctx"])
        if not ctx.field("submission"):
            return route(*arguments, **named)
        submissions, key, response = ctx.console.submissions, _submission_key(ctx), None
        if first := submissions.begin(key, ctx.user.name):
            return RedirectResponse(with_notice(first.address, key), 303)
        try:
            response = route(*arguments, **named)
        finally:
            if isinstance(response, Done):
                response.notice.message = ctx.console.tokens.masked(response.notice.message)
                submissions.finish(key, ctx.user.name, response.notice)
                response.headers["location"] = with_notice(response.notice.address, key)
            else:
                submissions.abandon(key)
        return response

    return run


def refused(request: Request, error: Exception, message: str) -> Response:
    """Sends the browser back to the form's page, to show the message there."""
    console, key = request.app.state.console, secrets.token_hex(16)
    page = getattr(error, "address", "") or page_of(request)
    notice = Notice(page, console.tokens.masked(message), type(error).__name__)
    console.submissions.finish(key, request.state.user.name, notice)
    return RedirectResponse(with_notice(page, key), 303)


def seen(ctx: RequestContext) -> dict[str, str]:
    """Returns the values that the form's page showed, for `require_unchanged`. The macro `ui.seen` sends them."""
    try:
        return msgspec.json.decode(ctx.field("seen") or "{}", type=dict[str, str])
    except msgspec.DecodeError as error:
        raise RequestError("This form is damaged. Open the page again.") from error


def _submission_key(ctx: RequestContext) -> str:
    """Hashes the form. Its CSRF token is a secret that is not stored, so the key tells nothing of the other fields."""
    fields = [
        (name, value if isinstance(value, str) else (value.filename, value.size))
        for name, value in ctx.form.multi_items()
    ]
    return hashlib.sha256(ascii((ctx.user.name, ctx.request.url.path, fields)).encode()).hexdigest()[:32]

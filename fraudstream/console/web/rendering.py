"""Renders the Jinja templates. Each page has its CSS and script inline, so no static files are served."""

import base64
import hashlib
import secrets
from datetime import datetime
from functools import cache
from importlib.resources import files
from typing import Any
from urllib.parse import urlencode

from fastapi import Request
from fastapi.responses import HTMLResponse, RedirectResponse
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from fraudstream.console.auth.access import SESSION_COOKIE, csrf_token
from fraudstream.console.entities.search import entity_address
from fraudstream.console.errors import RequestError
from fraudstream.console.web.addresses import NOTICE, page_of
from fraudstream_core.pan.tokens import abbreviate_token
from fraudstream_schemas.time import DAY_MS, HOUR_MS, MINUTE_MS, to_datetime, wall_clock_ms

_MISSING = "\N{EN DASH}"


def render(request: Request, template: str, error: Exception | None = None, **values: Any) -> HTMLResponse:
    """Renders `templates/TEMPLATE.html`. An `error` is shown on the page, and sets the HTTP status."""
    status = getattr(error, "status", RequestError.status) if error else 200
    console, user = request.app.state.console, getattr(request.state, "user", None)
    notice_key = request.query_params.get(NOTICE)
    common = {
        "user": user,
        "notice": console.submissions.result(notice_key, user.name) if user and notice_key and not error else None,
        "draft_secret": console.accounts.draft_secret(user.name) if user and not error else "",
        "submission": secrets.token_hex(16),
        "address": page_of(request),
        "csrf": csrf_token(request.cookies.get(SESSION_COOKIE, "")),
        "url": request.url.remove_query_params(NOTICE),
        "pages": request.app.state.pages,
        "error": console.tokens.masked(str(error or "")),
        "status": status,
        "revealed": console.rules.values.revealed,
        "now_ms": wall_clock_ms(),
    }
    return HTMLResponse(_templates().get_template(f"{template}.html").render(common | values), status, _headers())


def redirect(path: str, **query: str) -> RedirectResponse:
    """Returns a 303 to the path, with the query parameters that are not empty."""
    encoded = urlencode({name: value for name, value in query.items() if value})
    return RedirectResponse(f"{path}?{encoded}" if encoded else path, 303)


@cache
def _headers() -> dict[str, str]:
    """Returns the security headers, which let the browser run only our script and style, and load nothing else."""
    digests = (hashlib.sha256(_asset(name).encode()).digest() for name in ("console.js", "console.css"))
    script, style = (base64.b64encode(digest).decode() for digest in digests)
    return {
        "Content-Security-Policy": f"default-src 'none'; script-src 'sha256-{script}'; style-src 'sha256-{style}'; "
        "img-src data:; connect-src 'self'; form-action 'self'; frame-ancestors 'none'; base-uri 'none'",
        "Cache-Control": "no-store",
        "Referrer-Policy": "same-origin",
        "X-Content-Type-Options": "nosniff",
    }


@cache
def _asset(name: str) -> Markup:
    return Markup(files("fraudstream.console.web").joinpath("templates", name).read_text(encoding="utf-8"))


@cache
def _templates() -> Environment:
    environment = Environment(
        loader=PackageLoader("fraudstream.console.web"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
        finalize=lambda value: _MISSING if value is None else value,
    )
    environment.globals |= {"asset": _asset, "entity_address": entity_address}
    environment.filters |= {
        "money": lambda amount: _formatted(amount, ",.2f"),
        "integer": lambda count: _formatted(count, ",.0f"),
        "percent": lambda share: _formatted(share, ".2%" if 0 < (share or 0) < 0.1 else ".0%"),
        "score": lambda score: _formatted(score, ".3f"),
        "datetime": _formatted_time,
        "duration": _formatted_duration,
        "card": abbreviate_token,
        "plural": lambda count, noun: f"{count:,} {noun}{'' if count == 1 else 's'}",
        "relative": lambda url: f"{url.path}?{url.query}",
    }
    return environment


def _formatted(value: float | None, spec: str) -> str:
    return _MISSING if value is None else format(value, spec)


def _formatted_time(moment: int | datetime | None, spec: str = "%Y-%m-%d %H:%M:%S") -> str:
    if moment is None:
        return _MISSING
    return (to_datetime(moment) if isinstance(moment, int) else moment).strftime(spec)


def _formatted_duration(ms: float | None) -> str:
    if ms is None:
        return _MISSING
    for unit, length_ms, least in (("d", DAY_MS, 2), ("h", HOUR_MS, 2), ("min", MINUTE_MS, 1)):
        if ms >= least * length_ms:
            return f"{ms // length_ms:,.0f} {unit}"
    return "< 1 min"

"""Pages from templates. Each carries its own style and script, so nothing else has to be served."""

import base64
import hashlib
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
from fraudstream_core.pan.tokens import abbreviate_token
from fraudstream_schemas.time import to_datetime

_NOTHING = "\N{EN DASH}"


def render(request: Request, template: str, status: int = 200, **values: Any) -> HTMLResponse:
    shared = {
        "user": getattr(request.state, "user", None),
        "csrf": csrf_token(request.cookies.get(SESSION_COOKIE, "")),
        "url": request.url,
    }
    error = request.app.state.console.tokens.masked(values.get("error") or "")
    page = _templates().get_template(f"{template}.html").render(shared | values | {"error": error})
    return HTMLResponse(page, status, _headers())


def redirect(address: str, **query: str) -> RedirectResponse:
    given = urlencode({name: value for name, value in query.items() if value})
    return RedirectResponse(f"{address}?{given}" if given else address, 303)


@cache
def _headers() -> dict[str, str]:
    """The browser runs this one script and this one style, and loads nothing from anywhere."""
    script, style = (
        base64.b64encode(hashlib.sha256(_asset(name).encode()).digest()).decode()
        for name in ("console.js", "console.css")
    )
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
        finalize=lambda value: _NOTHING if value is None else value,
    )
    environment.globals["asset"] = _asset
    environment.filters |= {
        "money": lambda amount: _formatted(amount, ",.2f"),
        "whole": lambda count: _formatted(count, ",.0f"),
        "percent": lambda share: _formatted(share, ".2%" if 0 < (share or 0) < 0.1 else ".0%"),
        "score": lambda score: _formatted(score, ".3f"),
        "when": _when,
        "card": abbreviate_token,
        "counted": lambda count, noun: f"{count:,} {noun}{'' if count == 1 else 's'}",
        "relative": lambda url: f"{url.path}?{url.query}",
    }
    return environment


def _formatted(value: float | None, layout: str) -> str:
    return _NOTHING if value is None else format(value, layout)


def _when(moment: int | datetime | None, layout: str = "%Y-%m-%d %H:%M:%S") -> str:
    if moment is None:
        return _NOTHING
    return (to_datetime(moment) if isinstance(moment, int) else moment).strftime(layout)

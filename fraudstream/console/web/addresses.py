"""Addresses within the console: the page that a form was on, and the page that an address belongs to."""

import re
from urllib.parse import unquote_plus, urlsplit

from fastapi import Request
from starlette.datastructures import URL

from fraudstream.console.redaction import redacted

# The query parameter that names the notice to show. It is no part of a page's own address.
NOTICE = "notice"


def local_address(address: str) -> str:
    """Returns a path with its query unchanged, or "/" if it could lead to another site."""
    return address if re.fullmatch(r"/(?!/)[!-\[\]-~]*", address) else "/"


def page_of(request: Request) -> str:
    """Returns the address of the page that was asked for, or that a form was sent from. It is "" if that is unknown."""
    source = str(request.url) if request.method == "GET" else request.headers.get("referer", "")
    try:
        parts = urlsplit(source)
    except ValueError:
        return ""
    address = str(URL(local_address(f"{parts.path}?{parts.query}")).remove_query_params(NOTICE))
    # An address that was typed by hand may hold a card number, which must not be repeated.
    is_safe = redacted(plain := unquote_plus(address), request.app.state.console.tokens) == plain
    return address if source and is_safe else ""


def with_notice(address: str, key: str) -> str:
    return str(URL(address).include_query_params(**{NOTICE: key}))


def parent_page(request: Request) -> str:
    """Returns the nearest page above the request's path, as /cases/7 is above /cases/7/claim."""
    routes = [route for page in request.app.state.pages for route in page.router.routes if "GET" in route.methods]
    path = request.url.path
    while path and not any(route.path_regex.match(path) for route in routes):
        path = path.rpartition("/")[0]
    return local_address(path) if redacted(path, request.app.state.console.tokens) == path else "/"

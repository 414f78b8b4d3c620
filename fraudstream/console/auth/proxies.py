"""Middleware that finds the client's address behind trusted proxies."""

import os

from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.middleware.proxy_headers import ProxyHeadersMiddleware

_FORWARDED_FOR = "x-forwarded-for"


def behind_proxies(app: ASGIApp, hops: int) -> ASGIApp:
    """Wraps the app to trust only the last `hops` forwarded addresses, and only from peers in `FORWARDED_ALLOW_IPS`.

    Uvicorn alone reads the chain back to its first untrusted address, so a client within a trusted range, such as an
    office on 10.0.0.0/8, could claim any address.
    """
    trusted = os.environ.get("FORWARDED_ALLOW_IPS", "127.0.0.1,::1")
    forwarded: ASGIApp = ProxyHeadersMiddleware(app, trusted)  # type: ignore[arg-type, assignment]

    async def with_short_chain(scope: Scope, receive: Receive, send: Send) -> None:
        headers = MutableHeaders(scope=scope)
        if chain := ",".join(headers.getlist(_FORWARDED_FOR)):
            headers[_FORWARDED_FOR] = ",".join(chain.split(",")[-hops:])
        await forwarded(scope, receive, send)

    return with_short_chain

"""Finds the client behind a trusted proxy."""

import os

from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.middleware.proxy_headers import ProxyHeadersMiddleware

_CHAIN = "x-forwarded-for"


def behind_proxies(app: ASGIApp, hops: int) -> ASGIApp:
    """Forwarded headers count only from the peers in `FORWARDED_ALLOW_IPS`, and only the last `hops` addresses do.

    Uvicorn alone reads the chain back to its first untrusted address. A client within a trusted range, such as an
    office on 10.0.0.0/8, could then go by any address that it wrote there itself.
    """
    trusted = os.environ.get("FORWARDED_ALLOW_IPS", "127.0.0.1,::1")
    forwarded: ASGIApp = ProxyHeadersMiddleware(app, trusted)  # type: ignore[arg-type, assignment]

    async def with_short_chain(scope: Scope, receive: Receive, send: Send) -> None:
        headers = MutableHeaders(scope=scope)
        if chain := ",".join(headers.getlist(_CHAIN)):
            headers[_CHAIN] = ",".join(chain.split(",")[-hops:])
        await forwarded(scope, receive, send)

    return with_short_chain

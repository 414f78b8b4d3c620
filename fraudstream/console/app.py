"""The FastAPI application: its routes, and the handler that turns an exception into a response."""

from contextlib import suppress

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from fraudstream.console.context import Console
from fraudstream.console.errors import RequestError
from fraudstream.console.redaction import redacted
from fraudstream.console.web import api
from fraudstream.console.web.addresses import NOTICE, page_of, parent_page
from fraudstream.console.web.forms import refused
from fraudstream.console.web.pages import PAGES
from fraudstream.console.web.rendering import redirect, render
from fraudstream_schemas.errors import FraudstreamError, Unreachable


def create_app(console: Console) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.state.console, app.state.pages = console, PAGES
    app.include_router(api.router)
    for page in PAGES:
        app.include_router(page.router)
    for kind in (FraudstreamError, HTTPException, RequestValidationError, ClientDisconnect):
        app.add_exception_handler(kind, _error_response)
    return app


def _error_response(request: Request, error: Exception) -> Response:
    """Answers the API with JSON, and a browser with the sign-in page, the form's page or an error page."""
    status, message = _status_and_message(error)
    tokens, path = request.app.state.console.tokens, request.url.path
    if path.startswith(("/v1/", "/openapi.json")):
        headers = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}.get(status)
        return JSONResponse({"error": tokens.masked(message)}, status, headers)
    page = page_of(request)
    if status == 401:
        return redirect("/sign-in", next="" if page == "/" else page)
    if status == 405 and request.method == "GET":
        return redirect(parent_page(request), **{NOTICE: redacted(request.query_params.get(NOTICE, ""), tokens)})
    if request.method == "POST" and page and hasattr(request.state, "user"):
        # The notice is kept in the database, which may be what has failed.
        with suppress(Unreachable):
            return refused(request, error, message)
    return render(request, "error", RequestError(message, status))


def _status_and_message(error: Exception) -> tuple[int, str]:
    match error:
        case RequestError():
            return error.status, str(error)
        case HTTPException():
            return error.status_code, error.detail
        case RequestValidationError():
            return 422, "; ".join(f"{each['loc'][-1]}: {each['msg']}" for each in error.errors())
    return 503 if isinstance(error, Unreachable) else 422, str(error)

"""The FastAPI application: its routes, and the handler that turns an exception into a response."""

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from fraudstream.console.context import Console
from fraudstream.console.errors import RequestError
from fraudstream.console.web import api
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
    """Answers the API with JSON, and a browser with the sign-in page or an error page."""
    status, message = _status_and_message(error)
    masked, path = request.app.state.console.tokens.masked, request.url.path
    if path.startswith(("/v1/", "/openapi.json")):
        headers = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}.get(status)
        return JSONResponse({"error": masked(message)}, status, headers)
    if status == 401:
        can_return = request.method == "GET" and path != "/" and masked(path) == path
        return redirect("/sign-in", next=path if can_return else "")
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

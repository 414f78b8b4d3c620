"""The web application: its routes, and how a fault is put to whoever asked."""

from typing import Any

from confluent_kafka import KafkaException
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from fraudstream.console.context import Console
from fraudstream.console.errors import RequestError
from fraudstream.console.web import api
from fraudstream.console.web.pages import audit, cases, health, lists, rules, sign_in, uploads
from fraudstream.console.web.rendering import redirect, render
from fraudstream_schemas.errors import FraudstreamError, Unreachable

PAGES = (sign_in, cases, rules, lists, health, uploads, audit)


def create_app(console: Console) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.state.console = console
    app.include_router(api.router)
    for part in PAGES:
        app.include_router(part.router)
    for fault in (FraudstreamError, KafkaException, HTTPException, RequestValidationError, ClientDisconnect):
        app.add_exception_handler(fault, _answer_fault)
    return app


def _answer_fault(request: Request, fault: Exception) -> Response:
    status, words = _explained(fault)
    masked, path = request.app.state.console.tokens.masked, request.url.path
    if path.startswith(("/v1/", "/openapi.json")):
        headers = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}.get(status)
        return JSONResponse({"error": masked(words)}, status, headers)
    if status == 401:
        onward = request.method == "GET" and path != "/" and masked(path) == path
        return redirect("/sign-in", next=path if onward else "")
    return render(request, "fault", status, error=words, code=status)


def _explained(fault: Any) -> tuple[int, str]:
    match fault:
        case RequestError():
            return fault.status, str(fault)
        case Unreachable():
            return 503, str(fault)
        case KafkaException():
            return 503, f"Kafka failed: {fault.args[0].str()}"
        case HTTPException():
            return fault.status_code, fault.detail
        case RequestValidationError():
            return 422, "; ".join(f"{error['loc'][-1]}: {error['msg']}" for error in fault.errors())
    return 422, str(fault)

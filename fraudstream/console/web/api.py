"""The HTTP API. The types of the topics' records also parse its bodies and describe them in OpenAPI."""

from importlib.metadata import version
from typing import Annotated, Any

import msgspec
import pyarrow as pa
from fastapi import APIRouter, Depends, Query, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.openapi.utils import get_openapi

from fraudstream.console.auth.access import RequestContext, RequireRole, read_body
from fraudstream.console.auth.roles import Role
from fraudstream.console.cases import queries, verdicts
from fraudstream.console.errors import RequestError
from fraudstream_schemas.events import Alert, Decision, Label, Transaction
from fraudstream_schemas.limits import MAX_RECORD_BYTES

router = APIRouter()

Service = Annotated[RequestContext, Depends(RequireRole(Role.service, max_form_bytes=None))]
Analyst = Annotated[RequestContext, Depends(RequireRole(Role.analyst, max_form_bytes=None))]
AnyUser = Annotated[RequestContext, Depends(RequireRole(Role.analyst, Role.service))]

_MAX_VERDICT_BYTES = 1024
_COMPONENT = "#/components/schemas/{name}"


class Verdict(msgspec.Struct):
    is_fraud: bool


class FiledAlert(Alert):
    """An alert, with its case and its latest label from an analyst or the bank."""

    case_id: int
    is_fraud: bool | None


class AlertPage(msgspec.Struct):
    """Newest first. `next` is the `cursor` of the following page, or null on the last."""

    alerts: list[FiledAlert]
    next: int | None


class Fault(msgspec.Struct):
    error: str


def _openapi_options(response: type, errors: dict[int, str], body: type | None = None) -> dict[str, Any]:
    """Returns the route's options that document its response, its errors by status, and its request body."""

    def content(kind: type) -> dict[str, Any]:
        return {"content": {"application/json": {"schema": {"$ref": _COMPONENT.format(name=kind.__name__)}}}}

    errors = {401: "No valid token", 403: "Not for this role", 422: "A bad request", **errors}
    return {
        "response_class": Response,
        "responses": {200: content(response)}
        | {code: {"description": why} | content(Fault) for code, why in errors.items()},
        "openapi_extra": {"requestBody": {"required": True} | content(body)} if body else None,
    }


def _json(body: bytes) -> Response:
    return Response(body, media_type="application/json")


_DECISION_ERRORS = {
    409: "The id was sent before, with other content",
    413: "The body is too large",
    503: "Kafka or the database is out of reach. Retry.",
    504: "The deadline passed. The decision may still be made, and a retry gets it.",
}


@router.post("/v1/decisions", operation_id="decide", **_openapi_options(Decision, _DECISION_ERRORS, Transaction))
async def decide(ctx: Service, deadline_ms: Annotated[int | None, Query(ge=1, le=60_000)] = None) -> Response:
    """Returns a transaction's decision synchronously. A retry gets the same response, and counts once."""
    body, console = await read_body(ctx.request, MAX_RECORD_BYTES), ctx.console
    return _json(await console.gateway.decide(body, deadline_ms or console.settings.console.deadline_ms))


@router.get("/v1/alerts", operation_id="list_alerts", **_openapi_options(AlertPage, {}))
def list_alerts(
    ctx: Analyst,
    limit: Annotated[int, Query(ge=1, le=1_000)] = 100,
    cursor: Annotated[int | None, Query(ge=1, lt=2**63)] = None,
    card_id: str | None = None,
) -> Response:
    """A page of alerts, newest first."""
    stored = card_id and ctx.console.tokens.lookup_values("card_id", pa.array([card_id]))[0].as_py()
    with ctx.console.database.reading() as connection:
        found = queries.newest_alerts(connection, limit + 1, cursor, stored)
    page = [FiledAlert(*msgspec.structs.astuple(each.alert), each.case_id, each.is_fraud) for each in found[:limit]]  # type: ignore[call-arg]
    return _json(msgspec.json.encode(AlertPage(page, found[limit - 1].id if len(found) > limit else None)))


@router.post(
    "/v1/alerts/{transaction_id:path}/verdict",
    operation_id="give_verdict",
    **_openapi_options(Label, {404: "No such alert"}, Verdict),
)
async def give_verdict(ctx: Analyst, transaction_id: str) -> Response:
    """Labels one transaction, and needs no claim. A later verdict corrects an earlier one."""
    try:
        verdict = msgspec.json.decode(await read_body(ctx.request, _MAX_VERDICT_BYTES), type=Verdict)
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise RequestError(f'Send a body like {{"is_fraud": true}}. {error}') from error

    def store() -> Label:
        with ctx.console.database.writing(exclusive=True) as connection:
            stored_id = queries.stored_transaction_id(connection, transaction_id, ctx.console.tokens) or transaction_id
            return verdicts.label_transaction(connection, stored_id, verdict.is_fraud, ctx.user)

    return _json(msgspec.json.encode(await run_in_threadpool(store)))


@router.get("/openapi.json", include_in_schema=False)
def openapi(_: AnyUser) -> dict[str, Any]:
    document = get_openapi(title="fraudstream", version=version("fraudstream"), routes=router.routes)
    kinds = (Transaction, Decision, AlertPage, Verdict, Label, Fault)
    document["security"] = [{"token": []}]
    document["components"] = {
        "schemas": msgspec.json.schema_components(kinds, ref_template=_COMPONENT)[1],
        "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
    }
    return document


@router.get("/healthz", include_in_schema=False)
async def healthz() -> dict[str, str]:
    return {"status": "ok"}

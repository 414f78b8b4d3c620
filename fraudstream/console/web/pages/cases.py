"""The case queue, the page of one case, and an analyst's actions on it."""

from bisect import bisect_right
from collections.abc import Callable
from typing import Annotated, Any

import pyarrow as pa
from fastapi import APIRouter, Query, Response
from sqlalchemy import Connection

from fraudstream.console.auth import audit
from fraudstream.console.auth.access import Analyst, PathId, RequestContext
from fraudstream.console.cases import actions, queries
from fraudstream.console.cases.card_history import recent_amounts
from fraudstream.console.cases.queries import QueueFilters
from fraudstream.console.errors import RequestError
from fraudstream.console.web import plots
from fraudstream.console.web.group_plot import MAX_DRAWN_CARDS, group_plot
from fraudstream.console.web.rendering import redirect, render
from fraudstream_core.hashing import fingerprints
from fraudstream_schemas.events import Alert
from fraudstream_schemas.limits import MAX_TEXT_LENGTH
from fraudstream_schemas.time import to_ms

router = APIRouter()

_MAX_COUNTED_CASES, _LISTED_PAYMENTS, _LISTED_ACTIONS = 100_000, 12, 100


@router.get("/")
def queue_page(ctx: Analyst, filters: Annotated[QueueFilters, Query()]) -> Response:
    with ctx.console.database.reading() as connection:
        if (search := queries.search_text(connection, filters.q, ctx.console.tokens)) != filters.q:
            # The page's links repeat its URL, which must not hold a card number.
            return redirect(f"/?{ctx.request.url.include_query_params(q=search).query}")
        cases, more = queries.list_cases(connection, filters, ctx.user.name)
        count = queries.count_open_cases(connection, _MAX_COUNTED_CASES)
    capped = count == _MAX_COUNTED_CASES
    return render(ctx.request, "queue", cases=cases, more=more, filters=filters, open_count=count, capped=capped)


@router.post("/")
def search_queue(ctx: Analyst) -> Response:
    """Redirects to the search with card numbers tokenised, which keeps them out of URLs and proxies' logs."""
    with ctx.console.database.reading() as connection:
        search = queries.search_text(connection, ctx.field("q")[:MAX_TEXT_LENGTH], ctx.console.tokens)
    filters = {name: ctx.field(name) for name in QueueFilters.model_fields} | {"q": search[:MAX_TEXT_LENGTH]}
    return redirect("/", **filters)


@router.get("/cases/{case_id}")
def case_page(ctx: Analyst, case_id: PathId, alert: int | None = None) -> Response:
    return _case_page(ctx, case_id, alert)


@router.post("/cases/{case_id}/claim")
def claim(ctx: Analyst, case_id: PathId) -> Response:
    return _run_action(ctx, case_id, lambda connection: actions.claim(connection, case_id, ctx.user))


@router.post("/cases/{case_id}/release")
def release(ctx: Analyst, case_id: PathId) -> Response:
    return _run_action(ctx, case_id, lambda connection: actions.release(connection, case_id, ctx.user))


@router.post("/cases/{case_id}/notes")
def add_note(ctx: Analyst, case_id: PathId) -> Response:
    note = ctx.console.tokens.masked(ctx.field("note"))
    return _run_action(ctx, case_id, lambda connection: actions.add_note(connection, case_id, ctx.user, note))


@router.post("/cases/{case_id}/verdict")
def give_verdict(ctx: Analyst, case_id: PathId) -> Response:
    def label(connection: Connection) -> str | None:
        verdict, revisions = ctx.field("verdict"), ctx.integers("revision")
        if verdict not in ("fraud", "genuine") or not revisions:
            raise RequestError("A verdict is fraud or genuine, and names the revision of its case")
        chosen = ctx.integers("alert")
        still_open = actions.label_alerts(connection, case_id, revisions[0], chosen, verdict == "fraud", ctx.user)
        return None if still_open else "/"

    return _run_action(ctx, case_id, label)


def _run_action(ctx: RequestContext, case_id: int, action: Callable[[Connection], str | None]) -> Response:
    """Runs the action and redirects to the path that it returns, or to the case. An error is shown on the case."""
    try:
        with ctx.console.database.writing() as connection:
            return redirect(action(connection) or f"/cases/{case_id}")
    except RequestError as error:
        return _case_page(ctx, case_id, None, error)


def _case_page(ctx: RequestContext, case_id: int, alert_id: int | None, error: RequestError | None = None) -> Response:
    """Renders the case around one of its alerts: `alert_id`, or else the top-scoring one without a verdict."""
    with ctx.console.database.reading() as connection:
        case = queries.get_case(connection, case_id)
        alerts, other_cases = queries.case_alerts(connection, case_id), queries.other_cases(connection, case)
        activity = audit.latest_entries(connection, _LISTED_ACTIONS, case_id=case_id)
    shown = max(alerts, key=lambda each: (each.id == alert_id, each.verdict is None, each.alert.score))
    history = ctx.console.card_history.read(shown.alert.card_id) if shown.alert.card_id else None
    alerted = set(fingerprints(pa.array([each.alert.transaction_id for each in alerts])).tolist())
    payments, shown_ms = history or [], to_ms(shown.alert.event_time)
    # The table ends a few payments after the alert, however many have followed since.
    end = bisect_right(payments, shown_ms, key=lambda payment: payment.time_ms) + _LISTED_PAYMENTS // 3
    moments = {"Up to this payment": shown_ms, "Up to its latest": payments[-1].time_ms} if payments else {}
    spending = {title: recent_amounts(payments, ms) for title, ms in moments.items() if ms >= payments[0].time_ms}
    return render(
        ctx.request,
        "case",
        error,
        case=case,
        alerts=alerts,
        shown=shown,
        other_cases=other_cases,
        activity=activity,
        history=history,
        alerted=alerted,
        payments=payments[:end][::-1][:_LISTED_PAYMENTS],
        spending=spending,
        reasons=plots.reasons(shown.alert.reasons),
        timeline=plots.timeline([each for each in payments if each.fingerprint not in alerted], alerts),
        draft=ctx.console.tokens.masked(ctx.field("note")),
        max_note_length=actions.MAX_NOTE_LENGTH,
        **_related(ctx, shown.alert),
    )


def _related(ctx: RequestContext, alert: Alert) -> dict[str, Any]:
    """Returns the template's values for the nearest past cases and the linked cards."""
    related = ctx.console.case_context.load(alert)
    members = related.members[:MAX_DRAWN_CARDS]
    with ctx.console.database.reading() as connection:
        cases = queries.latest_case_by_card(connection, [member["card_id"] for member in members])
        past_alerts = queries.alerts_by_transaction(connection, [each.transaction_id for each in related.neighbours])
    statuses = {card: "open" if c.is_open else "fraud" if c.is_fraud else "genuine" for card, c in cases.items()}
    plot = members and group_plot(related, statuses)
    return {"related": related, "members": members, "card_cases": cases, "past_alerts": past_alerts, "group_plot": plot}

"""The queue, and a case."""

from bisect import bisect_right
from collections.abc import Callable
from typing import Annotated, Any

import pyarrow as pa
from fastapi import APIRouter, Query, Response
from sqlalchemy import Connection

from fraudstream.console.auth import audit
from fraudstream.console.auth.access import Analyst, PathId, RequestContext
from fraudstream.console.cases import actions, queries, related_cases
from fraudstream.console.cases.card_history import spent
from fraudstream.console.cases.queries import QueueFilters
from fraudstream.console.errors import RequestError
from fraudstream.console.web import plots
from fraudstream.console.web.group_plot import DRAWN_CARDS, group_plot
from fraudstream.console.web.rendering import redirect, render
from fraudstream_core.hashing import fingerprints
from fraudstream_schemas.events import Alert
from fraudstream_schemas.limits import MAX_TEXT_LENGTH
from fraudstream_schemas.time import to_ms

router = APIRouter()

_COUNTED_CASES, _LISTED_PAYMENTS, _LISTED_DEEDS = 100_000, 12, 100


@router.get("/")
def queue_page(ctx: Analyst, filters: Annotated[QueueFilters, Query()]) -> Response:
    with ctx.console.database.reading() as connection:
        if (words := queries.search_text(connection, filters.q, ctx.console.tokens)) != filters.q:
            # The page's links repeat its address.
            return redirect(f"/?{ctx.request.url.include_query_params(q=words).query}")
        cases, more = queries.list_cases(connection, filters, ctx.user.name)
        waiting = queries.count_open_cases(connection, _COUNTED_CASES)
    return render(
        ctx.request,
        "queue",
        cases=cases,
        more=more,
        filters=filters,
        waiting=waiting,
        capped=waiting == _COUNTED_CASES,
    )


@router.post("/")
def search_queue(ctx: Analyst) -> Response:
    """The form posts, so that a card's number is in no address, and so in no history or proxy's log."""
    with ctx.console.database.reading() as connection:
        words = queries.search_text(connection, ctx.field("q")[:MAX_TEXT_LENGTH], ctx.console.tokens)
    filters = {name: ctx.field(name) for name in QueueFilters.model_fields} | {"q": words[:MAX_TEXT_LENGTH]}
    return redirect("/", **filters)


@router.get("/cases/{case_id}")
def case_page(ctx: Analyst, case_id: PathId, alert: int | None = None) -> Response:
    return _case_page(ctx, case_id, alert)


@router.post("/cases/{case_id}/claim")
def claim(ctx: Analyst, case_id: PathId) -> Response:
    return _act(ctx, case_id, lambda connection: actions.claim(connection, case_id, ctx.user))


@router.post("/cases/{case_id}/release")
def release(ctx: Analyst, case_id: PathId) -> Response:
    return _act(ctx, case_id, lambda connection: actions.release(connection, case_id, ctx.user))


@router.post("/cases/{case_id}/notes")
def add_note(ctx: Analyst, case_id: PathId) -> Response:
    note = ctx.console.tokens.masked(ctx.field("note"))
    return _act(ctx, case_id, lambda connection: actions.add_note(connection, case_id, ctx.user, note))


@router.post("/cases/{case_id}/verdict")
def give_verdict(ctx: Analyst, case_id: PathId) -> Response:
    def judge(connection: Connection) -> str | None:
        verdict, revisions = ctx.field("verdict"), ctx.numbers("revision")
        if verdict not in ("fraud", "genuine") or not revisions:
            raise RequestError("A verdict is fraud or genuine, and names the revision of its case")
        chosen = ctx.numbers("alert")
        still_open = actions.label_alerts(connection, case_id, revisions[0], chosen, verdict == "fraud", ctx.user)
        return None if still_open else "/"

    return _act(ctx, case_id, judge)


def _act(ctx: RequestContext, case_id: int, deed: Callable[[Connection], str | None]) -> Response:
    """The deed may say where to go next. If it is refused, the case is shown as it now stands."""
    try:
        with ctx.console.database.writing() as connection:
            return redirect(deed(connection) or f"/cases/{case_id}")
    except RequestError as error:
        return _case_page(ctx, case_id, None, status=error.status, error=str(error))


def _case_page(ctx: RequestContext, case_id: int, alert_id: int | None, **trouble: Any) -> Response:
    with ctx.console.database.reading() as connection:
        case = queries.get_case(connection, case_id)
        alerts, others = queries.case_alerts(connection, case_id), queries.other_cases(connection, case)
        deeds = audit.latest_entries(connection, _LISTED_DEEDS, case_id=case_id)
    shown = max(alerts, key=lambda each: (each.id == alert_id, each.verdict is None, each.alert.score))
    history = ctx.console.cards.read(shown.alert.card_id) if shown.alert.card_id else None
    alerted = set(fingerprints(pa.array([each.alert.transaction_id for each in alerts])).tolist())
    payments, shown_ms = history or [], to_ms(shown.alert.event_time)
    # The table ends a few payments after the alert, however many have followed since.
    end = bisect_right(payments, shown_ms, key=lambda payment: payment.time_ms) + _LISTED_PAYMENTS // 3
    moments = {"Up to this payment": shown_ms, "Up to its latest": payments[-1].time_ms} if payments else {}
    figures = {title: spent(payments, time_ms) for title, time_ms in moments.items() if time_ms >= payments[0].time_ms}
    return render(
        ctx.request,
        "case",
        case=case,
        alerts=alerts,
        shown=shown,
        others=others,
        deeds=deeds,
        history=history,
        alerted=alerted,
        payments=payments[:end][::-1][:_LISTED_PAYMENTS],
        figures=figures,
        reasons=plots.reasons(shown.alert.reasons),
        timeline=plots.timeline([each for each in payments if each.fingerprint not in alerted], alerts),
        draft=ctx.console.tokens.masked(ctx.field("note")),
        longest_note=actions.MAX_NOTE_LENGTH,
        **_surroundings(ctx, shown.alert),
        **trouble,
    )


def _surroundings(ctx: RequestContext, alert: Alert) -> dict[str, Any]:
    around = ctx.console.case_context.around(alert)
    members = around.group.members[:DRAWN_CARDS] if around.group else []
    with ctx.console.database.reading() as connection:
        card_cases = related_cases.latest_cases(connection, [member["card_id"] for member in members])
        filed = related_cases.filed_alerts(connection, [each.transaction_id for each in around.neighbours])
    standing = {card: related_cases.standing(case) for card, case in card_cases.items()}
    return {
        "around": around,
        "members": members,
        "card_cases": card_cases,
        "standing": standing,
        "filed": filed,
        "group_plot": around.group and group_plot(around.group, standing),
    }

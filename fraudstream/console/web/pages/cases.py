"""The page of one case."""

from typing import Annotated, Any

import pyarrow as pa
from fastapi import APIRouter, BackgroundTasks, Query, Response
from pydantic import Field

from fraudstream.console.auth.access import Analyst, PathId, RequestContext
from fraudstream.console.cases import actions, queries, queue, verdicts
from fraudstream.console.cases.card_history import recent_amounts
from fraudstream.console.db.tables import storable
from fraudstream.console.entities.payments import find_payments
from fraudstream.console.web import plots
from fraudstream.console.web.group_plot import MAX_DRAWN_CARDS, group_plot
from fraudstream.console.web.rendering import redirect, render
from fraudstream_aggregator.features.entities import CARD
from fraudstream_core.hashing import fingerprints
from fraudstream_schemas.events import Alert
from fraudstream_schemas.time import to_ms

router = APIRouter()

_LISTED_PAYMENTS = 25
PageNumber = Annotated[int, Field(ge=1, le=100_000)]


class CaseView(queue.QueueFilters):
    """What a case's page shows, beside the place in the queue that it was opened from."""

    alert: int | None = Field(default=None, ge=1, lt=2**63)
    unticked: list[int] = Field(default_factory=list)
    alerts_page: PageNumber = 1
    notes_page: PageNumber = 1
    activity_page: PageNumber = 1


@router.get("/cases/{case_id}")
def case_page(ctx: Analyst, case_id: PathId, view: Annotated[CaseView, Query()], later: BackgroundTasks) -> Response:
    with ctx.console.database.reading() as connection:
        if (search := queries.search_text(connection, view.q, ctx.console.tokens)) != view.q:
            return redirect(view.address(f"/cases/{case_id}", q=search))
        case, shown = queries.get_case(connection, case_id), queries.case_alert(connection, case_id, view.alert)
        alerts, more_alerts = queries.case_alerts(connection, case_id, view.alerts_page)
        notes = queries.case_entries(connection, case_id, True, view.notes_page)
        activity = queries.case_entries(connection, case_id, False, view.activity_page)
        other_cases, analysts = queries.other_cases(connection, case), queries.analyst_names(connection)
        viewers = queue.other_viewers(connection, case_id, ctx.user.name)
    later.add_task(_record_viewer, ctx, case_id)
    seen: dict[str, str] = {}
    for each in alerts:
        seen |= verdicts.verdict_state(storable(each.alert.transaction_id), each.verdict, each.verdict_by)
    card_id, shown_ms = shown.alert.card_id, to_ms(shown.alert.event_time)
    history = ctx.console.card_history.read(card_id) if card_id else None
    payments, recent = history or [], []
    if card_id:
        with ctx.console.database.reading() as connection:
            found = find_payments(ctx.console, connection, CARD, card_id, _LISTED_PAYMENTS)
            found.history = payments
            recent = found.page(connection, ctx.console.tokens, 0, _LISTED_PAYMENTS)
    alerted = set(fingerprints(pa.array([each.alert.transaction_id for each in alerts], pa.string())).tolist())
    moments = {"Up to this payment": shown_ms, "Up to its latest": payments[-1].time_ms} if payments else {}
    spending = {title: recent_amounts(payments, ms) for title, ms in moments.items() if ms >= payments[0].time_ms}
    return render(
        ctx.request,
        "case",
        view=view,
        seen=seen,
        claim=actions.claim_state(case),
        more_alerts=more_alerts,
        notes=notes,
        analysts=analysts,
        viewers=viewers,
        snoozes=actions.SNOOZES,
        case=case,
        alerts=alerts,
        shown=shown,
        other_cases=other_cases,
        activity=activity,
        history=history,
        payments=recent,
        spending=spending,
        reasons=plots.reasons(shown.alert.reasons),
        timeline=plots.timeline([each for each in payments if each.fingerprint not in alerted], alerts or [shown]),
        max_note_length=actions.MAX_NOTE_LENGTH,
        **_related(ctx, shown.alert),
    )


def _record_viewer(ctx: RequestContext, case_id: int) -> None:
    with ctx.console.database.writing() as connection:
        queue.record_viewer(connection, case_id, ctx.user.name)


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

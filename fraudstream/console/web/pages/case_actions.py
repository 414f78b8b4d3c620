"""The forms of a case's page. Their addresses carry the analyst's place in the queue."""

from typing import Annotated, Any

from fastapi import APIRouter, Query, Response
from sqlalchemy import Connection, Row

from fraudstream.console.auth.access import Analyst, PathId, RequestContext
from fraudstream.console.cases import actions, queries, queue, verdicts
from fraudstream.console.cases.queue import QueueFilters
from fraudstream.console.errors import Conflict, RequestError
from fraudstream.console.web.forms import Done, once, page_of, seen

router = APIRouter(prefix="/cases/{case_id}")

Place = Annotated[QueueFilters, Query()]


@router.post("/claim")
@once
def claim(ctx: Analyst, case_id: PathId) -> Response:
    with ctx.console.database.writing() as connection:
        actions.claim(connection, case_id, ctx.user)
    return Done(_same_page(ctx, case_id))


@router.post("/release")
@once
def release(ctx: Analyst, case_id: PathId) -> Response:
    with ctx.console.database.writing() as connection:
        actions.assign(connection, case_id, ctx.user, None, seen(ctx))
    return Done(_same_page(ctx, case_id))


@router.post("/assign")
@once
def assign(ctx: Analyst, case_id: PathId) -> Response:
    with ctx.console.database.writing() as connection:
        actions.assign(connection, case_id, ctx.user, ctx.field("to"), seen(ctx))
    return Done(_same_page(ctx, case_id), f"Case {case_id} is assigned to {ctx.field('to')}.")


@router.post("/notes")
@once
def add_note(ctx: Analyst, case_id: PathId) -> Response:
    with ctx.console.database.writing() as connection:
        actions.add_note(connection, case_id, ctx.user, ctx.console.tokens.masked(ctx.field("note")))
    return Done(_same_page(ctx, case_id))


@router.post("/snooze")
@once
def snooze(ctx: Analyst, case_id: PathId, place: Place) -> Response:
    with ctx.console.database.writing(exclusive=True) as connection:
        actions.snooze(connection, case_id, ctx.user, length := ctx.field("length"), ctx.field("seen_alerts"))
        _add_typed_note(connection, ctx, case_id)
        following = _following(connection, ctx, place, queries.get_case(connection, case_id))
    return Done(following, f"Case {case_id} is snoozed for {length}.", place.address(f"/cases/{case_id}/wake"))


@router.post("/wake")
@once
def wake(ctx: Analyst, case_id: PathId, place: Place) -> Response:
    with ctx.console.database.writing() as connection:
        actions.wake(connection, case_id, ctx.user)
    return Done(place.address(f"/cases/{case_id}"), f"Case {case_id} is back in the queue.")


@router.post("/skip")
def skip(ctx: Analyst, case_id: PathId, place: Place) -> Response:
    with ctx.console.database.writing(exclusive=True) as connection:
        return Done(_following(connection, ctx, place, queries.get_case(connection, case_id)))


@router.post("/verdict")
@once
def give_verdict(ctx: Analyst, case_id: PathId, place: Place) -> Response:
    if (verdict := ctx.field("verdict")) not in ("fraud", "genuine"):
        raise RequestError("A verdict is fraud or genuine")
    chosen, path = {*ctx.integers("alert"), *ctx.integers("correct")}, f"/cases/{case_id}"
    with ctx.console.database.writing(exclusive=True) as connection:
        before = queries.get_case(connection, case_id)
        batch = verdicts.label_alerts(connection, case_id, chosen, verdict == "fraud", ctx.user, seen(ctx))
        _add_typed_note(connection, ctx, case_id)
        closes = before.is_open and not queries.get_case(connection, case_id).is_open
        following = _following(connection, ctx, place, before) if closes else place.address(path)
    alerts = "1 alert" if len(chosen) == 1 else f"{len(chosen)} alerts"
    message = f"Case {case_id} is closed, with {alerts} marked" if closes else f"Case {case_id} has {alerts} marked"
    return Done(following, f"{message} as {verdict}. {verdicts.CAN_UNDO}", place.address(f"{path}/undo/{batch}"))


@router.post("/undo/{batch}")
@once
def undo_verdict(ctx: Analyst, case_id: PathId, batch: str, place: Place) -> Response:
    path = f"/cases/{case_id}"
    with ctx.console.database.writing(exclusive=True) as connection:
        # The alerts that the verdict left out come back without their ticks.
        left_out = [each.id for each in queries.case_alerts(connection, case_id)[0] if each.verdict is None]
        try:
            verdicts.undo(connection, batch, ctx.user)
        except Conflict as error:
            error.address = place.address(path)
            raise
    return Done(place.address(path, unticked=left_out), verdicts.UNDONE)


def _same_page(ctx: RequestContext, case_id: int) -> str:
    return page_of(ctx.request) or f"/cases/{case_id}"


def _add_typed_note(connection: Connection, ctx: RequestContext, case_id: int) -> None:
    """Stores the note that was being written when an action leaves the case."""
    if note := ctx.console.tokens.masked(ctx.field("note")).strip():
        actions.add_note(connection, case_id, ctx.user, note)


def _following(connection: Connection, ctx: RequestContext, place: QueueFilters, case: Row[Any]) -> str:
    """Returns the address of the next case, or of the queue if there is none."""
    case_id = queue.next_case(connection, place, case, ctx.user.name)
    return place.address(f"/cases/{case_id}" if case_id else "/")

"""The search box, and the page of a card, another entity or a payment."""

from datetime import UTC, date, datetime
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Response

from fraudstream.console.auth.access import Analyst, RequestContext
from fraudstream.console.cases import actions, queries, verdicts
from fraudstream.console.entities import search
from fraudstream.console.entities.archived_rows import PAYMENT
from fraudstream.console.entities.lookup import END_OF_TIME_MS
from fraudstream.console.entities.payments import find_payments, outcome_state, outcomes
from fraudstream.console.errors import Forbidden, NotFound, RequestError, require_unchanged
from fraudstream.console.redaction import redacted
from fraudstream.console.web.forms import Done, once, page_of, seen
from fraudstream.console.web.rendering import redirect, render
from fraudstream_aggregator.features.entities import CARD, DEVICE, Entity
from fraudstream_schemas.columns import times_ms
from fraudstream_schemas.limits import MAX_TEXT_LENGTH
from fraudstream_schemas.time import DAY_MS, to_ms
from fraudstream_scorer.rules.fields import TextField

router = APIRouter()

_PAGE_SIZE, _MAX_PAGES = 50, 100
# The totals, the cases and the linked entities come from this many payments, or from all up to the page shown.
_SUMMED_PAYMENTS = 500
# A value of several fields is longer than one text.
Value = Annotated[str, Query(alias="id", min_length=1, max_length=8 * MAX_TEXT_LENGTH)]


@router.post("/search")
def find(ctx: Analyst) -> Response:
    """Redirects to what the text names. A card number becomes its token here, and so reaches no URL."""
    typed = ctx.field("q").strip()[:MAX_TEXT_LENGTH]
    with ctx.console.database.reading() as connection:
        matches = search.exact_matches(ctx.console, connection, typed) if typed else []
        if len(matches) == 1:
            return redirect(matches[0].address)
        text = queries.search_text(connection, typed, ctx.console.tokens)[:MAX_TEXT_LENGTH]
    return redirect("/search", q=matches[0].value) if matches else redirect("/", q=text, view=text and "all")


@router.get("/search")
def matches_page(ctx: Analyst, q: Annotated[str, Query(max_length=MAX_TEXT_LENGTH)] = "") -> Response:
    with ctx.console.database.reading() as connection:
        matches = search.exact_matches(ctx.console, connection, q) if q else []
    return render(ctx.request, "search", matches=matches) if matches else redirect("/")


@router.get("/entities/{kind}")
def entity_page(
    ctx: Analyst,
    kind: str,
    value: Value,
    page: Annotated[int, Query(ge=1, le=_MAX_PAGES)] = 1,
    until: date | Literal[""] = "",
) -> Response:
    console, entity, stop = ctx.console, _entity(ctx, kind), page * _PAGE_SIZE
    before_ms = to_ms(datetime(until.year, until.month, until.day, tzinfo=UTC)) + DAY_MS if until else END_OF_TIME_MS
    with console.database.reading() as connection:
        found = find_payments(console, connection, entity, value, max(_SUMMED_PAYMENTS, stop + 1), before_ms)
        if entity == CARD:
            history = console.card_history.read(value) or []
            found.history = [each for each in history if each.time_ms < before_ms]
        if not (len(found.rows) or found.history):
            if (stored := search.stored_value(console, connection, entity, value)) is None:
                raise NotFound(
                    found.problem or f"No payment is known with the {kind} {redacted(value, console.tokens)}"
                )
            if stored != value:
                return redirect(search.entity_address(kind, stored))
        rows = found.page(connection, console.tokens, stop - _PAGE_SIZE, stop + 1)
        ids = found.rows["transaction_id"].to_pylist()
        cases = queries.cases_of(connection, ids, value if entity == CARD else None)
        frauds = sum(each.is_fraud for each in outcomes(connection, ids, console.tokens).values())
    state: dict[str, str] = {}
    for row in rows[:_PAGE_SIZE]:
        state |= outcome_state(row["transaction_id"], row["label"]) if row["transaction_id"] else {}
    others = {name: each for name, each in console.lookup.entities().items() if each not in (entity, PAYMENT)}
    return render(
        ctx.request,
        "entity",
        kind=kind,
        value=value,
        until=until,
        found=found,
        is_partial=len(found.rows) >= _SUMMED_PAYMENTS,
        frauds=frauds,
        payments=rows[:_PAGE_SIZE],
        seen=state,
        page=page,
        more=len(rows) > _PAGE_SIZE and page < _MAX_PAGES,
        cases=cases,
        links={name: links for name, each in others.items() if (links := found.links(each))},
        may_block=_may_block(ctx, entity),
    )


@router.post("/entities/{kind}")
def choose_day(ctx: Analyst, kind: str, value: Value) -> Response:
    return redirect(f"/entities/{kind}", id=value, until=ctx.console.tokens.masked(ctx.field("until")))


@router.get("/entities/{kind}/lists")
def list_entries(ctx: Analyst, kind: str, value: Value) -> Response:
    """The entity's page loads this part afterwards, so that it opens while Kafka is slow or away."""
    entries = ctx.console.lists.entries_of(TextField.of(_entity(ctx, kind)), value)
    return render(ctx.request, "entity_lists", entries=entries)


@router.post("/entities/{kind}/block")
@once
def block(ctx: Analyst, kind: str, value: Value) -> Response:
    if not _may_block(ctx, entity := _entity(ctx, kind)):
        raise Forbidden("An analyst can block a card or a device. Anything else needs an admin.")
    with ctx.console.database.reading() as connection:
        if not (stored := search.stored_value(ctx.console, connection, entity, value)):
            raise NotFound(f"No payment is known with this {kind}")
    field, lasting, note = TextField.of(entity).name, ctx.field("lasting"), ctx.field("note")
    published = ctx.console.lists.add_entries("block", field, [stored], lasting, note, ctx.user.name, True)
    return Done(page_of(ctx.request) or search.entity_address(kind, stored), published.summary)


@router.post("/payments/verdict")
@once
def mark_payments(ctx: Analyst) -> Response:
    console, verdict = ctx.console, ctx.field("verdict")
    ids = list(dict.fromkeys(map(str, ctx.form.getlist("payment"))))
    if verdict not in ("fraud", "genuine") or not 0 < len(ids) <= _PAGE_SIZE:
        raise RequestError("Tick the payments to mark as fraud or genuine")
    with console.database.reading() as connection:
        found = [find_payments(console, connection, PAYMENT, each, 1) for each in ids]
    if missing := next((each for each in found if not len(each.rows)), None):
        raise NotFound(missing.problem or "One of these payments is not in the archive")
    with console.database.writing(exclusive=True) as connection:
        known, current, times = outcomes(connection, ids, console.tokens), dict[str, str](), {}
        for name, payment in zip(ids, found, strict=True):
            current |= outcome_state(name, known.get(name))
            # The new label must be reported later than the one that it replaces.
            times[name] = max(int(times_ms(payment.rows)[0]), known[name].reported_ms + 1 if name in known else 0)
        require_unchanged({label: shown for label, shown in seen(ctx).items() if label in current}, current)
        for stored in queries.alerts_by_transaction(connection, ids).values():
            actions.require_no_other_claim(queries.get_case(connection, stored.case_id), ctx.user)
        batch = verdicts.label_payments(connection, times, verdict == "fraud", ctx.user)
    counted = "1 payment is" if len(ids) == 1 else f"{len(ids)} payments are"
    return Done(page_of(ctx.request), f"{counted} marked as {verdict}. {verdicts.CAN_UNDO}", f"/payments/undo/{batch}")


@router.post("/payments/undo/{batch}")
@once
def undo_marks(ctx: Analyst, batch: str) -> Response:
    with ctx.console.database.writing(exclusive=True) as connection:
        verdicts.undo(connection, batch, ctx.user)
    return Done(page_of(ctx.request), verdicts.UNDONE)


def _entity(ctx: RequestContext, kind: str) -> Entity:
    if kind not in (known := ctx.console.lookup.entities()):
        raise NotFound(f"There is no entity {kind}. The known ones are {', '.join(known)}.")
    return known[kind]


def _may_block(ctx: RequestContext, entity: Entity) -> bool:
    return entity in (CARD, DEVICE) or (ctx.user.is_admin and entity != PAYMENT)

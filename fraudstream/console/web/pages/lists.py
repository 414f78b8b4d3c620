"""The page that shows and edits the block and allow lists."""

from typing import Annotated, Any

from fastapi import APIRouter, Depends, Response

from fraudstream.console.auth.access import Admin, Analyst, RequestContext, RequireRole
from fraudstream.console.card_values import SuspectedCardNumber, redacted_lines
from fraudstream.console.cases import queries
from fraudstream.console.errors import RequestError
from fraudstream.console.redaction import looks_like_a_card
from fraudstream.console.sync import counters
from fraudstream.console.web.rendering import redirect, render
from fraudstream_schemas.columns import TEXT_FIELDS
from fraudstream_schemas.limits import MAX_TEXT_LENGTH
from fraudstream_schemas.time import to_datetime, wall_clock_ms

router = APIRouter()

_MAX_PASTED_BYTES = 8 * 2**20
_LISTED_ENTRIES = 100


@router.get("/lists")
def lists_page(ctx: Analyst, q: str = "", card: str = "") -> Response:
    # A case links here with its stored card id, which may look like a card number without being one.
    with ctx.console.database.reading() as connection:
        stored = queries.search_text(connection, card, ctx.console.tokens)
    return _page(ctx, q.strip(), {"values": stored, "not_card_numbers": looks_like_a_card(stored, "card_id")})


@router.post("/lists/search")
def search_lists(ctx: Analyst) -> Response:
    """Redirects to the search with card numbers tokenised, which keeps them out of URLs."""
    search, _ = ctx.console.rules.search(ctx.console.rules.read().entries, ctx.field("q").strip()[:MAX_TEXT_LENGTH])
    return redirect("/lists", q=search)


@router.post("/lists")
def add_entries(ctx: Annotated[RequestContext, Depends(RequireRole(max_form_bytes=_MAX_PASTED_BYTES))]) -> Response:
    draft = {name: ctx.field(name).strip() for name in ("list", "field", "values", "lasting", "note")}
    values, tokens = [line.strip() for line in ctx.field("values").splitlines()], ctx.console.tokens
    try:
        ctx.console.rules.add_entries(
            draft["list"], draft["field"], values, draft["lasting"], draft["note"], ctx.user.name, ctx.not_card_numbers
        )
    except RequestError as error:
        field = draft["field"] if draft["field"] in TEXT_FIELDS else "card_id"
        draft |= {"values": redacted_lines(values, field, tokens), "note": tokens.masked(draft["note"])}
        return _page(ctx, "", draft | {"not_card_numbers": ctx.not_card_numbers}, error)
    return redirect("/lists")


@router.post("/lists/remove")
def remove_entry(ctx: Admin) -> Response:
    ctx.console.rules.remove_entries(ctx.field("field"), [ctx.field("value")], ctx.user.name)
    return redirect("/lists")


def _page(ctx: RequestContext, search: str, draft: dict[str, Any], error: RequestError | None = None) -> Response:
    entries = ctx.console.rules.read().entries
    search, found = ctx.console.rules.search(entries, search)
    with ctx.console.database.reading() as connection:
        hits = counters.totals(connection)
    return render(
        ctx.request,
        "lists",
        error,
        sizes={each["values"]: each["counts"] for each in entries["list"].value_counts().to_pylist()},
        hits=hits,
        entries=found[:_LISTED_ENTRIES].to_pylist(),
        found=len(found),
        search=search,
        suspected_number=isinstance(error, SuspectedCardNumber),
        draft=draft,
        fields=TEXT_FIELDS,
        now=to_datetime(wall_clock_ms()),
    )

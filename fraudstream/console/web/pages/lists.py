"""The page that shows and edits the block and allow lists."""

from typing import Annotated

from fastapi import APIRouter, Depends, Response

from fraudstream.console.auth.access import Admin, Analyst, RequestContext, RequireRole
from fraudstream.console.rules.lists import entry_state
from fraudstream.console.sync import counters
from fraudstream.console.web.forms import Done, once, page_of, seen
from fraudstream.console.web.rendering import redirect, render
from fraudstream_schemas.limits import MAX_TEXT_LENGTH
from fraudstream_schemas.time import to_datetime, wall_clock_ms

router = APIRouter()

_MAX_PASTED_BYTES = 8 * 2**20
_LISTED_ENTRIES = 100


@router.get("/lists")
def lists_page(ctx: Analyst, q: str = "") -> Response:
    entries = ctx.console.rules.read().entries
    search, found = ctx.console.lists.search(entries, q.strip())
    with ctx.console.database.reading() as connection:
        hits = counters.hits(connection)
    return render(
        ctx.request,
        "lists",
        sizes={each["values"]: each["counts"] for each in entries["list"].value_counts().to_pylist()},
        hits=hits,
        entries=ctx.console.lists.shown(found[:_LISTED_ENTRIES]),
        entry_state=entry_state,
        found=len(found),
        search=search,
        fields=ctx.console.rules.language.list_fields(),
        now=to_datetime(wall_clock_ms()),
    )


@router.post("/lists/search")
def search_lists(ctx: Analyst) -> Response:
    """Redirects to the search with card numbers tokenised, which keeps them out of URLs."""
    search, _ = ctx.console.lists.search(ctx.console.rules.read().entries, ctx.field("q").strip()[:MAX_TEXT_LENGTH])
    return redirect("/lists", q=search)


@router.post("/lists")
@once
def add_entries(ctx: Annotated[RequestContext, Depends(RequireRole(max_form_bytes=_MAX_PASTED_BYTES))]) -> Response:
    name, field, lasting, note = (ctx.field(each).strip() for each in ("list", "field", "lasting", "note"))
    values = [line.strip() for line in ctx.field("values").splitlines()]
    published = ctx.console.lists.add_entries(
        name, field, values, lasting, note, ctx.user.name, ctx.not_card_numbers, "replace" in ctx.form
    )
    return Done("/lists", published.summary)


@router.post("/lists/remove")
@once
def remove_entry(ctx: Admin) -> Response:
    published = ctx.console.lists.remove_entries(ctx.field("field"), [ctx.field("value")], ctx.user.name, seen(ctx))
    return Done(page_of(ctx.request) or "/lists", published.summary)

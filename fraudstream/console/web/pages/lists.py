"""The block and allow lists."""

from typing import Annotated, Any

from fastapi import APIRouter, Depends, Response

from fraudstream.console.auth.access import Admin, Analyst, RequestContext, RequireRole
from fraudstream.console.card_values import SuspectedCardNumber, redacted_lines
from fraudstream.console.cases import queries
from fraudstream.console.db.database import now_ms
from fraudstream.console.errors import RequestError
from fraudstream.console.redaction import looks_like_a_card
from fraudstream.console.sync import counters
from fraudstream.console.web.rendering import redirect, render
from fraudstream_schemas.columns import TEXT_FIELDS
from fraudstream_schemas.limits import MAX_TEXT_LENGTH
from fraudstream_schemas.time import to_datetime

router = APIRouter()

MAX_PASTED_BYTES = 8 * 2**20
_SHOWN = 100


@router.get("/lists")
def lists_page(ctx: Analyst, q: str = "", card: str = "") -> Response:
    # A case links here with its card as that is stored, which may look like a number and be none.
    with ctx.console.database.reading() as connection:
        stored = queries.search_text(connection, card, ctx.console.tokens)
    return _page(ctx, q.strip(), {"values": stored}, not_card_numbers=looks_like_a_card(stored, "card_id"))


@router.post("/lists/search")
def search_lists(ctx: Analyst) -> Response:
    """The form posts, so that a card's number is in no address."""
    return redirect("/lists", q=ctx.console.rules.read().sought(ctx.field("q").strip()[:MAX_TEXT_LENGTH]))


@router.post("/lists")
def add_entries(ctx: Annotated[RequestContext, Depends(RequireRole(form_bytes=MAX_PASTED_BYTES))]) -> Response:
    draft = {name: ctx.field(name).strip() for name in ("list", "field", "values", "lasting", "note")}
    values, tokens = [line.strip() for line in ctx.field("values").splitlines()], ctx.console.tokens
    try:
        ctx.console.rules.add_entries(
            draft["list"], draft["field"], values, draft["lasting"], draft["note"], ctx.user.name, ctx.not_card_numbers
        )
    except RequestError as error:
        field = draft["field"] if draft["field"] in TEXT_FIELDS else "card_id"
        draft |= {"values": redacted_lines(values, field, tokens), "note": tokens.masked(draft["note"])}
        doubted = isinstance(error, SuspectedCardNumber)
        return _page(ctx, "", draft, ctx.not_card_numbers, doubted, status=error.status, error=str(error))
    return redirect("/lists")


@router.post("/lists/remove")
def remove_entry(ctx: Admin) -> Response:
    ctx.console.rules.remove_entries(ctx.field("field"), [ctx.field("value")], ctx.user.name)
    return redirect("/lists")


def _page(
    ctx: RequestContext,
    words: str,
    draft: dict[str, str],
    not_card_numbers: bool,
    doubted: bool = False,
    **trouble: Any,
) -> Response:
    published = ctx.console.rules.read()
    found = published.search(words)
    with ctx.console.database.reading() as connection:
        hits = counters.totals(connection)
    return render(
        ctx.request,
        "lists",
        sizes={each["values"]: each["counts"] for each in published.entries["list"].value_counts().to_pylist()},
        hits=hits,
        entries=found[:_SHOWN].to_pylist(),
        found=len(found),
        words=published.sought(words),
        not_card_numbers=not_card_numbers,
        doubted=doubted,
        draft=draft,
        fields=TEXT_FIELDS,
        now=to_datetime(now_ms()),
        **trouble,
    )

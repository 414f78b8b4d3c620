"""The block and allow lists."""

from typing import Annotated, Any

from fastapi import APIRouter, Depends, Response

from fraudstream.console.auth.access import Admin, Analyst, RequestContext, RequireRole
from fraudstream.console.card_values import LooksLikeACard, shown_again
from fraudstream.console.cases import queue
from fraudstream.console.db.database import now_ms
from fraudstream.console.errors import Refused
from fraudstream.console.redaction import looks_like_a_card
from fraudstream.console.sync import counters
from fraudstream.console.web.rendering import render, see
from fraudstream_schemas.columns import TEXT_FIELDS
from fraudstream_schemas.limits import MAX_TEXT_LENGTH
from fraudstream_schemas.time import to_datetime

router = APIRouter()

MAX_PASTED_BYTES = 8 * 2**20
_SHOWN = 100


@router.get("/lists")
def lists_page(visit: Analyst, q: str = "", card: str = "") -> Response:
    # A case links here with its card as that is stored, which may look like a number and be none.
    with visit.console.database.reading() as connection:
        stored = queue.sought(connection, card, visit.console.tokens)
    return _page(visit, q.strip(), {"values": stored}, vouched=looks_like_a_card(stored, "card_id"))


@router.post("/lists/search")
def search_lists(visit: Analyst) -> Response:
    """The form posts, so that a card's number is in no address."""
    return see("/lists", q=visit.console.rules.read().sought(visit.field("q").strip()[:MAX_TEXT_LENGTH]))


@router.post("/lists")
def add_entries(visit: Annotated[RequestContext, Depends(RequireRole(form_bytes=MAX_PASTED_BYTES))]) -> Response:
    draft = {name: visit.field(name).strip() for name in ("list", "field", "values", "lasting", "note")}
    values, tokens = [line.strip() for line in visit.field("values").splitlines()], visit.console.tokens
    try:
        visit.console.rules.add_entries(
            draft["list"], draft["field"], values, draft["lasting"], draft["note"], visit.user.name, visit.vouches
        )
    except Refused as error:
        field = draft["field"] if draft["field"] in TEXT_FIELDS else "card_id"
        draft |= {"values": shown_again(values, field, tokens), "note": tokens.masked(draft["note"])}
        doubted = isinstance(error, LooksLikeACard)
        return _page(visit, "", draft, visit.vouches, doubted, status=error.status, error=str(error))
    return see("/lists")


@router.post("/lists/remove")
def remove_entry(visit: Admin) -> Response:
    visit.console.rules.remove_entries(visit.field("field"), [visit.field("value")], visit.user.name)
    return see("/lists")


def _page(
    visit: RequestContext, words: str, draft: dict[str, str], vouched: bool, doubted: bool = False, **trouble: Any
) -> Response:
    published = visit.console.rules.read()
    found = published.search(words)
    with visit.console.database.reading() as connection:
        hits = counters.totals(connection)
    return render(
        visit.request,
        "lists",
        sizes={each["values"]: each["counts"] for each in published.entries["list"].value_counts().to_pylist()},
        hits=hits,
        entries=found[:_SHOWN].to_pylist(),
        found=len(found),
        words=published.sought(words),
        vouched=vouched,
        doubted=doubted,
        draft=draft,
        fields=TEXT_FIELDS,
        now=to_datetime(now_ms()),
        **trouble,
    )

"""The block and allow lists."""

from typing import Annotated, Any

from fastapi import APIRouter, Depends, Response

from fraudstream.console import tallies
from fraudstream.console.access import Admin, Admits, Analyst, Visit
from fraudstream.console.database import now_ms
from fraudstream.console.errors import Refused
from fraudstream.console.rendering import render, see
from fraudstream_schemas.columns import TEXT_FIELDS
from fraudstream_schemas.time import to_datetime

router = APIRouter()

MAX_PASTED_BYTES = 8 * 2**20
_SHOWN = 100


@router.get("/lists")
def lists_page(visit: Analyst, q: str = "", card: str = "") -> Response:
    return _page(visit, q.strip(), {"values": card})


@router.post("/lists")
def add_entries(visit: Annotated[Visit, Depends(Admits(form_bytes=MAX_PASTED_BYTES))]) -> Response:
    draft = {name: visit.field(name).strip() for name in ("list", "field", "values", "lasting", "note")}
    values = [line.strip() for line in draft["values"].splitlines()]
    try:
        visit.console.rules.add_entries(
            draft["list"], draft["field"], values, draft["lasting"], draft["note"], visit.user.name
        )
    except Refused as error:
        return _page(visit, "", draft, status=error.status, error=visit.console.tokens.masked(str(error)))
    return see("/lists")


@router.post("/lists/remove")
def remove_entry(visit: Admin) -> Response:
    visit.console.rules.remove_entries(visit.field("field"), [visit.field("value")], visit.user.name)
    return see("/lists")


def _page(visit: Visit, words: str, draft: dict[str, str], **trouble: Any) -> Response:
    published = visit.console.rules.read()
    found, tokens = published.search(words), visit.console.tokens
    if draft.get("field", "card_id") == "card_id":
        draft = draft | {"values": tokens.sought(draft["values"])}
    draft = draft | {"note": tokens.masked(draft.get("note", ""))}
    with visit.console.database.reading() as connection:
        hits = tallies.totals(connection)
    return render(
        visit.request,
        "lists",
        sizes={each["values"]: each["counts"] for each in published.entries["list"].value_counts().to_pylist()},
        hits=hits,
        entries=found[:_SHOWN].to_pylist(),
        found=len(found),
        words=tokens.sought(words),
        draft=draft,
        fields=TEXT_FIELDS,
        now=to_datetime(now_ms()),
        **trouble,
    )

"""The page that shows the audit trail."""

from typing import Annotated

from fastapi import APIRouter, Query, Response
from fastapi.responses import PlainTextResponse

from fraudstream.console.auth import audit
from fraudstream.console.auth.access import Admin, PathId, RequestContext
from fraudstream.console.card_values import safe_search_text
from fraudstream.console.errors import NotFound
from fraudstream.console.web.rendering import redirect, render
from fraudstream_schemas.limits import MAX_TEXT_LENGTH

router = APIRouter()

_PAGE_SIZE = 100


@router.get("/audit")
def audit_page(
    ctx: Admin, who: str = "", q: str = "", before: Annotated[int | None, Query(ge=1, lt=2**63)] = None
) -> Response:
    filters = _filters(ctx, who, q)
    with ctx.console.database.reading() as connection:
        entries = audit.latest_entries(connection, _PAGE_SIZE + 1, filters["who"], before=before, words=filters["q"])
    shown, more = entries[:_PAGE_SIZE], len(entries) > _PAGE_SIZE
    return render(ctx.request, "audit", filters=filters, entries=shown, more=more, longest=audit.SHOWN_CHARACTERS)


@router.post("/audit")
def filter_audit(ctx: Admin) -> Response:
    return redirect("/audit", **_filters(ctx, ctx.field("who"), ctx.field("q")))


@router.get("/audit/{entry_id}")
def whole_entry(ctx: Admin, entry_id: PathId) -> Response:
    with ctx.console.database.reading() as connection:
        detail = audit.whole_detail(connection, entry_id)
    if detail is None:
        raise NotFound("The audit trail has no such entry")
    headers = {"Content-Disposition": f'attachment; filename="audit-{entry_id}.txt"', "Cache-Control": "no-store"}
    return PlainTextResponse(detail, headers=headers)


def _filters(ctx: RequestContext, who: str, words: str) -> dict[str, str]:
    """Returns the filters without card numbers, so that they are safe in an address."""

    def is_stored(text: str) -> bool:
        with ctx.console.database.reading() as connection:
            return bool(audit.latest_entries(connection, 1, words=text))

    tokens = ctx.console.tokens
    return {
        "who": tokens.masked(who.strip()),
        "q": safe_search_text(words.strip()[:MAX_TEXT_LENGTH], tokens, is_stored),
    }

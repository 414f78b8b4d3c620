"""The page that shows the audit trail."""

from typing import Annotated

from fastapi import APIRouter, Query, Response

from fraudstream.console.auth import audit
from fraudstream.console.auth.access import Admin
from fraudstream.console.web.rendering import redirect, render

router = APIRouter()

_PAGE_SIZE = 100


@router.get("/audit")
def audit_page(ctx: Admin, who: str = "", before: Annotated[int | None, Query(ge=1, lt=2**63)] = None) -> Response:
    with ctx.console.database.reading() as connection:
        entries = audit.latest_entries(connection, _PAGE_SIZE + 1, who.strip(), before=before)
    who = ctx.console.tokens.masked(who.strip())
    return render(ctx.request, "audit", entries=entries[:_PAGE_SIZE], more=len(entries) > _PAGE_SIZE, who=who)


@router.post("/audit")
def filter_audit(ctx: Admin) -> Response:
    return redirect("/audit", who=ctx.console.tokens.masked(ctx.field("who").strip()))

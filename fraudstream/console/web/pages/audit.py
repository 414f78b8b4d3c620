"""The audit trail."""

from typing import Annotated

from fastapi import APIRouter, Query, Response

from fraudstream.console.auth import audit
from fraudstream.console.auth.access import Admin, RequestContext
from fraudstream.console.web.rendering import redirect, render

router = APIRouter()

_PAGE_DEEDS = 100


@router.get("/audit")
def audit_page(ctx: Admin, who: str = "", before: Annotated[int | None, Query(ge=1, lt=2**63)] = None) -> Response:
    with ctx.console.database.reading() as connection:
        deeds = audit.latest_entries(connection, _PAGE_DEEDS + 1, who.strip(), before=before)
    return render(ctx.request, "audit", deeds=deeds[:_PAGE_DEEDS], more=len(deeds) > _PAGE_DEEDS, who=_name(ctx, who))


@router.post("/audit")
def filter_audit(ctx: Admin) -> Response:
    return redirect("/audit", who=_name(ctx, ctx.field("who")))


def _name(ctx: RequestContext, typed: str) -> str:
    return ctx.console.tokens.masked(typed.strip())

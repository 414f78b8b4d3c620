"""The audit trail."""

from typing import Annotated

from fastapi import APIRouter, Query, Response

from fraudstream.console.auth import audit
from fraudstream.console.auth.access import Admin, RequestContext
from fraudstream.console.web.rendering import render, see

router = APIRouter()

_PAGE_DEEDS = 100


@router.get("/audit")
def audit_page(visit: Admin, who: str = "", before: Annotated[int | None, Query(ge=1, lt=2**63)] = None) -> Response:
    with visit.console.database.reading() as connection:
        deeds = audit.trail(connection, _PAGE_DEEDS + 1, who.strip(), before=before)
    return render(
        visit.request, "audit", deeds=deeds[:_PAGE_DEEDS], more=len(deeds) > _PAGE_DEEDS, who=_name(visit, who)
    )


@router.post("/audit")
def filter_audit(visit: Admin) -> Response:
    return see("/audit", who=_name(visit, visit.field("who")))


def _name(visit: RequestContext, typed: str) -> str:
    return visit.console.tokens.masked(typed.strip())

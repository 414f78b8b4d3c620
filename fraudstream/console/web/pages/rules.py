"""The rules. Anyone who works cases may read and preview them, and only admins change them."""

from typing import Any, cast

import msgspec
from fastapi import APIRouter, Response

from fraudstream.console.auth.access import Admin, Analyst, RequestContext
from fraudstream.console.card_values import LooksLikeACard, checked_condition
from fraudstream.console.errors import Refused
from fraudstream.console.redaction import redacted
from fraudstream.console.rules.preview import preview
from fraudstream.console.sync import counters
from fraudstream.console.web import plots
from fraudstream.console.web.rendering import render, see
from fraudstream_schemas.columns import TEXT_FIELDS
from fraudstream_schemas.control import Rule
from fraudstream_schemas.events import Action
from fraudstream_scorer.rules.conditions import NUMBER_FIELDS
from fraudstream_scorer.rules.syntax import MAX_CONDITION_LENGTH, BadRule

router = APIRouter()

_BLANK = Rule("", "", "review")


@router.get("/rules")
def rules_page(visit: Analyst, edit: str = "") -> Response:
    return _page(visit, None, editing=edit)


@router.post("/rules/preview")
def preview_rule(visit: Analyst) -> Response:
    draft = _draft(visit)
    try:
        condition = checked_condition(draft.condition, visit.console.tokens, visit.vouches)
        draft = msgspec.structs.replace(draft, condition=condition)
        result = preview(visit.console.settings, condition)
    except (BadRule, Refused) as error:
        return _page(visit, draft, visit.field("editing"), error)
    chart = result and plots.daily("Matches a day", result.by_day)
    return _page(visit, draft, visit.field("editing"), previewed=True, preview=result, chart=chart)


@router.post("/rules")
def publish_rule(visit: Admin) -> Response:
    draft = _draft(visit)
    try:
        visit.console.rules.put_rule(draft, replace=draft.name == visit.field("editing"), vouched=visit.vouches)
    except (BadRule, Refused) as error:
        return _page(visit, draft, visit.field("editing"), error)
    return see("/rules")


@router.post("/rules/{name}/mode")
def change_mode(visit: Admin, name: str) -> Response:
    store, shadow = visit.console.rules, visit.field("mode") != "live"
    rule = msgspec.structs.replace(store.read().rule(name), shadow=shadow, author=visit.user.name)
    store.put_rule(rule, replace=True, vouched=True)
    return see("/rules")


@router.post("/rules/{name}/remove")
def remove_rule(visit: Admin, name: str) -> Response:
    visit.console.rules.remove_rule(name, visit.user.name)
    return see("/rules")


def _draft(visit: RequestContext) -> Rule:
    name, condition, action = (visit.field(each).strip() for each in ("name", "condition", "action"))
    return Rule(name, condition, cast(Action, action), visit.field("mode") != "live", visit.user.name)


def _page(
    visit: RequestContext,
    draft: Rule | None,
    editing: str,
    fault: Exception | None = None,
    previewed: bool = False,
    **outcome: Any,
) -> Response:
    published, tokens = visit.console.rules.read(), visit.console.tokens
    if draft:
        condition = redacted(draft.condition, tokens) if fault else draft.condition
        draft = msgspec.structs.replace(draft, name=tokens.masked(draft.name), condition=condition)
    with visit.console.database.reading() as connection:
        hits = counters.totals(connection)
    return render(
        visit.request,
        "rules",
        getattr(fault, "status", 422) if fault else 200,
        published=published,
        hits=hits,
        draft=draft or (published.rule(editing) if editing else _BLANK),
        editing=tokens.masked(editing),
        fault=tokens.masked(str(fault or "")),
        vouched=visit.vouches,
        doubted=isinstance(fault, LooksLikeACard),
        previewed=previewed,
        names=[*NUMBER_FIELDS, *TEXT_FIELDS, *visit.console.settings.features.names],
        longest=MAX_CONDITION_LENGTH,
        **outcome,
    )

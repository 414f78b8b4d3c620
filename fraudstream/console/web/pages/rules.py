"""The page that shows, previews and edits rules. Analysts may read and preview, and only admins may change them."""

from typing import Any, cast

import msgspec
from fastapi import APIRouter, Response

from fraudstream.console.auth.access import Admin, Analyst, RequestContext
from fraudstream.console.card_values import SuspectedCardNumber, checked_condition
from fraudstream.console.errors import RequestError
from fraudstream.console.redaction import redacted
from fraudstream.console.rules.preview import preview
from fraudstream.console.rules.store import get_rule
from fraudstream.console.sync import counters
from fraudstream.console.web import plots
from fraudstream.console.web.rendering import redirect, render
from fraudstream_schemas.columns import TEXT_FIELDS
from fraudstream_schemas.control import Rule
from fraudstream_schemas.events import Action
from fraudstream_scorer.rules.conditions import NUMBER_FIELDS
from fraudstream_scorer.rules.syntax import MAX_CONDITION_LENGTH, BadRule

router = APIRouter()


@router.get("/rules")
def rules_page(ctx: Analyst, edit: str = "") -> Response:
    return _page(ctx, None, edit)


@router.post("/rules/preview")
def preview_rule(ctx: Analyst) -> Response:
    draft = _draft(ctx)
    try:
        condition = checked_condition(draft.condition, ctx.console.tokens, ctx.not_card_numbers)
        draft = msgspec.structs.replace(draft, condition=condition)
        result = preview(ctx.console.settings, condition)
    except (BadRule, RequestError) as error:
        return _page(ctx, draft, ctx.field("editing"), error)
    chart = result and plots.daily("Matches a day", result.by_day)
    return _page(ctx, draft, ctx.field("editing"), preview=result, chart=chart)


@router.post("/rules")
def publish_rule(ctx: Admin) -> Response:
    draft, editing = _draft(ctx), ctx.field("editing")
    try:
        ctx.console.rules.put_rule(draft, replace=draft.name == editing, not_card_numbers=ctx.not_card_numbers)
    except (BadRule, RequestError) as error:
        return _page(ctx, draft, editing, error)
    return redirect("/rules")


@router.post("/rules/{name}/mode")
def change_mode(ctx: Admin, name: str) -> Response:
    store, shadow = ctx.console.rules, ctx.field("mode") != "live"
    rule = msgspec.structs.replace(get_rule(store.read(), name), shadow=shadow, author=ctx.user.name)
    store.put_rule(rule, replace=True, not_card_numbers=True)
    return redirect("/rules")


@router.post("/rules/{name}/remove")
def remove_rule(ctx: Admin, name: str) -> Response:
    ctx.console.rules.remove_rule(name, ctx.user.name)
    return redirect("/rules")


def _draft(ctx: RequestContext) -> Rule:
    name, condition, action = (ctx.field(each).strip() for each in ("name", "condition", "action"))
    return Rule(name, condition, cast(Action, action), ctx.field("mode") != "live", ctx.user.name)


def _page(
    ctx: RequestContext, draft: Rule | None, editing: str, error: Exception | None = None, **preview_values: Any
) -> Response:
    """Renders the rules with the form. `editing` names the published rule that the form replaces, if any."""
    published, tokens = ctx.console.rules.read(), ctx.console.tokens
    if draft:
        condition = redacted(draft.condition, tokens) if error else draft.condition
        draft = msgspec.structs.replace(draft, name=tokens.masked(draft.name), condition=condition)
    with ctx.console.database.reading() as connection:
        hits = counters.totals(connection)
    return render(
        ctx.request,
        "rules",
        error,
        published=published,
        hits=hits,
        draft=draft or (get_rule(published, editing) if editing else Rule("", "", "review")),
        editing=tokens.masked(editing),
        not_card_numbers=ctx.not_card_numbers,
        suspected_number=isinstance(error, SuspectedCardNumber),
        names=[*NUMBER_FIELDS, *TEXT_FIELDS, *ctx.console.settings.features.names],
        max_condition_length=MAX_CONDITION_LENGTH,
        **preview_values,
    )

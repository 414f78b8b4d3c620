"""The page that shows, previews and edits rules. Analysts may read and preview, and only admins may change them."""

from typing import Any, cast

import msgspec
from fastapi import APIRouter, Response

from fraudstream.console.auth.access import Admin, Analyst, RequestContext
from fraudstream.console.rules.language import read_condition
from fraudstream.console.rules.preview import preview
from fraudstream.console.sync import counters
from fraudstream.console.web import plots
from fraudstream.console.web.forms import Done, once, seen
from fraudstream.console.web.rendering import render
from fraudstream_schemas.control import Rule
from fraudstream_schemas.events import Action
from fraudstream_scorer.rules.syntax import MAX_CONDITION_LENGTH

router = APIRouter()


@router.get("/rules")
def rules_page(ctx: Analyst, edit: str = "") -> Response:
    return _page(ctx, None, edit)


@router.post("/rules/preview")
def preview_rule(ctx: Analyst) -> Response:
    draft, tokens = _draft(ctx), ctx.console.tokens
    ctx.console.rules.read()
    known, settings = ctx.console.rules.language.known(), ctx.console.settings
    condition, _ = read_condition(draft.condition, known, settings, tokens, ctx.not_card_numbers)
    draft = msgspec.structs.replace(draft, name=tokens.masked(draft.name), condition=condition)
    result = preview(settings, condition, known)
    chart = result and plots.daily("Matches a day", result.by_day)
    return _page(ctx, draft, ctx.field("editing"), preview=result, chart=chart)


@router.post("/rules")
@once
def publish_rule(ctx: Admin) -> Response:
    published = ctx.console.rules.put_rule(_draft(ctx), ctx.field("editing"), ctx.not_card_numbers, seen(ctx))
    return Done("/rules", published.summary)


@router.post("/rules/approval")
@once
def change_approval(ctx: Admin) -> Response:
    return Done("/rules", ctx.console.rules.require_approval(ctx.field("required") != "no", ctx.user.name).summary)


@router.post("/rules/{name}/mode")
@once
def change_mode(ctx: Admin, name: str) -> Response:
    shadow = ctx.field("mode") != "live"
    return Done("/rules", ctx.console.rules.set_mode(name, shadow, ctx.user.name, seen(ctx)).summary)


@router.post("/rules/{name}/remove")
@once
def remove_rule(ctx: Admin, name: str) -> Response:
    return Done("/rules", ctx.console.rules.remove_rule(name, ctx.user.name, seen(ctx)).summary)


@router.post("/rules/{name}/approve")
@once
def approve_rule(ctx: Admin, name: str) -> Response:
    return Done("/rules", ctx.console.rules.approve(name, ctx.user.name, seen(ctx)).summary)


@router.post("/rules/{name}/reject")
@once
def reject_rule(ctx: Admin, name: str) -> Response:
    return Done("/rules", ctx.console.rules.reject(name, ctx.user.name, seen(ctx)).summary)


def _draft(ctx: RequestContext) -> Rule:
    name, condition, action = (ctx.field(each).strip() for each in ("name", "condition", "action"))
    # A browser sends a box's line breaks as CRLF, which would make an untouched condition a new one.
    return Rule(name, condition.replace("\r\n", "\n"), cast(Action, action), ctx.field("mode") != "live", ctx.user.name)


def _page(ctx: RequestContext, draft: Rule | None, editing: str, **preview_values: Any) -> Response:
    """Renders the rules with the form. `editing` names the published rule that the form replaces, if any."""
    store, published = ctx.console.rules, ctx.console.rules.read()
    edited, editing = published.rules.get(editing), ctx.console.tokens.masked(editing)
    with ctx.console.database.reading() as connection:
        hits = counters.hits(connection, published.rules.values())
    return render(
        ctx.request,
        "rules",
        store=store,
        published=published,
        hits=hits,
        draft=draft or edited or Rule(editing, "", "review"),
        editing=editing,
        # A preview passes on what its form had seen, so that it cannot make an old draft look new.
        edited_state=seen(ctx) or store.state(edited),
        not_card_numbers=ctx.not_card_numbers,
        names=store.language.names(),
        max_condition_length=MAX_CONDITION_LENGTH,
        **preview_values,
    )

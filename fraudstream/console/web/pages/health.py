"""The health page, with its buttons that promote a model and roll one back."""

from fastapi import APIRouter, Response

from fraudstream.console.auth import audit
from fraudstream.console.auth.access import Admin, Analyst, RequestContext
from fraudstream.console.errors import Conflict, NotFound
from fraudstream.console.web import health_stats, plots
from fraudstream.console.web.rendering import redirect, render
from fraudstream_retrainer.deployment.manual import LiveModelChanged, promote, release_history, roll_back
from fraudstream_schemas.errors import Unreachable
from fraudstream_schemas.time import to_datetime, wall_clock_ms

router = APIRouter()

_LISTED_MODELS = 20


@router.get("/health")
def health_page(ctx: Analyst) -> Response:
    console, registry = ctx.console, ctx.console.registry
    with console.database.reading() as connection:
        rates, days = health_stats.rates(connection, wall_clock_ms()), health_stats.days(connection, console.settings)
        report, unsent = health_stats.latest_drift_report(connection), health_stats.unsent_verdicts(connection)
    try:
        history = release_history(console.kafka, registry)
    except Unreachable:
        history = registry.cached_history()
    return render(
        ctx.request,
        "health",
        rate=rates[max(rates)],
        workers=health_stats.workers(console.kafka),
        unsent=unsent,
        today=days[-1] if days else None,
        matured=next((day for day in reversed(days) if day.matured and day.precision is not None), None),
        label_delay=console.settings.label_delay,
        report=report,
        charts={
            "rate": plots.rate(rates),
            "budget": plots.budget(days),
            "precision": plots.precision(days),
            "drift": report and plots.drift(report),
        },
        history=history,
        models=registry.list_models()[::-1][:_LISTED_MODELS],
    )


@router.post("/models/roll-back")
def roll_back_model(ctx: Admin) -> Response:
    # A second click, or an old page, must not go back one model further.
    try:
        history = roll_back(ctx.console.kafka, ctx.console.registry, _by_whom(ctx), ctx.field("release"))
    except LiveModelChanged as error:
        raise Conflict(str(error)) from error
    models = " to ".join(release.model for release in history.releases[-2:])
    return _audit_and_redirect(ctx, "rolled back the model", f"from {models}")


@router.post("/models/promote")
def promote_model(ctx: Admin) -> Response:
    registry, version = ctx.console.registry, ctx.field("version")
    if version not in (record.version for record in registry.list_models()):
        raise NotFound(f"There is no model {version}")
    promote(ctx.console.kafka, registry, version, f"promoted {_by_whom(ctx)}")
    return _audit_and_redirect(ctx, "promoted a model", version)


def _by_whom(ctx: RequestContext) -> str:
    return f"by {ctx.user.name} at {to_datetime(wall_clock_ms()):%Y-%m-%d %H:%M:%S}"


def _audit_and_redirect(ctx: RequestContext, action: str, detail: str) -> Response:
    with ctx.console.database.writing() as connection:
        audit.record(connection, ctx.user.name, action, detail)
    return redirect("/health")

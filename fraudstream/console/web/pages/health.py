"""The health page, with its buttons that promote a model and roll one back."""

from fastapi import APIRouter, Response

from fraudstream.console.auth import audit
from fraudstream.console.auth.access import Admin, Analyst, RequestContext
from fraudstream.console.errors import NotFound, require_unchanged
from fraudstream.console.health import figures
from fraudstream.console.web import plots
from fraudstream.console.web.forms import Done, once, seen
from fraudstream.console.web.rendering import render
from fraudstream_core.control.release_history import ReleaseHistory
from fraudstream_retrainer.deployment.manual import promote, release_history, roll_back
from fraudstream_schemas.time import to_datetime, wall_clock_ms

router = APIRouter()

_LISTED_MODELS = 20


@router.get("/health")
def health_page(ctx: Analyst) -> Response:
    console, registry, checked = ctx.console, ctx.console.registry, ctx.console.health.run()
    with console.database.reading() as connection:
        rates, days = figures.rates(connection, wall_clock_ms()), figures.days(connection, console.settings)
        report, unsent = figures.latest_drift_report(connection), figures.unsent_verdicts(connection)
    history = checked.releases or registry.cached_history()
    return render(
        ctx.request,
        "health",
        rate=rates[max(rates)],
        parts=checked.parts,
        unsent=unsent,
        today=days[-1] if days else None,
        # Yesterday's overrun must not vanish with today's first payments.
        overrun=next((day for day in reversed(days[-2:]) if day.is_over_budget), None),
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
        live_state=_live_state(history),
        models=registry.list_models()[::-1][:_LISTED_MODELS],
    )


@router.post("/models/roll-back")
@once
def roll_back_model(ctx: Admin) -> Response:
    live = _unchanged_releases(ctx).live
    history = roll_back(ctx.console.kafka, ctx.console.registry, _by_whom(ctx), live.id if live else None)
    models = " to ".join(release.model for release in history.releases[-2:])
    return _audited(ctx, "rolled back the model", f"from {models}", history)


@router.post("/models/promote")
@once
def promote_model(ctx: Admin) -> Response:
    registry, version = ctx.console.registry, ctx.field("version")
    if version not in (record.version for record in registry.list_models()):
        raise NotFound(f"There is no model {version}")
    _unchanged_releases(ctx)
    history = promote(ctx.console.kafka, registry, version, f"promoted {_by_whom(ctx)}")
    return _audited(ctx, "promoted a model", version, history)


def _live_state(history: ReleaseHistory) -> dict[str, str]:
    releases = {"The live model": history.live, "The model before it": history.predecessor}
    return {label: release.model if release else "none" for label, release in releases.items()}


def _unchanged_releases(ctx: RequestContext) -> ReleaseHistory:
    history = release_history(ctx.console.kafka, ctx.console.registry)
    require_unchanged(seen(ctx), _live_state(history))
    return history


def _by_whom(ctx: RequestContext) -> str:
    return f"by {ctx.console.rules.values.user(ctx.user.name)} at {to_datetime(wall_clock_ms()):%Y-%m-%d %H:%M:%S}"


def _audited(ctx: RequestContext, action: str, detail: str, history: ReleaseHistory) -> Response:
    with ctx.console.database.writing() as connection:
        audit.record(connection, ctx.user.name, action, detail)
    return Done("/health", f"The model {history.releases[-1].model} is live.")

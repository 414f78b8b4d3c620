"""The page of the team's figures."""

from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, Query, Response
from sqlalchemy import func, select

from fraudstream.console.auth.access import Analyst
from fraudstream.console.cases import team
from fraudstream.console.db.tables import alerts, stream_clock
from fraudstream.console.web.rendering import render
from fraudstream_schemas.errors import Unreachable
from fraudstream_schemas.time import DAY_MS, wall_clock_ms

router = APIRouter()


@router.get("/team")
def team_page(ctx: Analyst, days: Annotated[int, Query(ge=1, le=3_660)] = 7) -> Response:
    now_ms, rules_since = wall_clock_ms(), {}
    with suppress(Unreachable):
        rules_since = {f"rule:{name}": rule.since for name, rule in ctx.console.rules.read().rules.items()}
    with ctx.console.database.reading() as connection:
        # In a replay of the past, the payments' time lies far behind the wall clock.
        clock_ms = connection.scalar(select(stream_clock.c.time_ms))
        stream_ms = min(now_ms, clock_ms or connection.scalar(select(func.max(alerts.c.event_ms))) or now_ms)
        matured_ms = stream_ms - ctx.console.settings.label_delay.ms
        by_rule, by_model = team.results(connection, stream_ms - days * DAY_MS, matured_ms, rules_since)
        everyone, by_user = team.work(connection, now_ms - days * DAY_MS)
        oldest_ms = team.oldest_open_ms(connection)
    return render(
        ctx.request,
        "team",
        days=days,
        since_ms=stream_ms - days * DAY_MS,
        everyone=everyone,
        by_user=by_user,
        oldest_ms=oldest_ms,
        total=sum((*by_rule.values(), *by_model.values()), team.Results()),
        by_rule=by_rule,
        by_model=by_model,
    )

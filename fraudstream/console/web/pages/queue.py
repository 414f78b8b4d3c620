"""The queue of cases."""

from typing import Annotated

from fastapi import APIRouter, Query, Response

from fraudstream.console.auth.access import Analyst
from fraudstream.console.cases import queries, queue
from fraudstream.console.cases.queue import QueueFilters
from fraudstream.console.web.rendering import redirect, render
from fraudstream_schemas.limits import MAX_TEXT_LENGTH

router = APIRouter()

_MAX_COUNTED_CASES = 100_000


@router.get("/")
def queue_page(ctx: Analyst, filters: Annotated[QueueFilters, Query()]) -> Response:
    with ctx.console.database.reading() as connection:
        if (search := queries.search_text(connection, filters.q, ctx.console.tokens)) != filters.q:
            # The page's links repeat its URL, which must not hold a card number.
            return redirect(filters.address("/", q=search))
        cases, more = queue.list_cases(connection, filters, ctx.user.name)
        count = queue.count_open_cases(connection, _MAX_COUNTED_CASES)
        sought = queries.alerts_by_transaction(connection, [search] if search else []).get(search)
    return render(
        ctx.request,
        "queue",
        cases=cases,
        more=more,
        filters=filters,
        open_count=count,
        capped=count == _MAX_COUNTED_CASES,
        sought=sought,
    )


@router.post("/")
def filter_queue(ctx: Analyst) -> Response:
    """Redirects to the search with card numbers tokenised, which keeps them out of URLs and proxies' logs."""
    with ctx.console.database.reading() as connection:
        search = queries.search_text(connection, ctx.field("q")[:MAX_TEXT_LENGTH], ctx.console.tokens)
    filters = {name: ctx.field(name) for name in QueueFilters.model_fields} | {"q": search[:MAX_TEXT_LENGTH]}
    return redirect("/", **filters)

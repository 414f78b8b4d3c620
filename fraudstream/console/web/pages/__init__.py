"""The console's pages, in the order of the menu.

To add one, write a module here with a `router` and a template in `web/templates`, and list it in `PAGES`. `audit.py`
is the shortest example. Each route says who may use it by the type of its `ctx`: `Analyst` or `Admin`.
`web/forms.py` says how a route handles a form.
"""

from typing import NamedTuple

from fastapi import APIRouter

from fraudstream.console.web.pages import (
    audit,
    case_actions,
    cases,
    entities,
    health,
    lists,
    queue,
    rules,
    sign_in,
    single_sign_on,
    team,
    uploads,
)


class Page(NamedTuple):
    router: APIRouter
    path: str
    menu_label: str | None
    in_analyst_menu: bool = True


PAGES = (
    Page(queue.router, "/", "Queue"),
    Page(cases.router, "/cases", menu_label=None),
    Page(case_actions.router, "/cases", menu_label=None),
    Page(entities.router, "/entities", menu_label=None),
    Page(team.router, "/team", "Team"),
    Page(rules.router, "/rules", "Rules"),
    Page(lists.router, "/lists", "Lists"),
    Page(health.router, "/health", "Health"),
    Page(uploads.router, "/uploads", "Score a file"),
    Page(audit.router, "/audit", "Audit", in_analyst_menu=False),
    Page(sign_in.router, "/sign-in", menu_label=None),
    Page(single_sign_on.router, "/sign-in", menu_label=None),
)

"""Writes a report as one self-contained HTML file."""

from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from fraudstream.evaluation.reports import charts
from fraudstream_core.atomic import write_atomically


def write_page(path: Path, template: str, **values: Any) -> None:
    """Renders a template that extends `page.html`. Its filters `number` and `percent` show None as a dash."""
    environment = Environment(loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined)
    environment.filters["number"] = lambda value: "-" if value is None else charts.number(value)
    environment.filters["percent"] = lambda value: "-" if value is None else charts.percent(value)
    write_atomically(path, environment.get_template(template).render(values).encode())

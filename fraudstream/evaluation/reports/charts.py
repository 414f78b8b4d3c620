"""Draws charts as inline SVG, and writes a report as one HTML file that loads nothing from elsewhere."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle, groupby
from pathlib import Path
from typing import Any, Literal

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from fraudstream_core.atomic import write_atomically
from fraudstream_schemas.time import DAY_MS, to_datetime

Formatter = Callable[[float], str]

# These differ under any kind of colour blindness, on a light or a dark page.
COLOURS = ("#2f7ed8", "#e66100", "#1b9e77", "#b05fbf", "#c9a400", "#7f8c9a")
_INK = "#7a8491"
_LEFT, _RIGHT, _TOP, _BOTTOM = 62, 22, 30, 42
# The room that a character and a line of text take.
_CHARACTER, _ROW = 7.2, 15

# `Markup.format` escapes what it is given, so a user's text stays text.
_TEXT = Markup('<text x="{:.1f}" y="{:.1f}" text-anchor="{}" fill="{}">{}</text>')
_LINE = Markup('<line x1="{:.1f}" y1="{:.1f}" x2="{:.1f}" y2="{:.1f}" stroke="{}" stroke-opacity="{}"/>')
_POLYLINE = Markup('<polyline points="{}" fill="none" stroke="{}" stroke-width="2" stroke-dasharray="{}"/>')
_DOT = Markup('<circle cx="{:.1f}" cy="{:.1f}" r="3.5" fill="{}"/>')
_BAR = Markup('<rect x="{:.1f}" y="{}" width="{:.1f}" height="17" rx="2" fill="{}"/>')
_CELL = Markup('<rect x="{}" y="{}" width="{}" height="{}" fill="{}" opacity="{:.2f}"><title>{}</title></rect>')


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"


def percent(value: float | None) -> str:
    return "-" if value is None else f"{100 * value:.3g}%"


def date(time_ms: float) -> str:
    return f"{to_datetime(int(time_ms)):%d %b}"


@dataclass(frozen=True)
class Series:
    """One line of a chart. A `y` that is None or NaN leaves a gap in it."""

    name: str
    x: Sequence[float]
    y: Sequence[float | None]
    style: Literal["line", "dashed", "dots"] = "line"


def line_chart(
    series: Sequence[Series],
    x_title: str = "",
    y_title: str = "",
    x_label: Formatter = number,
    y_label: Formatter = number,
    markers: Sequence[tuple[float, str]] = (),
    size: tuple[int, int] = (560, 280),
) -> Markup:
    """Draws the series, and `markers` as captioned vertical lines. With `x_label=date`, x is in milliseconds."""
    legend, extra_height = _legend(series, y_title, size[0])
    width, height, top = size[0], size[1] + extra_height, _TOP + extra_height
    xs = [x for each in series for x in each.x] or [0]
    ys = [0.0, *(y for each in series for y in each.y if y is not None and _is_finite(y))]
    y_ticks = _ticks(min(ys), max(ys), outward=True)
    to_x = _scale(min(xs), max(xs), _LEFT, width - _RIGHT)
    to_y = _scale(y_ticks[0], y_ticks[-1], height - _BOTTOM, top)
    unit = DAY_MS if x_label is date else 1
    x_ticks = [tick for tick in _ticks(min(xs) / unit, max(xs) / unit) if unit == 1 or tick == int(tick)]

    elements = [_text((_LEFT + width) / 2, height - 6, x_title), _text(4, 14, y_title, "start"), *legend]
    for tick in y_ticks:
        elements.append(_line(_LEFT, to_y(tick), width - _RIGHT, to_y(tick)))
        elements.append(_text(_LEFT - 8, to_y(tick) + 4, y_label(tick), "end"))
    elements += [_text(to_x(tick * unit), height - _BOTTOM + 17, x_label(tick * unit)) for tick in x_ticks]
    for level, (x, caption) in zip(cycle(range(4)), markers):
        elements.append(_line(to_x(x), top, to_x(x), height - _BOTTOM, 0.8))
        offset, anchor = (4, "start") if to_x(x) + 4 + _CHARACTER * len(caption) < width else (-4, "end")
        elements.append(_text(to_x(x) + offset, top + 12 + 13 * level, caption, anchor))
    for each, colour in reversed(list(zip(series, cycle(COLOURS)))):
        for known, run in groupby(zip(each.x, each.y, strict=True), lambda point: _is_finite(point[1])):
            points = [(to_x(x), to_y(y or 0)) for x, y in run] if known else []
            elements += _draw(points, colour, each.style)
    return _svg(width, height, y_title or ", ".join(each.name for each in series), elements)


def bar_chart(values: Mapping[str, float], title: str = "", label: Formatter = number, width: int = 560) -> Markup:
    """Draws horizontal bars in the order given. Negative ones run left, in another colour."""
    names_width = _CHARACTER * max(map(len, values), default=0) + 14
    # Long names widen the chart, which its page then scales down.
    width = max(width, round(names_width) + 200)
    to_x = _scale(min([0, *values.values()]), max([0, *values.values()]), names_width, width - 70)
    top = 26 if title else 4
    elements = [_text(4, 14, title, "start")]
    for row, (name, value) in enumerate(values.items()):
        y, (start, end) = top + 24 * row, sorted((to_x(0), to_x(value)))
        elements.append(_text(names_width - 8, y + 13, name, "end"))
        elements.append(_BAR.format(start, y, end - start, COLOURS[int(value < 0)]))
        elements.append(_text(end + 6, y + 13, label(value), "start"))
    return _svg(width, top + 24 * len(values), title or "Bar chart", elements)


def correlation_chart(names: Sequence[str], correlations: Sequence[Sequence[float]], cell: int = 22) -> Markup:
    """Draws a correlation matrix as a heat map. Rows are named and numbered, and columns carry those numbers."""
    left, top = round(6.6 * max(map(len, names), default=0)) + 40, 22
    elements = []
    for row, (name, values) in enumerate(zip(names, correlations, strict=True)):
        y = top + row * cell
        elements.append(_text(left - 6, y + 15, f"{name} {row + 1}", "end"))
        elements.append(_text(left + (row + 0.5) * cell, 15, str(row + 1)))
        for column, value in enumerate(values):
            colour, caption = COLOURS[int(value < 0)], f"{name} and {names[column]}: {value:+.2f}"
            elements.append(_CELL.format(left + column * cell, y, cell - 1, cell - 1, colour, abs(value), caption))
    return _svg(left + len(names) * cell, top + len(names) * cell, "Correlation", elements)


def _legend(series: Sequence[Series], title: str, width: int) -> tuple[list[Markup], int]:
    """Returns the names of several series, beside the title and then below it, and the height that this adds."""
    elements, start, down = [], _CHARACTER * len(title) + 24, 0
    for each, colour in zip(series if len(series) > 1 else (), cycle(COLOURS)):
        if start + (length := _CHARACTER * len(each.name) + 24) > width:
            start, down = 4, down + _ROW
        elements.append(_text(start, 14 + down, f"● {each.name}", "start", colour))
        start += length
    return elements, down


def _is_finite(value: float | None) -> bool:
    return value is not None and math.isfinite(value)


def _scale(low: float, high: float, start: float, end: float) -> Callable[[float], float]:
    return lambda value: start + (value - low) / ((high - low) or 1) * (end - start)


def _ticks(low: float, high: float, outward: bool = False) -> list[float]:
    """Returns about five round values within the range, or with `outward`, enclosing it."""
    rough = ((high - low) or 1) / 6
    power = 10 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    first, last = (math.floor, math.ceil) if outward else (math.ceil, math.floor)
    return [count * step for count in range(first(low / step), last(high / step) + 1)]


def _draw(points: list[tuple[float, float]], colour: str, style: str) -> list[Markup]:
    if style == "dots" or len(points) < 2:
        return [_DOT.format(x, y, colour) for x, y in points]
    path = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    return [_POLYLINE.format(path, colour, "5 4" if style == "dashed" else "none")]


def _line(x1: float, y1: float, x2: float, y2: float, opacity: float = 0.22) -> Markup:
    return _LINE.format(x1, y1, x2, y2, _INK, opacity)


def _text(x: float, y: float, text: str, anchor: str = "middle", colour: str = _INK) -> Markup:
    return _TEXT.format(x, y, anchor, colour, text)


def _svg(width: int, height: int, title: str, elements: list[Markup]) -> Markup:
    return Markup(
        '<svg xmlns="http://www.w3.org/2000/svg" class="chart" viewBox="0 0 {0} {1}" width="{0}" height="{1}" '
        'role="img" aria-label="{2}" font-family="system-ui, sans-serif" font-size="12">{3}</svg>'
    ).format(width, height, title, Markup("").join(elements))


def write_page(path: Path, template: str, **values: Any) -> None:
    """Renders a template that extends `page.html`. `number` and `percent` are its filters."""
    environment = Environment(loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined)
    environment.filters |= {"number": number, "percent": percent}
    write_atomically(path, environment.get_template(template).render(values).encode())

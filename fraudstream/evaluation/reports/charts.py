"""Line and bar charts as SVG, for pages that load nothing from anywhere else."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle, groupby
from typing import Literal

from markupsafe import Markup

from fraudstream_schemas.time import DAY_MS, to_datetime

Label = Callable[[float], str]

# Told apart with any kind of colour vision, on white or on dark.
COLOURS = ("#2f7ed8", "#e66100", "#1b9e77", "#b05fbf", "#c9a400", "#7f8c9a")
_INK = "#7a8491"
_LEFT, _RIGHT, _TOP, _BOTTOM = 62, 22, 30, 42


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"


def percent(value: float) -> str:
    return f"{100 * value:.3g}%"


def date(time_ms: float) -> str:
    return f"{to_datetime(int(time_ms)):%d %b}"


@dataclass(frozen=True)
class Series:
    """A missing `y`, as None or NaN, breaks the line."""

    name: str
    x: Sequence[float]
    y: Sequence[float | None]
    style: Literal["line", "dashed", "dots"] = "line"


def line_chart(
    series: Sequence[Series],
    x_title: str = "",
    y_title: str = "",
    x_label: Label = number,
    y_label: Label = number,
    marks: Sequence[tuple[float, str]] = (),
    size: tuple[int, int] = (560, 280),
) -> Markup:
    """`marks` are captioned vertical lines. With `x_label=date`, x is a time in milliseconds."""
    width, height = size
    xs = [x for each in series for x in each.x] or [0]
    ys = [0.0, *(y for each in series for y in each.y if y is not None and _known(y))]
    y_ticks = _ticks(min(ys), max(ys), outward=True)
    across = _scale(min(xs), max(xs), _LEFT, width - _RIGHT)
    up = _scale(y_ticks[0], y_ticks[-1], height - _BOTTOM, _TOP)
    unit = DAY_MS if x_label is date else 1
    x_ticks = [tick for tick in _ticks(min(xs) / unit, max(xs) / unit) if unit == 1 or tick == int(tick)]

    parts = [_text((_LEFT + width) / 2, height - 6, x_title), _text(4, 14, y_title, "start")]
    for tick in y_ticks:
        parts += [
            _line(_LEFT, up(tick), width - _RIGHT, up(tick)),
            _text(_LEFT - 8, up(tick) + 4, y_label(tick), "end"),
        ]
    parts += [_text(across(tick * unit), height - _BOTTOM + 17, x_label(tick * unit)) for tick in x_ticks]
    for level, (x, caption) in zip(cycle(range(4)), marks):
        parts += [_line(across(x), _TOP, across(x), height - _BOTTOM, 0.8)]
        parts += [_text(across(x) + 4, _TOP + 12 + 13 * level, caption, "start")]
    legend_end = width - _RIGHT
    for each, colour in reversed(list(zip(series, cycle(COLOURS)))):
        for known, run in groupby(zip(each.x, each.y, strict=True), lambda point: _known(point[1])):
            points = [(across(x), up(y or 0)) for x, y in run] if known else []
            parts += _draw(points, colour, each.style)
        if len(series) > 1:
            parts.append(_text(legend_end, 14, f"● {each.name}", "end", colour))
            legend_end -= 7 * len(each.name) + 24
    return _svg(width, height, y_title or ", ".join(each.name for each in series), parts)


def bar_chart(values: Mapping[str, float], title: str = "", label: Label = number, width: int = 560) -> Markup:
    """Horizontal bars in the order given. Negative ones run left, in another colour."""
    names_width = min(width * 0.6, 7.2 * max(map(len, values), default=0) + 14)
    across = _scale(min([0, *values.values()]), max([0, *values.values()]), names_width, width - 70)
    top = 26 if title else 4
    parts = [_text(4, 14, title, "start")]
    for row, (name, value) in enumerate(values.items()):
        y, (start, end) = top + 24 * row, sorted((across(0), across(value)))
        bar = Markup('<rect x="{:.1f}" y="{}" width="{:.1f}" height="17" rx="2" fill="{}"/>')
        parts += [
            _text(names_width - 8, y + 13, name, "end"),
            bar.format(start, y, end - start, COLOURS[int(value < 0)]),
        ]
        parts.append(_text(end + 6, y + 13, label(value), "start"))
    return _svg(width, top + 24 * len(values), title or "Bar chart", parts)


def correlation_chart(names: Sequence[str], correlations: Sequence[Sequence[float]], cell: int = 22) -> Markup:
    """A square of cells, each as strong as its correlation. Rows are numbered, and columns bear those numbers."""
    left, top = round(6.6 * max(map(len, names), default=0)) + 40, 22
    square = Markup('<rect x="{}" y="{}" width="{}" height="{}" fill="{}" opacity="{:.2f}"><title>{}</title></rect>')
    parts = []
    for row, (name, values) in enumerate(zip(names, correlations, strict=True)):
        y = top + row * cell
        parts += [
            _text(left - 6, y + 15, f"{name} {row + 1}", "end"),
            _text(left + (row + 0.5) * cell, 15, str(row + 1)),
        ]
        for column, value in enumerate(values):
            colour, caption = COLOURS[int(value < 0)], f"{name} and {names[column]}: {value:+.2f}"
            parts.append(square.format(left + column * cell, y, cell - 1, cell - 1, colour, abs(value), caption))
    return _svg(left + len(names) * cell, top + len(names) * cell, "Correlation", parts)


def _known(value: float | None) -> bool:
    return value is not None and math.isfinite(value)


def _scale(low: float, high: float, start: float, end: float) -> Callable[[float], float]:
    return lambda value: start + (value - low) / ((high - low) or 1) * (end - start)


def _ticks(low: float, high: float, outward: bool = False) -> list[float]:
    """About five round values within the range, or with `outward` around it."""
    rough = ((high - low) or 1) / 6
    power = 10 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    first, last = (math.floor, math.ceil) if outward else (math.ceil, math.floor)
    return [count * step for count in range(first(low / step), last(high / step) + 1)]


def _draw(points: list[tuple[float, float]], colour: str, style: str) -> list[Markup]:
    if style == "dots" or len(points) < 2:
        return [Markup('<circle cx="{:.1f}" cy="{:.1f}" r="3.5" fill="{}"/>').format(*at, colour) for at in points]
    line = Markup('<polyline points="{}" fill="none" stroke="{}" stroke-width="2" stroke-dasharray="{}"/>')
    return [
        line.format(" ".join(f"{x:.1f},{y:.1f}" for x, y in points), colour, "5 4" if style == "dashed" else "none")
    ]


def _line(x1: float, y1: float, x2: float, y2: float, opacity: float = 0.22) -> Markup:
    line = Markup('<line x1="{:.1f}" y1="{:.1f}" x2="{:.1f}" y2="{:.1f}" stroke="{}" stroke-opacity="{}"/>')
    return line.format(x1, y1, x2, y2, _INK, opacity)


def _text(x: float, y: float, words: str, anchor: str = "middle", colour: str = _INK) -> Markup:
    return Markup('<text x="{:.1f}" y="{:.1f}" text-anchor="{}" fill="{}">{}</text>').format(
        x, y, anchor, colour, words
    )


def _svg(width: int, height: int, title: str, parts: list[Markup]) -> Markup:
    return Markup(
        '<svg xmlns="http://www.w3.org/2000/svg" class="chart" viewBox="0 0 {0} {1}" width="{0}" height="{1}" '
        'role="img" aria-label="{2}" font-family="system-ui, sans-serif" font-size="12">{3}</svg>'
    ).format(width, height, title, Markup("").join(parts))

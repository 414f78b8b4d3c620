"""Draws a group of linked cards as SVG: cards on an ellipse, and a colour of line for each kind of link."""

import math

from markupsafe import Markup

from fraudstream.console.cases.context import CaseContext
from fraudstream.evaluation.reports.charts import COLOURS
from fraudstream.investigation.links.groups import KINDS
from fraudstream_core.pan.tokens import abbreviate_token

MAX_DRAWN_CARDS = 24
_WIDTH, _HEIGHT, _RADIUS_X, _RADIUS_Y = 760, 330, 210, 118
_MAX_NAME_LENGTH = 20
_LINE = Markup('<line x1="{:.1f}" y1="{:.1f}" x2="{:.1f}" y2="{:.1f}" stroke="{}" stroke-opacity="{}"/>')
_CARD = Markup(
    '<g class="{}"><title>{}</title><circle cx="{:.1f}" cy="{:.1f}" r="{}"/>'
    '<text x="{:.1f}" y="{:.1f}" text-anchor="{}">{}</text></g>'
)
_LEGEND = Markup('<text x="{}" y="14" fill="{}">━ {}</text>')
_SVG = Markup(
    '<svg xmlns="http://www.w3.org/2000/svg" class="chart group" viewBox="0 0 {0} {1}" width="{0}" height="{1}" '
    'role="img" aria-label="The cards of the group, and their links" font-size="12">{2}</svg>'
)


def group_plot(context: CaseContext, statuses: dict[str, str]) -> Markup:
    """Draws the case's group. `statuses` holds `open`, `fraud` or `genuine` for each card that has a case."""
    cards = [member["card_id"] for member in context.members[:MAX_DRAWN_CARDS]]
    angles = {card: math.pi * (1 + 2 * index / len(cards)) for index, card in enumerate(cards)}
    colours = dict(zip(KINDS, COLOURS, strict=False))
    kinds = [kind for kind in colours if any(link[kind] for link in context.links)]
    parts = [_LEGEND.format(4 + 170 * index, colours[kind], kind.replace("_", " ")) for index, kind in enumerate(kinds)]
    for link in (each for each in context.links if each["first"] in angles and each["second"] in angles):
        (x1, y1), (x2, y2) = _point(angles[link["first"]]), _point(angles[link["second"]])
        opacity = 0.95 if cards[0] in (link["first"], link["second"]) else 0.3
        # Several kinds between the same two cards run side by side.
        dx, dy = (3 * side / math.hypot(x2 - x1, y2 - y1) for side in (y1 - y2, x2 - x1))
        for lane, colour in enumerate(colours[kind] for kind in kinds if link[kind]):
            ends = x1 + lane * dx, y1 + lane * dy, x2 + lane * dx, y2 + lane * dy
            parts.append(_LINE.format(*ends, colour, opacity))
    for card, angle in angles.items():
        name, (x, y) = abbreviate_token(card) or "", _point(angle, 15)
        name = name if len(name) <= _MAX_NAME_LENGTH else f"{name[: _MAX_NAME_LENGTH - 1]}…"
        anchor = "middle" if abs(math.cos(angle)) < 0.1 else "start" if math.cos(angle) > 0 else "end"
        classes, radius = (f"{statuses.get(card, '')} own", 9) if card == cards[0] else (statuses.get(card, ""), 6)
        parts.append(_CARD.format(classes, card, *_point(angle), radius, x, y + 4, anchor, name))
    return _SVG.format(_WIDTH, _HEIGHT, Markup("").join(parts))


def _point(angle: float, margin: int = 0) -> tuple[float, float]:
    x, y = (_RADIUS_X + margin) * math.cos(angle), (_RADIUS_Y + margin) * math.sin(angle)
    return _WIDTH / 2 + x, _HEIGHT / 2 + 12 + y

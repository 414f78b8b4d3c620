"""A group of cards drawn on an ellipse, with a line of its own colour for each kind of link."""

import math

from markupsafe import Markup

from fraudstream.console.cases.context import Group
from fraudstream.evaluation.reports.charts import COLOURS
from fraudstream.investigation.links.groups import KINDS
from fraudstream_core.pan.tokens import abbreviate_token

DRAWN_CARDS = 24
_WIDTH, _HEIGHT, _ACROSS, _UP = 760, 330, 210, 118
_LONGEST_NAME = 20
_LINE = Markup('<line x1="{:.1f}" y1="{:.1f}" x2="{:.1f}" y2="{:.1f}" stroke="{}" stroke-opacity="{}"/>')
_CARD = Markup(
    '<g class="{}"><title>{}</title><circle cx="{:.1f}" cy="{:.1f}" r="{}"/>'
    '<text x="{:.1f}" y="{:.1f}" text-anchor="{}">{}</text></g>'
)
_KEY = Markup('<text x="{}" y="14" fill="{}">━ {}</text>')
_WHOLE = Markup(
    '<svg xmlns="http://www.w3.org/2000/svg" class="chart group" viewBox="0 0 {0} {1}" width="{0}" height="{1}" '
    'role="img" aria-label="The cards of the group, and their links" font-size="12">{2}</svg>'
)


def group_plot(group: Group, standing: dict[str, str]) -> Markup:
    """`standing` is `open`, `fraud` or `genuine` for the cards that have a case."""
    cards = [member["card_id"] for member in group.members[:DRAWN_CARDS]]
    angles = {card: math.pi * (1 + 2 * place / len(cards)) for place, card in enumerate(cards)}
    kinds = [
        (kind, colour) for kind, colour in zip(KINDS, COLOURS, strict=False) if any(each[kind] for each in group.links)
    ]
    parts = [_KEY.format(4 + 170 * place, colour, kind.replace("_", " ")) for place, (kind, colour) in enumerate(kinds)]
    for link in (each for each in group.links if each["first"] in angles and each["second"] in angles):
        (x1, y1), (x2, y2) = _place(angles[link["first"]]), _place(angles[link["second"]])
        opacity = 0.95 if cards[0] in (link["first"], link["second"]) else 0.3
        # Several kinds between the same two cards run side by side.
        aside_x, aside_y = (3 * side / math.hypot(x2 - x1, y2 - y1) for side in (y1 - y2, x2 - x1))
        for lane, colour in enumerate(colour for kind, colour in kinds if link[kind]):
            ends = x1 + lane * aside_x, y1 + lane * aside_y, x2 + lane * aside_x, y2 + lane * aside_y
            parts.append(_LINE.format(*ends, colour, opacity))
    for card, angle in angles.items():
        name, (x, y) = abbreviate_token(card) or "", _place(angle, 15)
        name = name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 1]}…"
        anchor = "middle" if abs(math.cos(angle)) < 0.1 else "start" if math.cos(angle) > 0 else "end"
        classes, radius = (f"{standing.get(card, '')} own", 9) if card == cards[0] else (standing.get(card, ""), 6)
        parts.append(_CARD.format(classes, card, *_place(angle), radius, x, y + 4, anchor, name))
    return _WHOLE.format(_WIDTH, _HEIGHT, Markup("").join(parts))


def _place(angle: float, beyond: int = 0) -> tuple[float, float]:
    return _WIDTH / 2 + (_ACROSS + beyond) * math.cos(angle), _HEIGHT / 2 + 12 + (_UP + beyond) * math.sin(angle)

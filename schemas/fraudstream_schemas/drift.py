"""The reports on the drift topic."""

from datetime import datetime
from typing import Literal

from msgspec import Struct

Kind = Literal["field broke", "labels stopped", "fraud changed", "customers changed"]


class DriftReport(Struct):
    """How the latest days compare with the live model's reference. An alarm has a kind and a response."""

    window_start: datetime
    window_end: datetime
    model: str
    rows: int
    status: Literal["stable", "watching", "alarm", "too little data"]
    score_psi: float | None
    feature_psi: dict[str, float]
    drifted: list[str]
    kind: Kind | None = None
    detail: str = ""
    response: str = ""
    broken_fields: list[str] = []
    # How well a classifier tells this week from the reference (0.5 is not at all), and the inputs that it goes by.
    adversarial_auc: float | None = None
    moved: list[str] = []
    # An alarm of its own, beside any kind: how far the model's alerts have overrun the budget, or empty.
    budget_overrun: str = ""
    # Whether the live model was replaced by its predecessor on this day.
    rolled_back: bool = False
    # The steps of this day's close that failed, each with its cause. The others went on.
    errors: list[str] = []

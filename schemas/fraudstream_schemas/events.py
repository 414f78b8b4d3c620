"""The public events. The files in `schemas/json` are generated from these types."""

from datetime import datetime
from typing import Annotated, Literal, get_args

from msgspec import Meta, Struct

from fraudstream_schemas.limits import MAX_AMOUNT, MAX_ATTRIBUTES, MAX_TEXT_LENGTH, MAX_TEXTS

Identifier = Annotated[str, Meta(min_length=1, max_length=MAX_TEXT_LENGTH)]
Text = Annotated[str, Meta(max_length=MAX_TEXT_LENGTH)]
Attributes = Annotated[dict[Text, float | bool | None], Meta(max_length=MAX_ATTRIBUTES)]
Texts = Annotated[dict[Text, Text], Meta(max_length=MAX_TEXTS)]
Action = Literal["allow", "review", "decline"]
ACTIONS: tuple[Action, ...] = ("allow", "review", "decline")
Kind = Literal["purchase", "preauthorisation", "reversal", "refund"]
KINDS: tuple[Kind, ...] = get_args(Kind)
Outcome = Literal["approved", "declined"]
OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)


class Transaction(Struct, gc=False, omit_defaults=True):
    """A card payment, keyed by its card. A negative amount is a refund. A time with no zone is UTC."""

    transaction_id: Identifier
    event_time: datetime
    amount: Annotated[float, Meta(ge=-MAX_AMOUNT, le=MAX_AMOUNT)]
    card_id: Identifier | None = None
    merchant_id: Text | None = None
    category: Text | None = None
    channel: Text | None = None
    country: Text | None = None
    currency: Text | None = None
    device_id: Text | None = None
    lat: Annotated[float, Meta(ge=-90, le=90)] | None = None
    lon: Annotated[float, Meta(ge=-180, le=180)] | None = None
    attributes: Attributes | None = None
    kind: Kind | None = None
    outcome: Outcome | None = None
    original_id: Annotated[Identifier | None, Meta(description="The payment that this reverses or completes.")] = None
    bin: Annotated[Text | None, Meta(description="The issuer prefix. By default it comes from the card's number.")] = (
        None
    )
    texts: Annotated[Texts | None, Meta(description="The attributes that are text.")] = None


class Label(Struct, gc=False):
    """What a transaction turned out to be. A later label replaces an earlier one."""

    transaction_id: Identifier
    is_fraud: bool
    reported_at: datetime
    source: Text = "bank"


# The source of labels that a replay takes from its file, which knows nothing of our declines.
REPLAY_SOURCE = "replay"
ANALYST_SOURCE = "analyst"


class Decision(Struct, gc=False):
    """The one answer to a transaction, with the versions that produced it."""

    transaction_id: str
    card_id: str | None
    event_time: datetime
    score: Annotated[float, Meta(ge=0, le=1)]
    decision: Action
    model: str
    release: str
    merchant_risk: str | None
    partial_history: bool
    rules: Annotated[int | None, Meta(description="The version of the rules and lists, if there are any.")]
    decided_by: Annotated[str | None, Meta(description="The rule or list that decided, if the model did not.")]
    shadow: Annotated[str | None, Meta(description="The shadow rules that matched, with spaces between.")]


class Reason(Struct, gc=False):
    """One input's contribution to the score, in log-odds. A rule or a list is a reason too, with none."""

    feature: str
    value: float | None
    contribution: float
    text: str


class Alert(Decision, gc=False):
    """A decision other than `allow`."""

    transaction: Transaction
    reasons: list[Reason]


class DeadLetter(Struct):
    """A record that got no decision, with the cause and where it came from."""

    cause: str
    detail: str
    topic: str
    partition: int
    offset: int
    key: bytes | None
    value: bytes | None
    truncated: bool = False

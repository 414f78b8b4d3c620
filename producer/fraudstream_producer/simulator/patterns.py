"""New kinds of fraud, described so that they can be planted in any stream."""

from typing import Annotated, Literal

from pydantic import Field

from fraudstream_schemas.config import Policy
from fraudstream_schemas.time import Duration

_Hour = Annotated[float, Field(ge=0, le=24)]


class Pattern(Policy):
    """Describes an incident of fraud: about so many `payments` on one card, about `gap` apart."""

    payments: float = Field(default=3, ge=1, le=100)
    gap: Duration = Duration("1h")
    # When it begins. Without `hours`, when people usually pay.
    hours: tuple[_Hour, _Hour] | None = None
    # The median amount, as a multiple of the stream's median, of the card's, or of the stream's 95th percentile.
    amount: float = Field(default=1, gt=0, le=1_000)
    amount_of: Literal["median", "card", "top"] = "median"
    amount_spread: float = Field(default=0.3, ge=0, le=2)
    # Where the stream has no such category or channel, any merchant will do.
    category: str | None = None
    channel: str | None = None
    merchants: Literal["any", "one", "familiar"] = "any"
    own_device: bool = True


PATTERNS = {
    # Holders are talked into buying gift cards: on their own device, by day, and hours apart.
    "gift-cards": Pattern(gap=Duration("7h"), amount=2.2, amount_spread=0.35, category="digital", channel="online"),
    # Copied cards are used for ordinary amounts while their holders sleep.
    "night-shift": Pattern(payments=4, gap=Duration("40m"), hours=(0, 3), amount=1.2, amount_of="card"),
    # Thieves who have learnt what gets stopped stay just short of a large amount, and take their time.
    "just-under": Pattern(payments=4, gap=Duration("9h"), amount=0.9, amount_of="top", amount_spread=0.03),
    # A thief empties a card at one till, in a few minutes and in sums that are each unremarkable.
    "split-purchase": Pattern(gap=Duration("4m"), amount=1.8, amount_spread=0.1, merchants="one"),
    # Stolen shop accounts are used in the small hours, from a strange device, where the holder already shops.
    "account-takeover": Pattern(
        payments=2, hours=(3, 6), amount=2.0, amount_of="card", merchants="familiar", own_device=False
    ),
}

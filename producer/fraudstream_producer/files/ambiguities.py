"""Finds signs in a file's other columns that a field would be misread, and asks the user to settle each."""

import re
from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fraudstream_core.mapping.amounts import CREDIT, SPENDING_FLAGS, read_sides
from fraudstream_core.mapping.cells import Cells, present
from fraudstream_core.mapping.config import FieldMapping
from fraudstream_core.mapping.layouts import ALIASES, DEBIT_ALIASES, is_alias, name_key
from fraudstream_core.mapping.zones import ZONE_FLAG, names_a_zone
from fraudstream_schemas.columns import Array, matches, to_numpy
from fraudstream_schemas.errors import BadFile

_KIND = re.compile(r"type$|typ$|tipo|kind|indicator|direction|^(sign|action|event|operation|buchungstext|umsatzart)$")
# There, "credit" is a kind of card or account, "CR" a country, "C" a result and "return" a ticket.
_NOT_A_KIND = re.compile(
    r"card|fund|method|mode|tender|account|product|paymenttype|instrument|brand|country|state|grade|status|result|"
    r"customer|user|ticket|trip|fare"
)
# These tell what became of a payment later.
_OUTCOME = re.compile(r"fraud|dispute|chargeback|refund")
_REFUND = (
    r"(?i)^([\w ]*[ _])?(refund(ed)?|reversal|gutschrift)$|^(ach|bank|direct|pos)[ _]credit$|^credit[ _](voucher|note)$"
)
_PURCHASE = r"(?i)^(sale|purchase|debit|withdrawal)$"
# Each is a mark only in a column that also has its opposite.
_OPPOSITES = {"c": "d", "h": "s", "+": "-", "in": "out"}
_NOT_MONEY = re.compile(r"(code|reason|status|count|score)$")
_ZONE_HEADER = re.compile(
    r"(?i)(time.?zone|(^|[\W_])tz|(utc|gmt).?offset)(.?(name|id|code|offset|hours|min|minutes))*$"
)
# The zone that a device is set to says nothing of how the time was written.
_NOT_THE_TIMES_ZONE = re.compile(r"device|browser|user|customer|client|holder|home|^(ip|is|same)|country|region")
# Abbreviations of zones that are also words, and those that are also taxes, places or departments.
_ZONE_WORDS = {"ART", "CAT", "EAT", "WEST", "WET"}
_ZONE_CODES = {"AMT", "EST", "GST", "HST", "ICT", "IST", "PST", "SST"}
_PERSON = r"user|customer|cust|client|member|(card)?holder|person|employee|owner|kunde"
_HOLDER = re.compile(rf"({_PERSON}|account|acct)(id|no|nr|num|number)?|({_PERSON})name")
_UTC = r"^(Z|(Etc/)?(UTC|GMT)|[+0:.]+)$"
_CARD_INDEX = r"(?i)^(card[\W_]?)?0{0,2}\d\d?$|^\D{1,12}$"
_NO_CARD = (
    r"(?i)^(visa|master ?card|mc|amex|american express|discover|maestro|jcb|diners( club)?|union ?pay|elo|rupay|"
    r"debit|credit|prepaid|physical|virtual|yes|no|true|false|[*x• -]{4,})( (debit|credit|card))*$"
)
_SAMPLE_ROWS = 16


class AmbiguityChecks:
    """Each check raises `BadFile` with the options that settle it. A field that the user has mapped is trusted."""

    def __init__(self, config: FieldMapping) -> None:
        self._config = config
        # By column, the pairs of card and holder seen so far.
        self._card_holders: dict[int, set[tuple[str, str]]] = {}
        # Whether the card column may only number each holder's cards, as 0, 1, 2.
        self._may_be_index = True
        # The count of negative amounts that another column calls refunds.
        self.refunds = 0
        # The sum of the signs of the amounts that another column calls purchases.
        self._purchase_signs = 0
        self._negative_purchase: BadFile | None = None

    def check_credits(
        self, amounts: Array, fields: Collection[str], others: Sequence[Cells], kinds: pa.Array | None
    ) -> None:
        """Raises if a row that another column calls a credit would count as spending, even given the `kinds`."""
        refunds = np.zeros(len(amounts), bool)
        if kinds is not None:
            refunds = to_numpy(pc.is_in(kinds, pa.array(["reversal", "refund"])))
        spent = (amounts > 0) & ~refunds
        for cells in () if "debit_credit" in (*self._config.columns, *fields) else others:
            name, flags = name_key(cells.header), f"--column debit_credit={_column_name(cells)}"
            if name in ("isrefund", "isreversal", "iscredit"):
                credits = matches(cells.filled, r"(?i)^(1|true|t|yes|y)$")
                flags += f" --credit-mark {cells.filled[int(np.argmax(credits))]}"
            elif not _is_text(cells) or _OUTCOME.search(name):
                continue
            elif _KIND.search(name):
                credits = _matches_by_value(cells, _REFUND)
                refunds |= credits
                if not _NOT_A_KIND.search(name):
                    credits = credits | _marked_credits(cells, is_kind=True)
                    self._count_purchases(cells, amounts)
            elif _may_hold_marks(cells):
                credits = _marked_credits(cells, is_kind=False)
            else:
                continue
            if (ambiguous := credits & spent).any():
                flags += " (it marks credits) or --column debit_credit= (it does not)"
                if _matches_by_value(cells, _REFUND).any():
                    flags = f"--column kind={_column_name(cells)} (it tells reversals and refunds), {flags}"
                if not self._config.spending and (amounts < 0).any():
                    flags = f"--spending negative (purchases have a minus), {flags}"
                raise cells.ambiguity(ambiguous, "may mark a credit, but the amount counts as spending", flags)
        self.refunds += int((refunds & (amounts < 0)).sum())

    def require_positive_purchases(self) -> None:
        """Raises after the last row if most of the rows that are called purchases have a negative amount."""
        if self._negative_purchase and self._purchase_signs < 0 and not self._config.spending:
            raise self._negative_purchase

    def _count_purchases(self, kinds: Cells, amounts: Array) -> None:
        purchases = _matches_by_value(kinds, _PURCHASE)
        self._purchase_signs += int(np.nansum(np.sign(amounts[purchases])))
        if not self._negative_purchase and (negative := purchases & (amounts < 0)).any():
            self._negative_purchase = kinds.ambiguity(negative, "has a negative amount, as most have", SPENDING_FLAGS)

    def check_credit_column(self, amounts: Array, attributes: Sequence[tuple[Cells, Array]]) -> None:
        """Raises if an attribute's column seems to hold the credits, which would count as zero or as spending."""
        if {"credit", "debit_credit"} & self._config.columns.keys():
            return
        is_zero = amounts == 0
        debit = next((each for each in attributes if is_alias(each[0].header, DEBIT_ALIASES)), None)
        for cells, values in attributes if debit or is_zero.any() else ():
            has_value, own = np.abs(values) > 0, _column_name(cells)
            is_flag = np.array_equal(has_value, values == 1)
            is_money = not (is_flag or _NOT_MONEY.search(name_key(cells.header)))
            if is_zero.any() and np.array_equal(has_value, is_zero) and is_money and (amounts != 0).any():
                ambiguous, flags = is_zero, f"--column credit={own}"
            elif debit and is_alias(cells.header, ALIASES["credit"]):
                ambiguous = has_value & (amounts > 0) & ~(np.abs(debit[1]) > 0)
                as_column = f"--column amount={_column_name(debit[0])} --column credit={own}"
                flags = f"--column debit_credit={own} --credit-mark 1" if is_flag else as_column
            else:
                continue
            if ambiguous.any():
                raise cells.ambiguity(ambiguous, "may be a credit", f"{flags} (it is) or --column credit= (it is not)")

    def check_zones(self, time: Cells, local: Array, others: Sequence[Cells]) -> None:
        """Raises if the `local` times, which have no zone, would count as UTC though the file names another zone."""
        if time.zones and not matches(time.zones.filled.fill_null("Z"), _UTC).all():
            time.zones.reject(local, "gives no zone", ZONE_FLAG)
        in_header = re.findall(r"(?:UTC|GMT) ?[-+][\d:]+|[A-Z][a-z]+/[\w/]+|[A-Z]{3,4}(?![A-Za-z])", time.header)
        if "time_zone" in self._config.columns or not local.any() or re.search(r"(?i)(utc|gmt)(?! ?[-+])", time.header):
            return
        if zones := [word for word in in_header if names_a_zone(word)]:
            raise time.ambiguity(local, f"may be in {zones[0]}, as its header says", ZONE_FLAG)
        for cells in others:
            name = name_key(cells.header)
            by_name = bool(_ZONE_HEADER.search(cells.header))
            if _NOT_THE_TIMES_ZONE.search(name) or not (by_name or name in ("zone", "offset") or _is_text(cells)):
                continue
            sample = cells.filled.drop_null()[:_SAMPLE_ROWS].to_pylist()
            words = _ZONE_WORDS if "zon" in name else _ZONE_WORDS | _ZONE_CODES
            by_values = all(map(names_a_zone, sample)) and {*map(str.upper, sample)}.difference(words)
            if (by_name or by_values) and (ambiguous := local & ~matches(cells.filled.fill_null("Z"), _UTC)).any():
                flags = f"--column time_zone={_column_name(cells)} (it is) or --column time_zone= (it is not)"
                raise cells.ambiguity(ambiguous, "may be the zone of the row's time", flags)

    def check_card(self, card: Cells, others: Sequence[Cells]) -> None:
        """Raises if the card column does not tell cards apart, as when it holds a brand or each holder's card index."""
        if "card_id" in self._config.columns or not present(card.filled).any():
            return
        if _all_match(card.filled, _NO_CARD):
            flags = f"--column card_id=NAME, --column card_id= (there is none) or --column card_id={_column_name(card)}"
            raise card.ambiguity(present(card.filled), "does not tell one card from another", flags)
        is_person = re.match(_PERSON, name_key(card.header))
        self._may_be_index = self._may_be_index and not is_person and _all_match(card.filled, _CARD_INDEX)
        for holder in (each for each in others if self._may_be_index and _HOLDER.fullmatch(name_key(each.header))):
            pairs = pa.table({"card": card.filled, "holder": holder.filled}).drop_null()
            distinct = pairs.group_by(["card", "holder"]).aggregate([]).to_pydict()
            seen = self._card_holders.setdefault(holder.index, set())
            seen.update(zip(distinct["card"], distinct["holder"], strict=True))
            if seen and (index := _card_of_most_holders(seen)):
                own, both = _column_name(card), f"{_column_name(holder)}+{_column_name(card)}"
                flags = f"--column card_id={both} (it numbers each one's cards) or --column card_id={own}"
                rows = to_numpy(pc.equal(card.filled, index).fill_null(False))
                raise card.ambiguity(rows, f"is the same for most values of {holder.header}", flags)


def _may_hold_marks(cells: Cells) -> bool:
    sample = cells.filled.drop_null()[:_SAMPLE_ROWS]
    is_unmistakable = matches(sample, r"(?i)^(dr|dbit|crdt)$").any()
    return bool(read_sides(sample).all() and (is_unmistakable or not _NOT_A_KIND.search(name_key(cells.header))))


def _marked_credits(cells: Cells, is_kind: bool) -> Array:
    """Which rows are marked as credits. Unless the column `is_kind`, it must hold nothing but such marks."""
    distinct = cells.texts.drop_null().unique()
    side, words = read_sides(distinct), pc.utf8_lower(distinct)
    if not (is_kind or side.all()):
        return np.zeros(len(cells.values), bool)
    found = set(words.to_pylist()) if side.all() else set()
    unpaired = [mark for mark, opposite in _OPPOSITES.items() if opposite not in found]
    is_credit = (side == CREDIT) & ~to_numpy(pc.is_in(words, pa.array(unpaired, pa.string())))
    return to_numpy(pc.is_in(cells.texts, distinct.filter(is_credit)))


def _matches_by_value(cells: Cells, pattern: str) -> Array:
    """Returns what `matches` does, more quickly for a column of few distinct values."""
    distinct = cells.texts.unique()
    return to_numpy(pc.is_in(cells.texts, distinct.filter(matches(distinct, pattern))))


def _card_of_most_holders(seen: set[tuple[str, str]]) -> str | None:
    cards, holders = zip(*seen, strict=True)
    card, count = Counter(cards).most_common(1)[0]
    return card if count > max(len(set(holders)) / 2, 1) else None


def _all_match(texts: pa.Array, pattern: str) -> bool:
    texts = texts.drop_null()
    return bool(matches(texts[:_SAMPLE_ROWS], pattern).all() and matches(texts.unique(), pattern).all())


def _is_text(cells: Cells) -> bool:
    """Whether the column holds text, judged by its first cells so that a column of numbers costs nothing."""
    if not (pa.types.is_string(cells.values.type) or pa.types.is_large_string(cells.values.type)):
        return False
    first = cells.values[:_SAMPLE_ROWS]
    return not matches(first, r"^[-+]?\d+([.,]\d+)?([eE][-+]?\d+)?$").any()


def _column_name(cells: Cells) -> str:
    """Names the column as `--column` takes it, safe to paste into a shell."""
    return cells.header if re.fullmatch(r"[\w.]+", cells.header) else f"#{cells.index + 1}"

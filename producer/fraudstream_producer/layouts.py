"""Which column of a file is which field, and which of the others may reach a model. Names alone decide."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from fraudstream_schemas.errors import BadFile
from fraudstream_schemas.limits import MAX_ATTRIBUTES, MAX_TEXT_LENGTH
from fraudstream_schemas.masking import CARD_SECRET

_DATES = "trans_date transaction_date txn_date tx_date date"
_CLOCKS = "trans_time transaction_time txn_time tx_time time"
# Each field's names, best first. Sparkov's `lat` is the holder's home, so the merchant's place comes first.
NAMES = {
    "transaction_id": "transaction_id trans_num trans_id txn_id tx_id transaction_number payment_id id",
    "event_time": "event_time event_timestamp tx_datetime trans_date_trans_time transaction_datetime "
    f"transaction_timestamp timestamp timestamp_utc datetime {_DATES} {_CLOCKS} created_at ts unix_time transaction_dt",
    "time_of_day": _CLOCKS,
    "amount": "amount tx_amount amt transaction_amount transaction_amt txn_amount trans_amount billing_amount "
    "amount_usd amount_eur amount_gbp",
    "card_id": "card_id cc_num card_number card_no card_num card_token pan credit_card_number card "
    "customer_id account_id account_number user_id",
    "merchant_id": "merchant_id terminal_id merchant merchant_name",
    "category": "category merchant_category mcc merchant_category_code",
    "channel": "channel",
    "country": "country merchant_country country_code",
    "currency": "currency currency_code",
    "device_id": "device_id device",
    "lat": "merch_lat merchant_lat merchant_latitude lat latitude",
    "lon": "merch_long merchant_lon merchant_long merchant_longitude lon long lng longitude",
    "is_fraud": "is_fraud tx_fraud fraud fraud_flag fraud_label is_fraudulent fraudulent class label target",
    "reported_at": "reported_at",
}
REQUIRED = ("event_time", "amount")
NESTED = "attributes."
GIVES_AWAY = "it gives the label away"

_FIELDS_LEFT_OUT = {
    "is_fraud": GIVES_AWAY,
    "reported_at": GIVES_AWAY,
    "event_time": "a copy of the time",
    **dict.fromkeys(("transaction_id", "card_id", "merchant_id", "device_id"), "an id"),
}
_WORDS_LEFT_OUT = {
    GIVES_AWAY: r"^(tx_?|is_?)?(fraud|chargeback|label)_?(scenario|type|kind|flag|reason|amount|date)?$",
    "a card's secret": f"{CARD_SECRET}$",
    "an id": r"^(unnamed.*|index.*|level_0|row|no)?$|(?<!pa)(?<!val)(?<!vo)(?<!br)(?<!rap)id$|_(num|no)$|number$"
    r"|(^|_)(zip|zip_?code|post_?code|postal_?code|ssn|phone|iban|acct|account|pan)$",
    "a second place": r"(^|_)(lat|lon|long|latitude|longitude)$",
    "a copy of the time": r"^(unix|epoch|tx_?time)|timestamp|datetime|(^|_)(date|dob)$|_at$",
}


@dataclass(frozen=True)
class Layout:
    """Columns are given by position, since headers can be empty or repeated."""

    fields: dict[str, int]
    attributes: dict[str, int]
    left_out: dict[str, str]


def key(header: str) -> str:
    """The same for `Card ID`, `cardId` and `card_id`."""
    return _words(header).replace("_", "")


def attribute_name(header: str) -> str:
    """The same in any case: `city_pop` for `City Pop`, and `V1` for `v1`."""
    words = _words(header)
    return words.upper() if re.fullmatch(r"[a-z]\d+", words) else words


def known_keys(columns: Mapping[str, str]) -> set[str]:
    """What marks a row as the header."""
    return {*_keys(" ".join(NAMES.values())), *map(key, columns.values())} - {""}


def lay_out(
    file: str,
    headers: Sequence[str],
    columns: Mapping[str, str],
    ignore: Iterable[str],
    required: Iterable[str] = REQUIRED,
) -> Layout:
    ignored, chosen = set(map(key, ignore)), set(map(key, columns.values()))
    left_out = {header: "ignored on request" for header in headers if key(header) in ignored}
    places: dict[str, int] = {}
    for place, header in enumerate(headers):
        if (header.startswith(NESTED) and key(header) not in chosen) or header in left_out or not key(header):
            continue
        if (first := places.setdefault(key(header), place)) != place:
            raise BadFile(
                f"{file} has two columns named {header!r}, numbers {first + 1} and {place + 1}. "
                f"Rename one, or leave both out with --ignore {header!r}."
            )
    fields = _match_fields(file, headers, places, columns, required)
    attributes = {}
    for place, header in enumerate(headers):
        if place in fields.values() or header in left_out:
            continue
        nested = header.startswith(NESTED)
        why = _unfit(header.removeprefix(NESTED))
        # What a record calls an attribute is one, under its own name, as it would be on Kafka.
        if why and (why == GIVES_AWAY or not nested):
            left_out[header or f"column {place + 1}"] = why
        else:
            attributes[header.removeprefix(NESTED) if nested else attribute_name(header)] = place
    if len(attributes) > MAX_ATTRIBUTES:
        raise BadFile(f"{file} has {len(attributes):,} other columns, and the limit is {MAX_ATTRIBUTES:,} attributes")
    if too_long := [name for name in attributes if len(name) > MAX_TEXT_LENGTH]:
        raise BadFile(f"{file} has a column name of over {MAX_TEXT_LENGTH} characters: {too_long[0][:40]!r}...")
    return Layout(fields, attributes, left_out)


def _match_fields(
    file: str, headers: Sequence[str], places: dict[str, int], columns: Mapping[str, str], required: Iterable[str]
) -> dict[str, int]:
    listed = ", ".join(repr(header[:40]) for header in headers[:50])
    fields = {}
    for field, header in columns.items():
        if header and key(header) not in places:
            raise BadFile(f"{file} has no column {header!r} for --column {field}. Its columns are {listed}.")
        if header:
            fields[field] = places[key(header)]
    for field, names in NAMES.items():
        if field == "time_of_day" and not _is_date(headers, fields.get("event_time"), "event_time" in columns):
            continue
        found = [places[name] for name in _keys(names) if name in places and places[name] not in fields.values()]
        if found and field not in columns:
            fields[field] = found[0]
    if missing := [field for field in required if field not in fields]:
        flags = " ".join(f"--column {field}=NAME" for field in missing)
        raise BadFile(f"{file} has no {' or '.join(missing)} column. Its columns are {listed}. Say which with {flags}.")
    return fields


def _is_date(headers: Sequence[str], place: int | None, chosen: bool) -> bool:
    """Whether the time's column may need a second one for the time of day."""
    return place is not None and (key(headers[place]) in _keys(_DATES) or (chosen and "dat" in key(headers[place])))


def _unfit(header: str) -> str | None:
    by_field = (why for field, why in _FIELDS_LEFT_OUT.items() if key(header) in _keys(NAMES[field]))
    by_words = (why for why, pattern in _WORDS_LEFT_OUT.items() if re.search(pattern, _words(header)))
    return next(by_field, None) or next(by_words, None)


def _words(header: str) -> str:
    return re.sub(r"[\W_]+", "_", unicodedata.normalize("NFKC", header).casefold()).strip("_")


def _keys(names: str) -> list[str]:
    return names.replace("_", "").split()

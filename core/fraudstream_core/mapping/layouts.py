"""Which column of a file is which field, and which of the others may reach a model. Names alone decide."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

from fraudstream_core.pan.card_secrets import is_card_secret
from fraudstream_schemas.columns import ATTRIBUTE_PREFIX
from fraudstream_schemas.errors import BadFile
from fraudstream_schemas.limits import MAX_ATTRIBUTES, MAX_TEXT_LENGTH

_DATES = "trans_date transaction_date txn_date tx_date date"
_CLOCKS = "trans_time transaction_time txn_time tx_time time"
DEBITS = (
    "debit debit_amount debit_amt debits withdrawal withdrawals withdrawal_amount withdrawal_amt money_out paid_out"
)
# Each field's names, best first. Sparkov's `lat` is the holder's home, so the merchant's place comes first.
NAMES = {
    "transaction_id": "transaction_id trans_num trans_id txn_id tx_id transaction_number payment_id id",
    "event_time": "event_time event_timestamp tx_datetime trans_date_trans_time transaction_datetime "
    f"transaction_timestamp timestamp timestamp_utc datetime {_DATES} {_CLOCKS} created_at ts unix_time transaction_dt "
    "step",
    "time_of_day": _CLOCKS,
    "time_zone": "time_zone tz time_zone_name time_zone_id event_time_zone transaction_time_zone utc_offset gmt_offset "
    "utc_offset_hours utc_offset_minutes",
    "amount": "amount tx_amount amt transaction_amount transaction_amt txn_amount trans_amount billing_amount "
    f"amount_usd amount_eur amount_gbp {DEBITS}",
    "credit": "credit credit_amount credit_amt credits deposit deposits deposit_amount deposit_amt money_in paid_in",
    "debit_credit": "debit_credit credit_debit dr_cr cr_dr debit_credit_indicator credit_debit_indicator "
    "debit_credit_flag dr_cr_indicator cr_dr_indicator dc_indicator cdt_dbt_ind debit_or_credit af_bij soll_haben",
    "card_id": "card_id cc_num card_number card_no card_num card_token pan credit_card_number card "
    "customer_id account_id account_number user_id name_orig",
    "merchant_id": "merchant_id terminal_id merchant merchant_name name_dest",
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
TIME_FIELDS = ("event_time", "time_of_day", "reported_at")
LABEL_LEAKAGE = "it gives the label away"

_FIELDS_LEFT_OUT = {
    "is_fraud": LABEL_LEAKAGE,
    "reported_at": LABEL_LEAKAGE,
    "event_time": "a copy of the time",
    **dict.fromkeys(("transaction_id", "card_id", "merchant_id", "device_id"), "an id"),
}
_WORDS_LEFT_OUT = {
    LABEL_LEAKAGE: r"^(tx_?|is_?)?(fraud|chargeback|label)_?(scenario|type|kind|flag|reason|amount|date)?$",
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
    # All the columns of each field that is made of several. `fields` has the first.
    parts: dict[str, tuple[int, ...]]

    @property
    def places(self) -> set[int]:
        """The columns that fields are read from."""
        return {*self.fields.values(), *chain.from_iterable(self.parts.values())}


def key(header: str) -> str:
    """The same for `Card ID`, `cardId` and `card_id`."""
    return _words(header).replace("_", "")


def attribute_name(header: str) -> str:
    """The same in any case: `city_pop` for `City Pop`, and `V1` for `v1`."""
    words = _words(header)
    return words.upper() if re.fullmatch(r"[a-z]\d+", words) else words


def known_keys(columns: Mapping[str, str]) -> set[str]:
    """What marks a row as the header."""
    chosen = with_parts(name for name in columns.values() if not is_position(name))
    return {*_keys(" ".join(NAMES.values())), *map(key, chosen)} - {""}


def names_of(field: str, columns: Mapping[str, str]) -> set[str]:
    """The keys of the headers that can stand for a field."""
    return {*_keys(NAMES[field]), *map(key, with_parts([columns.get(field)]))}


def with_parts(names: Iterable[str | None]) -> list[str]:
    """Each name, and the parts of one such as `User+Card`."""
    return [part.strip() for name in names if name for part in dict.fromkeys((name, *name.split("+")))]


def is_among(header: str, names: str) -> bool:
    return key(header) in _keys(names)


def is_position(name: str) -> bool:
    """`#3` or `3`, or several joined by `+`."""
    return all(re.fullmatch(r"#?[0-9]{1,6}", part.strip()) for part in name.split("+"))


def has_columns(name: str, keys: Collection[str]) -> bool:
    """Whether the headers with these keys have the named column, or all the parts of `User+Card`."""
    return key(name) in keys or all(key(part) in keys for part in name.split("+"))


def has_own_date(name: str, headers: Sequence[str]) -> bool:
    """Whether a column of this name would only repeat the date of a time among the headers."""
    times = set(_keys(NAMES["event_time"])) - set(_keys(_CLOCKS))
    return key(name) in (*_keys(_DATES), "year", "month", "day", "hour") and not times.isdisjoint(map(key, headers))


def said_absent(columns: Mapping[str, str], ignore: Iterable[str]) -> frozenset[str]:
    """The fields, and attributes as `attributes.NAME`, that the user has said to do without."""
    absent = {field for field, name in columns.items() if not name}
    for name in ignore:
        absent |= {ATTRIBUTE_PREFIX + name.removeprefix(ATTRIBUTE_PREFIX), ATTRIBUTE_PREFIX + attribute_name(name)}
        absent |= {field for field, names in NAMES.items() if key(name) in _keys(names)}
    return frozenset(absent)


def listed(headers: Sequence[str]) -> str:
    if not any(headers):
        return f"It has {len(headers)} columns"
    return "Its columns are " + ", ".join(repr(header[:40]) for header in headers[:50])


def lay_out(
    file: str,
    headers: Sequence[str],
    columns: Mapping[str, str],
    ignore: Iterable[str],
    required: Iterable[str] = REQUIRED,
) -> Layout:
    ignored, chosen = set(map(key, ignore)), set(map(key, with_parts(columns.values())))
    left_out = {header: "ignored on request" for header in headers if key(header) in ignored}
    positions = {int(name) - 1 for name in chosen if name.isdecimal() and len(name) < 7}
    places: dict[str, int] = {}
    for place, header in enumerate(headers):
        if (header.startswith(ATTRIBUTE_PREFIX) and key(header) not in chosen) or header in left_out or not key(header):
            continue
        if (first := places.setdefault(key(header), place)) != place and positions.isdisjoint((first, place)):
            raise BadFile(
                f"{file} has two columns named {header!r}, numbers {first + 1} and {place + 1}. "
                f"Rename one, name one by its position with --column FIELD=#{first + 1}, "
                f"or leave both out with --ignore {header!r}."
            )
    found = _match_fields(file, headers, places, columns, required)
    renamed = {
        field.removeprefix(ATTRIBUTE_PREFIX): found.pop(field)[0]
        for field in list(found)
        if field.startswith(ATTRIBUTE_PREFIX)
    }
    # A numeric zone is also a signal.
    taken = {place for field, parts in found.items() if field != "time_zone" for place in parts}
    attributes: dict[str, int] = {}
    for place, header in enumerate(headers):
        if place not in taken and is_card_secret(header):
            left_out[header] = "a card's secret"
        if place in taken or place in renamed.values() or header in left_out:
            continue
        nested = header.startswith(ATTRIBUTE_PREFIX)
        why = _unfit(header.removeprefix(ATTRIBUTE_PREFIX)) if any(headers) else "it has no name"
        # What a record calls an attribute is one, under its own name, as it would be on Kafka.
        if why and (why == LABEL_LEAKAGE or not nested):
            left_out[header or f"column {place + 1}"] = why
        else:
            attributes[header.removeprefix(ATTRIBUTE_PREFIX) if nested else attribute_name(header)] = place
    attributes |= {name: place for name, place in renamed.items() if not is_card_secret(headers[place])}
    if len(attributes) > MAX_ATTRIBUTES:
        raise BadFile(f"{file} has {len(attributes):,} other columns, and the limit is {MAX_ATTRIBUTES:,} attributes")
    if too_long := [name for name in attributes if len(name) > MAX_TEXT_LENGTH]:
        raise BadFile(f"{file} has a column name of over {MAX_TEXT_LENGTH} characters: {too_long[0][:40]!r}...")
    several = {field: parts for field, parts in found.items() if len(parts) > 1}
    return Layout({field: parts[0] for field, parts in found.items()}, attributes, left_out, several)


def _match_fields(
    file: str, headers: Sequence[str], places: dict[str, int], columns: Mapping[str, str], required: Iterable[str]
) -> dict[str, tuple[int, ...]]:
    fields = {field: _locate(file, field, name, headers, places) for field, name in columns.items() if name}
    for field, names in NAMES.items():
        taken = set(chain.from_iterable(fields.values()))
        found = [places[name] for name in _keys(names) if name in places and places[name] not in taken]
        if found and field not in columns and _is_wanted(field, headers, fields, columns):
            fields[field] = (found[0],)
    if missing := [field for field in required if field not in fields]:
        flags = " ".join(f"--column {field}=NAME" for field in missing)
        raise BadFile(f"{file} has no {' or '.join(missing)} column. {listed(headers)}. Say which with {flags}.")
    return fields


def _locate(file: str, field: str, name: str, headers: Sequence[str], places: dict[str, int]) -> tuple[int, ...]:
    def place_of(part: str) -> int | None:
        if key(part) in places and (part in headers or not part.startswith("#")):
            return places[key(part)]
        return (
            int(key(part)) - 1 if "+" not in part and is_position(part) and 0 < int(key(part)) <= len(headers) else None
        )

    for parts in ([name],) if name in headers else (name.split("+"), [name]):
        found = [place for part in parts if (place := place_of(part.strip())) is not None]
        if len(found) == len(parts):
            if len(found) > 1 and not (field in TIME_FIELDS or (field in NAMES and field.endswith("_id"))):
                raise BadFile(f"Only an id or a time can be made of several columns, and {field} is neither")
            return tuple(found)
    raise BadFile(f"{file} has no column {name!r} for --column {field}. {listed(headers)}.")


def _is_wanted(
    field: str, headers: Sequence[str], fields: Mapping[str, tuple[int, ...]], columns: Mapping[str, str]
) -> bool:
    """Some fields only complete another, and are looked for only beside a column that needs them."""
    time, amount = ("".join(key(headers[at]) for at in fields.get(each, ())) for each in REQUIRED)
    if field == "time_of_day":
        return time in _keys(_DATES) or ("event_time" in columns and bool(re.search("d[aá]t|day", time)))
    if field == "time_zone":
        time += "".join(key(headers[at]) for at in fields.get("time_of_day", ()))
        # A zone that stands beside a local time is that one's.
        has_local = any(re.search("local(date|time)|(date|time|stamp|at)local", key(each)) for each in headers)
        return not re.search("utc|gmt", time) and ("local" in time or not has_local)
    return field != "credit" or amount in _keys(DEBITS)


def _unfit(header: str) -> str | None:
    # Beside another time, a step is no copy of it.
    if key(header) == "step":
        return None
    by_field = (why for field, why in _FIELDS_LEFT_OUT.items() if key(header) in _keys(NAMES[field]))
    by_words = (why for why, pattern in _WORDS_LEFT_OUT.items() if re.search(pattern, _words(header)))
    return next(by_field, None) or next(by_words, None)


def _words(header: str) -> str:
    return re.sub(r"[\W_]+", "_", unicodedata.normalize("NFKC", header).casefold()).strip("_")


def _keys(names: str) -> list[str]:
    return names.replace("_", "").split()

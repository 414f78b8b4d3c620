"""Decides by their names which column is which field, and which of the others are attributes."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

from fraudstream_core.pan.card_secrets import is_card_secret
from fraudstream_schemas.columns import ATTRIBUTE_PREFIX
from fraudstream_schemas.errors import BadFile
from fraudstream_schemas.limits import MAX_ATTRIBUTES, MAX_TEXT_LENGTH

_DATES = "trans_date transaction_date txn_date tx_date date"
_CLOCKS = "trans_time transaction_time txn_time tx_time time"
_CARD_NUMBERS = "cc_num card_number card_no card_num pan credit_card_number"
DEBIT_ALIASES = (
    "debit debit_amount debit_amt debits withdrawal withdrawals withdrawal_amount withdrawal_amt money_out paid_out"
)
# Each field's names, best first. Sparkov's `lat` is the holder's home, so the merchant's location comes first.
ALIASES = {
    "transaction_id": "transaction_id trans_num trans_id txn_id tx_id transaction_number payment_id id",
    "event_time": "event_time event_timestamp tx_datetime trans_date_trans_time transaction_datetime "
    f"transaction_timestamp timestamp timestamp_utc datetime {_DATES} {_CLOCKS} created_at ts unix_time transaction_dt "
    "step",
    "time_of_day": _CLOCKS,
    "time_zone": "time_zone tz time_zone_name time_zone_id event_time_zone transaction_time_zone utc_offset gmt_offset "
    "utc_offset_hours utc_offset_minutes",
    "amount": "amount tx_amount amt transaction_amount transaction_amt txn_amount trans_amount billing_amount "
    f"amount_usd amount_eur amount_gbp {DEBIT_ALIASES}",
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
    "kind": "kind transaction_kind transaction_type txn_type tx_type trans_type operation_type type",
    "outcome": "outcome auth_outcome auth_result authorization_result authorisation_result auth_status "
    "authorization_status authorisation_status is_declined declined transaction_status txn_status "
    "payment_status status",
    "original_id": "original_id original_transaction_id orig_transaction_id original_txn_id orig_txn_id "
    "original_trans_id reversal_of",
    "bin": "bin iin card_bin card_iin bin_number issuer_prefix card_prefix first6 first_six masked_pan pan_masked "
    f"masked_card_number {_CARD_NUMBERS}",
}
# The fields whose columns are attributes as well. A numeric zone, for one, is also a signal.
_ALSO_ATTRIBUTES = ("time_zone", "kind", "outcome", "original_id", "bin")
TEXT_PREFIX = "texts."
REQUIRED = ("event_time", "amount")
TIME_FIELDS = ("event_time", "time_of_day", "reported_at")
LABEL_LEAKAGE = "it gives the label away"
_AN_ID = "an id"

# Why a column that is no field is not an attribute either: by the field that it is named like, then by its words.
_FIELDS_LEFT_OUT = {
    "is_fraud": LABEL_LEAKAGE,
    "reported_at": LABEL_LEAKAGE,
    "event_time": "a copy of the time",
    **dict.fromkeys(("transaction_id", "card_id", "merchant_id", "device_id"), _AN_ID),
}
_WORDS_LEFT_OUT = {
    LABEL_LEAKAGE: r"^(tx_?|is_?)?(fraud|chargeback|label)_?(scenario|type|kind|flag|reason|amount|date)?$",
    _AN_ID: r"^(unnamed.*|index.*|level_0|row|no)?$|(?<!pa)(?<!val)(?<!vo)(?<!br)(?<!rap)id$|_(num|no)$|number$"
    r"|(^|_)(zip|zip_?code|post_?code|postal_?code|ssn|phone|iban|acct|account|pan)$",
    "a second place": r"(^|_)(lat|lon|long|latitude|longitude)$",
    "a copy of the time": r"^(unix|epoch|tx_?time)|timestamp|datetime|(^|_)(date|dob)$|_at$",
}
# Why a column's text is not kept, whether or not its numbers are.
_TEXT_LEFT_OUT = {
    LABEL_LEAKAGE: r"^(has_|is_)?(chargeback|cbk|disputed?)(_|$)",
    "a row number": r"^(unnamed.*|index.*|level_0|row|no)?$",
    "a card number": r"(^|_)(pan|cc_?num(ber)?|card_?(number|num|no)|primary_?account_?number)$",
    "a person's secret": r"(^|_)(ssn|social_?security_?(number|num|no)|password|passwd|otp)$",
}


@dataclass(frozen=True)
class Layout:
    """The column index of each field and attribute, and why each other column is left out.

    `attributes` has the columns that may give numbers, and `texts` those that may give text. Most are in both, and an
    id such as `user_id` only in `texts`.
    """

    fields: dict[str, int]
    attributes: dict[str, int]
    left_out: dict[str, str]
    # All the columns of each field that is made of several. `fields` has the first.
    parts: dict[str, tuple[int, ...]]
    texts: dict[str, int]

    @property
    def indices(self) -> set[int]:
        """The columns that fields are read from, without those that may turn out to mean something else."""
        certain = (index for field, index in self.fields.items() if field not in _ALSO_ATTRIBUTES[1:])
        return {*certain, *chain.from_iterable(self.parts.values())}

    @cached_property
    def others(self) -> list[tuple[int, str, bool, bool]]:
        """Each attribute's column and name, and whether it may give numbers and texts."""
        numbers, texts = ({(at, name) for name, at in each.items()} for each in (self.attributes, self.texts))
        pairs = dict.fromkeys((at, name) for each in (self.attributes, self.texts) for name, at in each.items())
        return [(*pair, pair in numbers, pair in texts) for pair in pairs]

    def sources(self, headers: Sequence[str]) -> dict[str, str]:
        """Returns the field, or the attribute as `attributes.NAME`, that each header is read as."""
        attributes = {headers[at]: ATTRIBUTE_PREFIX + name for name, at in (self.attributes | self.texts).items()}
        fields = {headers[at]: field for field, at in self.fields.items() if field not in self.parts}
        return fields | attributes


def name_key(header: str) -> str:
    """Returns what column names are compared by, which is the same for `Card ID`, `cardId` and `card_id`."""
    return _snake_case(header).replace("_", "")


def attribute_name(header: str) -> str:
    """Returns a column's name as an attribute: `city_pop` for `City Pop`, and `V1` for `v1`."""
    words = _snake_case(header)
    return words.upper() if re.fullmatch(r"[a-z]\d+", words) else words


def known_keys(columns: Mapping[str, str]) -> set[str]:
    """Returns the keys of all names that a field can have, by which a header row is recognised."""
    chosen = with_parts(name for name in columns.values() if not is_position(name))
    usual = (names for field, names in ALIASES.items() if field not in _ALSO_ATTRIBUTES[1:])
    return {*_keys(" ".join(usual)), *map(name_key, chosen)} - {""}


def alias_keys(field: str, columns: Mapping[str, str]) -> set[str]:
    """The keys of the headers that can stand for a field."""
    return {*_keys(ALIASES[field]), *map(name_key, with_parts([columns.get(field)]))}


def with_parts(names: Iterable[str | None]) -> list[str]:
    """Returns each name, and the parts of one such as `User+Card`."""
    return [part.strip() for name in names if name for part in dict.fromkeys((name, *name.split("+")))]


def is_alias(header: str, names: str) -> bool:
    return name_key(header) in _keys(names)


def is_position(name: str) -> bool:
    """Whether a column is given by its number, as `#3` or `3`, or as several joined by `+`."""
    return all(re.fullmatch(r"#?[0-9]{1,6}", part.strip()) for part in name.split("+"))


def has_columns(name: str, keys: Collection[str]) -> bool:
    """Whether the headers with these keys have the named column, or all the parts of `User+Card`."""
    return name_key(name) in keys or all(name_key(part) in keys for part in name.split("+"))


def repeats_date(name: str, headers: Sequence[str]) -> bool:
    """Whether a column of this name would only repeat the date of a time among the headers."""
    times = set(_keys(ALIASES["event_time"])) - set(_keys(_CLOCKS))
    is_date = name_key(name) in (*_keys(_DATES), "year", "month", "day", "hour")
    return is_date and not times.isdisjoint(map(name_key, headers))


def declared_absent(columns: Mapping[str, str], ignore: Iterable[str]) -> frozenset[str]:
    """Returns the fields, and attributes as `attributes.NAME`, that the user has mapped to nothing or ignored."""
    absent = {field for field, name in columns.items() if not name}
    for name in ignore:
        absent |= {ATTRIBUTE_PREFIX + name.removeprefix(ATTRIBUTE_PREFIX), ATTRIBUTE_PREFIX + attribute_name(name)}
        absent |= {field for field, names in ALIASES.items() if name_key(name) in _keys(names)}
    return frozenset(absent)


def describe_columns(headers: Sequence[str]) -> str:
    if not any(headers):
        return f"It has {len(headers)} columns"
    return "Its columns are " + ", ".join(repr(header[:40]) for header in headers[:50])


def match_columns(
    file: str,
    headers: Sequence[str],
    columns: Mapping[str, str],
    ignore: Iterable[str],
    required: Iterable[str] = REQUIRED,
) -> Layout:
    """Matches headers to fields, first as `columns` maps them and then by `ALIASES`. The rest may be attributes."""
    ignored, chosen = set(map(name_key, ignore)), set(map(name_key, with_parts(columns.values())))
    left_out = {header: "ignored on request" for header in headers if name_key(header) in ignored}
    positions = {int(name) - 1 for name in chosen if name.isdecimal() and len(name) < 7}
    indices: dict[str, int] = {}
    for index, header in enumerate(headers):
        key = name_key(header)
        if not key or header in left_out or (header.startswith(ATTRIBUTE_PREFIX) and key not in chosen):
            continue
        if (first := indices.setdefault(key, index)) != index and positions.isdisjoint((first, index)):
            raise BadFile(
                f"{file} has two columns named {header!r}, numbers {first + 1} and {index + 1}. "
                f"Rename one, name one by its position with --column FIELD=#{first + 1}, "
                f"or leave both out with --ignore {header!r}."
            )
    found = _match_fields(file, headers, indices, columns, required)
    named = [field for field in found if field.startswith(ATTRIBUTE_PREFIX)]
    renamed = {field.removeprefix(ATTRIBUTE_PREFIX): found.pop(field)[0] for field in named}
    taken = {index for field, parts in found.items() if field not in _ALSO_ATTRIBUTES for index in parts}
    in_fields = set(chain.from_iterable(found.values()))
    attributes: dict[str, int] = {}
    texts: dict[str, int] = {}
    for index, header in enumerate(headers):
        if index not in taken and is_card_secret(header):
            left_out[header] = "a card's secret"
        if index in taken or index in renamed.values() or header in left_out:
            continue
        nested, as_text = header.startswith(ATTRIBUTE_PREFIX), header.startswith(TEXT_PREFIX)
        name = header.removeprefix(ATTRIBUTE_PREFIX) if nested else attribute_name(header)
        why = _why_left_out(header.removeprefix(ATTRIBUTE_PREFIX)) if any(headers) else "it has no name"
        # What a record calls an attribute is one, under its own name, as it would be on Kafka.
        if is_attribute := not why or (nested and why != LABEL_LEAKAGE):
            attributes[name] = index
        elif why == _AN_ID and index in in_fields:
            continue
        if is_attribute or why == _AN_ID or as_text:
            name = header.removeprefix(TEXT_PREFIX) if as_text else name
            why = _why_text_is_left_out(name)
        if not why:
            texts[name] = index
        elif not is_attribute:
            left_out[header or f"column {index + 1}"] = why
    renamed = {name: index for name, index in renamed.items() if not is_card_secret(headers[index])}
    attributes, texts = attributes | renamed, texts | renamed
    if len(attributes) > MAX_ATTRIBUTES:
        raise BadFile(f"{file} has {len(attributes):,} other columns, and the limit is {MAX_ATTRIBUTES:,} attributes")
    if too_long := [name for name in attributes if len(name) > MAX_TEXT_LENGTH]:
        raise BadFile(f"{file} has a column name of over {MAX_TEXT_LENGTH} characters: {too_long[0][:40]!r}...")
    several = {field: parts for field, parts in found.items() if len(parts) > 1}
    return Layout({field: parts[0] for field, parts in found.items()}, attributes, left_out, several, texts)


def _match_fields(
    file: str, headers: Sequence[str], indices: dict[str, int], columns: Mapping[str, str], required: Iterable[str]
) -> dict[str, tuple[int, ...]]:
    fields = {field: _locate(file, field, name, headers, indices) for field, name in columns.items() if name}
    for field, names in ALIASES.items():
        taken = set(chain.from_iterable(fields.values()))
        found = [indices[name] for name in _keys(names) if name in indices and indices[name] not in taken]
        if found and field not in columns and _is_applicable(field, headers, fields, columns):
            fields[field] = (found[0],)
    if missing := [field for field in required if field not in fields]:
        names, flags = " or ".join(missing), " ".join(f"--column {field}=NAME" for field in missing)
        raise BadFile(f"{file} has no {names} column. {describe_columns(headers)}. Say which with {flags}.")
    return fields


def _locate(file: str, field: str, name: str, headers: Sequence[str], indices: dict[str, int]) -> tuple[int, ...]:
    def index_of(part: str) -> int | None:
        if name_key(part) in indices and (part in headers or not part.startswith("#")):
            return indices[name_key(part)]
        is_index = "+" not in part and is_position(part) and 0 < int(name_key(part)) <= len(headers)
        return int(name_key(part)) - 1 if is_index else None

    for parts in ([name],) if name in headers else (name.split("+"), [name]):
        found = [index for part in parts if (index := index_of(part.strip())) is not None]
        if len(found) == len(parts):
            if len(found) > 1 and not (field in TIME_FIELDS or (field in ALIASES and field.endswith("_id"))):
                raise BadFile(f"Only an id or a time can be made of several columns, and {field} is neither")
            return tuple(found)
    raise BadFile(f"{file} has no column {name!r} for --column {field}. {describe_columns(headers)}.")


def _is_applicable(
    field: str, headers: Sequence[str], fields: Mapping[str, tuple[int, ...]], columns: Mapping[str, str]
) -> bool:
    """Whether to look for this field. One that only completes another needs a column that it can complete."""
    time, amount = ("".join(name_key(headers[at]) for at in fields.get(each, ())) for each in REQUIRED)
    if field == "time_of_day":
        return time in _keys(_DATES) or ("event_time" in columns and bool(re.search("d[aá]t|day", time)))
    if field == "time_zone":
        time += "".join(name_key(headers[at]) for at in fields.get("time_of_day", ()))
        # A zone that stands beside a local time is that one's.
        has_local = any(re.search("local(date|time)|(date|time|stamp|at)local", name_key(each)) for each in headers)
        return not re.search("utc|gmt", time) and ("local" in time or not has_local)
    if field == "kind" and columns.get("debit_credit") == "":
        # The user has said that a column such as `Type` marks no credits.
        return any(name_key(header) == "kind" for header in headers)
    return field != "credit" or amount in _keys(DEBIT_ALIASES)


def _why_left_out(header: str) -> str | None:
    # Beside another time, a step is no copy of it.
    if name_key(header) == "step":
        return None
    by_field = (why for field, why in _FIELDS_LEFT_OUT.items() if name_key(header) in _keys(ALIASES[field]))
    by_words = (why for why, pattern in _WORDS_LEFT_OUT.items() if re.search(pattern, _snake_case(header)))
    return next(by_field, None) or next(by_words, None)


def _why_text_is_left_out(name: str) -> str | None:
    if len(name) > MAX_TEXT_LENGTH:
        return "its name is too long"
    if _why_left_out(name) == LABEL_LEAKAGE:
        return LABEL_LEAKAGE
    return next((why for why, pattern in _TEXT_LEFT_OUT.items() if re.search(pattern, _snake_case(name))), None)


def _snake_case(header: str) -> str:
    return re.sub(r"[\W_]+", "_", unicodedata.normalize("NFKC", header).casefold()).strip("_")


def _keys(names: str) -> list[str]:
    return names.replace("_", "").split()

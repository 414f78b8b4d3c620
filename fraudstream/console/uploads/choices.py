"""What a user can say of how their file is written, and the reader's messages in the terms of that form.

The reader's messages name command-line options. Here each becomes an answer that can be ticked.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from pydantic import ValidationError

from fraudstream.console.errors import RequestError
from fraudstream_core.mapping.layouts import TIME_FIELDS
from fraudstream_producer.files.config import FileFormat
from fraudstream_schemas.columns import ATTRIBUTE_PREFIX

# Values of `FileFormat`, by name, that override the configured ones.
Choices = dict[str, Any]
# The role of a column that is left out. The others are a field's name, and "" for a column that is no field.
IGNORED = "ignored"


@dataclass(frozen=True)
class Option:
    """A control of the form: a list of `values` with their labels, or else a box with an `example`."""

    label: str
    values: Mapping[str, str] = field(default_factory=dict)
    example: str = ""


_AUTOMATIC = {"": "Work it out"}
_ORDERS = {"dmy": "Day, month, year", "mdy": "Month, day, year", "ymd": "Year, month, day"}
_UNITS = {
    **{
        unit: f"{word}econds since 1970"
        for unit, word in (("s", "S"), ("ms", "Millis"), ("us", "Micros"), ("ns", "Nanos"))
    },
    "elapsed": "Seconds from any start",
    **{unit: f"{unit.capitalize()} from any start" for unit in ("minutes", "hours", "days")},
    "excel": "A spreadsheet's days",
}
_ENCODINGS = {
    "utf-8": "UTF-8",
    "utf-16": "UTF-16",
    "cp1252": "Western European",
    "cp1250": "Central European",
    "cp1251": "Cyrillic",
    "cp1254": "Turkish",
    "cp932": "Japanese",
    "gb18030": "Chinese",
    "cp949": "Korean",
}
OPTIONS = {
    "date_order": Option("Date order", _AUTOMATIC | _ORDERS),
    "time_zone": Option("Time zone", example="Europe/Berlin"),
    "repeated_hour": Option("Repeated hour", {"": "Ask", "first": "The first", "second": "The second"}),
    "time_unit": Option("Time unit", _AUTOMATIC | _UNITS),
    "time_format": Option("Time format", example="%d.%m.%Y %H:%M"),
    "minor_units": Option("Amounts are in", {"0": "Whole units", "2": "Cents", "3": "Thousandths"}),
    "decimal": Option("Decimal mark", _AUTOMATIC | {"point": "Point", "comma": "Comma"}),
    "spending": Option("Spending is", _AUTOMATIC | {"positive": "Positive", "negative": "Negative"}),
    "credit_marks": Option("Credit marks", example="CR, refund"),
    "values": Option("Codes", example="kind:RV=reversal, outcome:*=declined"),
    "encoding": Option("Encoding", _ENCODINGS),
    "sheet": Option("Sheet"),
    "skip_bad_rows": Option("Bad rows", {"False": "Stop at the first", "True": "Set them aside"}),
}

# Their boxes take several items with commas between, and their flags one each.
_LISTS = ("credit_marks", "values")
_OPTION_OF_FLAG = {name.replace("_", "-").removesuffix("s" * (name in _LISTS)): name for name in OPTIONS}
_QUOTED = r"""'[^']*'|"[^"]*\""""
_VALUE = rf"(?:, such as)? (?!or |and |--)(?P<value>{_QUOTED}|[^\s(]+?(?=[.,]?(?:\s|$)))"
_FLAG = re.compile(rf"--(?P<flag>skip-bad-rows|column|ignore|{'|'.join(_OPTION_OF_FLAG)})\b(?:(?<!-rows){_VALUE})?")
# Two messages list several values after one flag.
_ALL_UNITS = re.compile(r"--time-unit elapsed .*\(since 1970\)")
_SHEETS = re.compile(rf"--sheet one of ((?:(?:{_QUOTED})(?:, )?)+)")


@dataclass(frozen=True)
class Piece:
    """A part of a message. If it has `choices`, it is an answer."""

    text: str
    choices: Choices = field(default_factory=dict)


def pieces(message: str) -> list[Piece]:
    """Splits the message at its options, and puts each in the form's words. Options side by side are one answer."""
    message = _SHEETS.sub(lambda names: _either("--sheet", re.findall(_QUOTED, names[1])), message)
    message = _ALL_UNITS.sub(_either("--time-unit", _UNITS), message)
    found, end = list[Piece](), 0
    for match in _FLAG.finditer(message):
        between, piece = message[end : match.start()], _piece(match["flag"], (match["value"] or "").strip("'\""))
        if between == " " and found:
            last = found.pop()
            found.append(Piece(f"{last.text}, {piece.text}", merged(last.choices, piece.choices)))
        else:
            found += [Piece(between), piece]
        end = match.end()
    return [*found, Piece(message[end:])]


def in_words(message: str) -> str:
    return "".join(piece.text for piece in pieces(message))


def role_label(role: str) -> str:
    return role.removeprefix(ATTRIBUTE_PREFIX).replace("_", " ")


def merged(choices: Choices, later: Choices) -> Choices:
    both = {"columns": choices.get("columns", {}) | later.get("columns", {})}
    both["ignore"] = [*choices.get("ignore", ()), *later.get("ignore", ())]
    return choices | later | {name: value for name, value in both.items() if value}


def file_format(defaults: FileFormat, choices: Choices) -> FileFormat:
    try:
        return FileFormat.model_validate(merged(defaults.model_dump(), choices))
    except ValidationError as error:
        first = error.errors()[0]
        label = OPTIONS[name].label if (name := str(first["loc"][0])) in OPTIONS else name
        raise RequestError(f"{label}: {first['msg'].removeprefix('Value error, ')}") from error


def option_text(chosen: FileFormat, name: str) -> str:
    """Returns the option's value as its control holds it."""
    value = getattr(chosen, name)
    if name == "values":
        value = [f"{field}:{code}={meaning}" for field, codes in value.items() for code, meaning in codes.items()]
    return ", ".join(value) if name in _LISTS else "" if value is None else str(value)


def option_value(name: str, text: str) -> Any:
    items = [item.strip() for item in text.split(",") if item.strip()]
    if name != "values":
        return items if name in _LISTS else text or FileFormat.model_fields[name].default
    codes: dict[str, dict[str, str]] = {}
    for item in items:
        if not (match := re.fullmatch(r"(\w+):(.*)=(\w+)", item)):
            raise RequestError(f"{OPTIONS[name].label}: write them like {OPTIONS[name].example}")
        codes.setdefault(match[1], {})[match[2]] = match[3]
    return codes


def with_roles(choices: Choices, headers: Sequence[str], shown: Sequence[str], wanted: Sequence[str]) -> Choices:
    """Returns the choices with the columns that the user has changed. The rest stay open to the reader's checks."""
    columns, changed = {}, [index for index, role in enumerate(wanted) if role != shown[index]]
    for role in {each[index] for index in changed for each in (shown, wanted)} - {"", IGNORED}:
        indices = [index for index, each in enumerate(wanted) if each == role]
        if not (role in TIME_FIELDS or role.endswith("_id")):
            # Only a time or an id can be made of several columns, so the new one replaces the old.
            indices = sorted(indices, key=changed.__contains__)[-1:]
        columns[role] = "+".join(f"#{index + 1}" for index in indices)
    taken_back = {headers[index] for index in changed}
    ignore = [name for name in choices.get("ignore", ()) if name not in taken_back]
    ignore += [headers[index] for index in changed if wanted[index] == IGNORED and headers[index]]
    return merged(choices | {"ignore": ignore}, {"columns": columns})


def _either(flag: str, values: Iterable[str]) -> str:
    return " or ".join(f"{flag} {value}" for value in values)


def _piece(flag: str, value: str) -> Piece:
    if flag == "ignore":
        return Piece(f"“Leave out {value}”", {"ignore": [value]})
    if flag == "column":
        role, _, name = value.partition("=")
        if name == "NAME" or role == "FIELD":
            return Piece("“Read as”" if role == "FIELD" else f"“Read as: {role_label(role)}”")
        words = (
            f"Read {name.replace('#', 'column ')} as {role_label(role)}" if name else f"No {role_label(role)} column"
        )
        return Piece(f"“{words}”", {"columns": {role: name}})
    name = _OPTION_OF_FLAG[flag]
    option, value = OPTIONS[name], "True" if name == "skip_bad_rows" else value
    with suppress(RequestError):
        if value and file_format(FileFormat(), choices := {name: option_value(name, value)}):
            return Piece(f"“{option.label}: {option.values.get(value, value)}”", choices)
    return Piece(f"“{option.label}” {value}".rstrip())

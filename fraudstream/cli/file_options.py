"""The options that say how a file is written, and reading a file by them."""

import re
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from fraudstream.cli.context import card_tokens, load_settings
from fraudstream.cli.terminal import stderr
from fraudstream_schemas.errors import BadFile, BadSetting
from fraudstream_schemas.time import wall_clock_ms

if TYPE_CHECKING:
    from fraudstream_producer.stream import Stream

_flags: ContextVar[dict[str, Any]] = ContextVar("flags")


def _option(flag: str, metavar: str, text: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=text)


def _file_options(
    columns: Annotated[
        list[str] | None,
        _option("--column", "FIELD=NAME", "A field's column, such as amount=Betrag, amount=#3 or card_id=User+Card."),
    ] = None,
    values: Annotated[
        list[str] | None,
        _option("--value", "FIELD:VALUE=MEANING", "What a code means, such as kind:RV=reversal or outcome:*=declined."),
    ] = None,
    ignore: Annotated[list[str] | None, _option("--ignore", "NAME", "A column to leave out.")] = None,
    time_format: Annotated[str | None, _option("--time-format", "FORMAT", "Such as %d.%m.%Y %H:%M.")] = None,
    date_order: Annotated[str | None, _option("--date-order", "dmy|mdy|ymd", "How to read 01/02/03.")] = None,
    time_unit: Annotated[
        str | None,
        _option("--time-unit", "UNIT", "Of numeric times: s, ms, us, ns, elapsed, minutes, hours, days or excel."),
    ] = None,
    time_zone: Annotated[str | None, _option("--time-zone", "ZONE", "Of times with no offset; else UTC.")] = None,
    repeated_hour: Annotated[
        str | None, _option("--repeated-hour", "first|second", "Which is meant when the clocks go back.")
    ] = None,
    decimal: Annotated[str | None, _option("--decimal", "point|comma", "The decimal mark.")] = None,
    minor_units: Annotated[int | None, _option("--minor-units", "DIGITS", "2 if amounts are in cents.")] = None,
    spending: Annotated[str | None, _option("--spending", "positive|negative", "The sign of a purchase.")] = None,
    credit_marks: Annotated[
        list[str] | None, _option("--credit-mark", "WORD", "What marks a credit in the debit_credit column.")
    ] = None,
    sheet: Annotated[str | None, _option("--sheet", "NAME", "The sheet of a workbook.")] = None,
    encoding: Annotated[str | None, _option("--encoding", "NAME", "Of a text file; else UTF-8.")] = None,
    skip_bad_rows: Annotated[bool, typer.Option("--skip-bad-rows", help="Set bad rows aside, and go on.")] = False,
) -> None:
    """Declares an option for each setting of `FileFormat`."""


@cache
def _parameters() -> list[Any]:
    app = typer.Typer(add_completion=False)
    app.command()(_file_options)
    return typer.main.get_command(app).params


class ReadsFiles(TyperCommand):
    """A command that takes the options which say how a file is written."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.params = [*self.params, *_parameters()]

    def invoke(self, ctx: Any) -> Any:
        values = {parameter.name: ctx.params.pop(parameter.name) for parameter in _parameters()}
        given: dict[str, Any] = {name: value for name, value in values.items() if value or type(value) is int}
        if "columns" in given:
            given["columns"] = dict(map(_field_and_name, given["columns"]))
        if "values" in given:
            given["values"] = _meanings(given["values"])
        _flags.set(given)
        return super().invoke(ctx)


def read_stream(path: Path, use_labels: bool = True) -> "Stream":
    """Reads a file by the running command's options, and prints what was guessed or set aside."""
    from fraudstream_producer.files.reader import read_file

    settings = load_settings(files=_flags.get())
    stream = read_file(path, wall_clock_ms(), use_labels, settings.files, card_tokens(settings))
    for line in (*stream.notes, *(f"Set aside {path.name}, {row}" for row in stream.skipped.reasons)):
        stderr.print(line, soft_wrap=True)
    if stream.skipped.count > len(stream.skipped.reasons):
        stderr.print(f"Set aside {stream.skipped.count:,} rows in all.")
    if not len(stream):
        raise BadFile(f"{path} has no usable rows")
    return stream


def _field_and_name(text: str) -> tuple[str, str]:
    field, equals, name = text.partition("=")
    if not equals:
        raise BadSetting(f"--column takes FIELD=NAME, such as amount=Betrag, and got {text!r}")
    return field.strip(), name.strip()


def _meanings(texts: list[str]) -> dict[str, dict[str, str]]:
    meanings: dict[str, dict[str, str]] = {}
    for text in texts:
        if not (parts := re.fullmatch(r"(\w+):(.+)=(\w+)", text.strip())):
            raise BadSetting(f"--value takes FIELD:VALUE=MEANING, such as kind:RV=reversal, and got {text!r}")
        meanings.setdefault(parts[1], {})[parts[2]] = parts[3]
    return meanings

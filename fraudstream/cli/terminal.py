"""The options that commands share, and how they show progress and results."""

import signal
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from threading import Event
from typing import Annotated, Any

import typer
from rich.console import Console

from fraudstream.cli.tables import format_value, labelled, table

AsJson = Annotated[bool, typer.Option("--json", help="Print the result as one line of JSON.")]
File = Annotated[Path, typer.Argument(help="Transactions as CSV, Parquet or JSON Lines.")]
Out = Annotated[Path, typer.Option(help="The file to write, ending in .csv or .parquet.")]
LabelDelay = Annotated[str | None, typer.Option(help="How long labels take to arrive, such as 7d.")]

# Without markup, users' text is shown as it is.
stdout = Console(markup=False, highlight=False, emoji=False)
stderr = Console(markup=False, highlight=False, emoji=False, stderr=True)


@contextmanager
def progress(description: str, total: int) -> Iterator[Callable[[int], None]]:
    """Shows a progress bar on a terminal, and yields the function that advances it."""
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=stderr, transient=True, disable=not stderr.is_terminal) as bar:
        task = bar.add_task(description, total=total)
        yield lambda rows: bar.advance(task, rows)


def stop_on_signal() -> Event:
    """Returns an event that Ctrl-C or SIGTERM sets."""
    stop = Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    return stop


def show(result: Mapping[str, Any], as_json: bool, plain: str | None = None) -> None:
    """Prints a result as one line of JSON, or else the `plain` text, or else its values and tables."""
    if as_json:
        import msgspec

        plain = msgspec.json.encode(result).decode()
    if plain is not None:
        print(plain, flush=True)
        return
    values, tables = [], []
    for name, value in result.items():
        if isinstance(value, Mapping) and any(isinstance(row, Mapping) for row in value.values()):
            tables.append([{name: key, **row} for key, row in value.items()])
        elif isinstance(value, list) and value and not isinstance(value[0], str | float | int):
            tables.append(value)
        elif value not in ([], {}):
            values.append((name.replace("_", " "), format_value(value)))
    stdout.print(labelled(values))
    for rows in tables:
        stdout.print("", table(rows, stdout.width))

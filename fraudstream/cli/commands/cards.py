"""Commands about card numbers."""

import sys
from typing import Annotated

import typer

from fraudstream.cli.context import card_tokens, connect, load_settings
from fraudstream.cli.terminal import AsJson, show, stderr
from fraudstream_schemas.errors import BadSetting

app = typer.Typer()


@app.command()
def token(
    words: Annotated[
        list[str] | None, typer.Argument(metavar="[NUMBER]", help="By default, one a line from standard input.")
    ] = None,
    transaction_id: Annotated[
        bool, typer.Option("--transaction-id", help="It is a transaction's id that holds its card's number.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Print the token that stands for a card number."""
    import pyarrow as pa

    settings, number = load_settings(), " ".join(words) if words else None
    tokens = card_tokens(settings)
    if not tokens.enabled:
        raise BadSetting("cards.tokenise is false, so card ids are kept as they come")
    had_key = tokens.fingerprint()
    lines = sys.stdin.buffer.read().splitlines() if number is None else [number.encode(errors="replace")]
    given = pa.array([line.decode("utf-8-sig", "replace").strip() for line in lines], pa.string())
    found = (tokens.label_ids(given) if transaction_id else tokens.cards(given)).to_pylist()
    for line, (before, after) in enumerate(zip(given.to_pylist(), found, strict=True), 1):
        if before == after:
            raise BadSetting(
                f"{f'Line {line}' if number is None else 'That'} is not a card number, so it has no token. "
                "A number has 12 to 19 digits, and a valid check digit."
            )
    if found and not had_key:
        stderr.print(f"Made the card key {tokens.key.path}. A detector with another key gives other tokens.")
    for each in found:
        show({"token": each}, as_json, each)


@app.command()
def adopt_key(as_json: AsJson = False) -> None:
    """Make the card key in these settings the detector's, in place of another. Stop every role first.

    Every card gets a new token: its windows are rebuilt from the log, and rules and lists must name it again. They
    must also name other entities' values again, such as e-mail addresses.
    """
    from fraudstream.run.migrations import adopt_key

    show(adopt_key(connect()), as_json)

"""Commands that inspect or repair a running detector."""

from collections import Counter, deque
from pathlib import Path
from typing import Annotated

import typer

from fraudstream.cli.context import connect, load_settings
from fraudstream.cli.file_options import ReadsFiles, read_stream
from fraudstream.cli.terminal import AsJson, progress, show
from fraudstream_schemas.time import wall_clock_ms

app = typer.Typer()
letters = typer.Typer(help="List the records that got no decision, or send them again.", no_args_is_help=True)
app.add_typer(letters, name="dead-letters")

Cause = Annotated[str | None, typer.Option(help="Only those of this cause, such as future_time.")]

_SHOWN_PAYMENTS = 20


@app.command()
def status(
    seconds: Annotated[float, typer.Option(min=0, max=3600, help="How long to measure the rates.")] = 2,
    as_json: AsJson = False,
) -> None:
    """Show each role's lag and rate, the live model, the last drift report and the dead letters."""
    from fraudstream.operations import status

    show(status.status(connect(), seconds), as_json)


@app.command()
def explain(transaction_id: Annotated[str, typer.Argument(metavar="ID")], as_json: AsJson = False) -> None:
    """Show a past decision with its features, reasons and history, and recompute it."""
    import msgspec

    from fraudstream.operations import explain

    result = msgspec.to_builtins(explain.explain(connect(), transaction_id))
    if not as_json:
        payments = result.pop("earlier_payments")
        columns = ("transaction_id", "event_time", "amount", "merchant_id")
        result["earlier_payments"] = len(payments)
        result["latest"] = [{name: each.get(name) for name in columns} for each in payments[-_SHOWN_PAYMENTS:]]
        entities = result.pop("entities")
        result["entities"] = [
            {"entity": name, "value": each["value"], "payments": each["payment_count"], "frauds": each["fraud_count"]}
            for name, each in entities.items()
        ]
        result["latest_of_entities"] = [
            {"entity": name, "listed_as": role, **{column: payment.get(column) for column in (*columns[:3], "card_id")}}
            for name, each in entities.items()
            for role, listed in (("earlier", each["earlier_payments"]), ("fraud", each["frauds"]))
            for payment in listed[-_SHOWN_PAYMENTS:]
        ]
        result["nearest_cases"] = [
            {
                "nearest_past_case": case["transaction_id"],
                "date": case["event_time"][:10],
                "amount": case["amount"],
                "outcome": "fraud" if case["is_fraud"] else "genuine",
                "distance": case["distance"],
                "same": ", ".join(case["shared"]),
            }
            for case in result["nearest_cases"]
        ]
        result["attributes"] = result["transaction"].pop("attributes", {}) | result["transaction"].pop("texts", {})
        result["differences"] = [{"differs": name, **values} for name, values in result["differences"].items()]
    show(result, as_json)


@app.command(cls=ReadsFiles)
def warm(
    file: Annotated[Path | None, typer.Argument(help="Past transactions. By default, the archive's.")] = None,
    as_json: AsJson = False,
) -> None:
    """Fill the windows with what came before the transactions topic begins, without writing to it."""
    from fraudstream.operations import warm

    settings, stream = load_settings(), read_stream(file, use_labels=False) if file else None
    batches = stream.batches() if stream else warm.archived_days(settings)
    kafka = connect(settings, make_topics=True)
    if stream:
        warm.require_fit_to_send(kafka, stream, windows_only=True)
    with progress("Warming", len(stream or ())) as advance:
        result = warm.warm(kafka, batches, advance)
    show(result, as_json)


@app.command()
def restore_offsets(
    from_start: Annotated[bool, typer.Option("--from-start", help="Handle every retained record again.")] = False,
    as_json: AsJson = False,
) -> None:
    """Restore expired consumer offsets, so that each role resumes after its last output."""
    from fraudstream.operations.offsets import restore_offsets

    rows = [
        {"role": role, "partition": partition, "offset": offset}
        for role, offsets in restore_offsets(connect(), from_start).items()
        for partition, offset in offsets.items()
    ]
    show({"restored": len(rows), "offsets": rows}, as_json)


@letters.command("list")
def list_letters(
    cause: Cause = None,
    limit: Annotated[int, typer.Option(min=0, help="How many of the newest to show.")] = 20,
    as_json: AsJson = False,
) -> None:
    """Count the dead letters by cause, and show the newest."""
    from fraudstream.operations.dead_letters import dead_letters, describe
    from fraudstream_schemas.events import DeadLetter

    causes, newest = Counter[str](), deque[tuple[str, DeadLetter]](maxlen=limit)
    for name, letter in dead_letters(connect(), cause):
        causes[letter.cause] += 1
        newest.append((name, letter))
    show({"total": causes.total(), "causes": dict(causes), "letters": [describe(*each) for each in newest]}, as_json)


@letters.command()
def resend(
    names: Annotated[list[str] | None, typer.Argument(help="As `list` shows them, such as 0:12.")] = None,
    cause: Cause = None,
    fixed: Annotated[Path | None, typer.Option(help="A file with the mended record, for one dead letter.")] = None,
    as_json: AsJson = False,
) -> None:
    """Send dead letters to their topic again. Those that still cannot be read are named and left."""
    from fraudstream.operations.dead_letters import resend

    show(resend(connect(), names or [], cause, fixed.read_bytes().strip() if fixed else None, wall_clock_ms()), as_json)

"""Commands for connecting to a bank's servers: doctor and acls."""

from dataclasses import asdict
from typing import Annotated

import typer
from rich.table import Column, Table
from rich.text import Text

from fraudstream.cli.context import connect, load_settings
from fraudstream.cli.terminal import AsJson, show, stdout
from fraudstream.operations.printable import printable

app = typer.Typer()

_STYLES = {"ok": "green", "warning": "yellow", "fault": "bold red"}


@app.command()
def doctor(
    sample: Annotated[int, typer.Option(min=1, max=100_000, help="About how many recent records to read.")] = 2_000,
    as_json: AsJson = False,
) -> None:
    """Check the servers, topics and newest records, and say how to mend each finding. It writes nothing."""
    from fraudstream.operations.doctor.examination import examine

    findings = examine(connect(), sample)
    faults, warnings = (sum(each.level == level for each in findings) for level in ("fault", "warning"))
    if as_json:
        show({"faults": faults, "warnings": warnings, "findings": list(map(asdict, findings))}, as_json)
    else:
        table = Table.grid("", "", Column(overflow="fold"), padding=(0, 2))
        for each in findings:
            advice = Text(f"\nMend: {printable(each.mend)}", "bold") if each.mend else ""
            level = Text(each.level, _STYLES[each.level])
            table.add_row(level, each.check, Text.assemble(printable(each.detail), advice))
        stdout.print(table, f"\n{faults} fault(s) and {warnings} warning(s).")
    raise typer.Exit(1 if faults else 0)


@app.command()
def acls(
    principal: Annotated[str, typer.Argument(help="The detector's user, as Kafka names it.")] = "User:fraudstream",
    as_json: AsJson = False,
) -> None:
    """Print a script that grants the least ACLs for these settings. It needs no servers."""
    from fraudstream_core.kafka.acls import acl_script, grants

    needed = grants(load_settings())
    result = {"acls": [each._asdict() | {"pattern": each.pattern} for each in needed]}
    show(result, as_json, acl_script(needed, principal))

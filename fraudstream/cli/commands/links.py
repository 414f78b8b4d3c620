"""The links command."""

from typing import Annotated

import typer

from fraudstream.cli.context import card_tokens, load_settings
from fraudstream.cli.file_options import ReadsFiles, read_stream
from fraudstream.cli.outputs import require_safe_outputs
from fraudstream.cli.terminal import AsJson, File, Out, show
from fraudstream_schemas.errors import BadFile

app = typer.Typer()

_SHOWN_MERCHANTS = 20


@app.command(cls=ReadsFiles)
def links(
    file: File,
    out: Out,
    min_cards: Annotated[int, typer.Option(min=2, help="The fewest cards that make a group.")] = 3,
    max_cards: Annotated[
        int, typer.Option(min=3, max=500, help="A merchant or device with more cards than this is public.")
    ] = 100,
    as_json: AsJson = False,
) -> None:
    """Find cards that act together, and merchants that defrauded cards had in common beforehand."""
    from fraudstream.investigation.links.common_points import common_points
    from fraudstream.investigation.links.groups import MEMBERS, find_groups
    from fraudstream.investigation.links.payments import Payments
    from fraudstream.offline.output import open_writer

    settings = load_settings()
    require_safe_outputs({"--out": out}, [file], settings)
    with open_writer(out, MEMBERS) as writer:
        stream = read_stream(file)
        payments = Payments.of(stream.batches(), card_tokens(settings))
        if not len(payments):
            raise BadFile(
                f"{file.name} has no card_id, so there are no cards to link. Say which with --column card_id=NAME."
            )
        members = find_groups(payments, min_cards, max_cards).members
        writer.write_batch(members)
    merchants = common_points(payments)
    result = {
        "transactions": len(payments),
        "set_aside": len(stream) + stream.skipped.count - len(payments),
        "cards": payments.card_count,
        "groups": len(members["group"].unique()),
        "grouped_cards": len(members),
        "out": str(out),
        "merchants_in_common": len(merchants) if stream.labelled else None,
        "merchants": merchants if as_json else merchants[:_SHOWN_MERCHANTS],
    }
    show(result, as_json)

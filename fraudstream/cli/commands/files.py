"""Commands that work on a file: train, features, score and links."""

from pathlib import Path
from typing import Annotated

import typer

from fraudstream.cli.audit import audit_trail
from fraudstream.cli.context import card_tokens, connect, data_dir, load_settings
from fraudstream.cli.file_options import ReadsFiles, read_stream
from fraudstream.cli.model_options import (
    Cascade,
    Discover,
    Entities,
    Exclude,
    Grids,
    Imbalance,
    ModelName,
    Rfecv,
    entity_flags,
    training_flags,
)
from fraudstream.cli.outputs import require_safe_outputs
from fraudstream.cli.terminal import AsJson, File, LabelDelay, Out, progress, show
from fraudstream_schemas.errors import BadFile
from fraudstream_schemas.time import to_datetime, wall_clock_ms

app = typer.Typer()

_SHOWN_MERCHANTS = 20


@app.command(cls=ReadsFiles)
def train(
    file: File,
    promote: Annotated[bool, typer.Option("--promote", help="Make it live, and seed the archive.")] = False,
    model: ModelName = None,
    imbalance: Imbalance = None,
    rfecv: Rfecv = None,
    grids: Grids = None,
    cascade: Cascade = None,
    entity: Entities = None,
    exclude: Exclude = None,
    discover: Discover = None,
    label_delay: LabelDelay = None,
    as_json: AsJson = False,
) -> None:
    """Train a model on a labelled file, and save its bundle."""
    from fraudstream.evaluation.inspection import training_notes
    from fraudstream.offline.entity_choices import training_settings
    from fraudstream.offline.files import train_file
    from fraudstream_core.pan.key_check import checked_tokens
    from fraudstream_core.pan.masking import masked
    from fraudstream_retrainer.deployment.manual import promote as make_live
    from fraudstream_retrainer.deployment.registry import ModelRecord

    training = training_flags(model=model, imbalance=imbalance, rfecv=rfecv, grids=grids, cascade=cascade)
    training |= training_flags(exclude=exclude, discover=discover)
    settings = load_settings(label_delay=label_delay, training=training, entities=entity_flags(entity))
    settings = training_settings(stream := read_stream(file), settings)
    kafka, home = connect(settings, make_topics=promote), data_dir(settings)
    if promote:
        checked_tokens(kafka).check_key()
    with home.staging_folder() as folder, progress("Training", len(stream)) as advance:
        trained = train_file(stream, settings, folder, wall_clock_ms(), advance, keep=promote)
        version, manifest = trained.bundle.version, trained.bundle.manifest
        home.registry.save(trained.bundle, trained.merchant_risk)
        kind = "" if settings.training.is_default else f" --model {manifest.training.method}"
        origin = version, manifest.training.as_of, f"train {file.name}{kind}"
        home.registry.register(ModelRecord(*origin, promoted=False, why="trained without --promote"))
        if promote:
            with audit_trail(settings) as record:
                make_live(kafka, home.registry, version, f"promoted by hand at {to_datetime(wall_clock_ms())}")
                record("promoted a model", f"{version}, trained on {masked(file.name)}")
            home.registry.register(ModelRecord(*origin, promoted=True, why="promoted by hand"))
            home.submit_import(folder)
    result = {
        "model": version,
        "method": manifest.training.method,
        "bundle": str(home.registry.folder / version),
        "promoted": promote,
        "rows": manifest.training.rows,
        "frauds": manifest.training.frauds,
        "validation_average_precision": manifest.training.validation["average_precision"],
        "review_threshold": manifest.thresholds.review,
        "decline_threshold": manifest.thresholds.decline,
        "notes": training_notes(manifest.training.params),
    }
    show(result | trained.choices(), as_json)


@app.command(cls=ReadsFiles)
def features(
    file: File,
    out: Out,
    entity: Entities = None,
    model: Annotated[str | None, typer.Option(help="A version, instead of the live or newest model.")] = None,
    label_delay: LabelDelay = None,
    as_json: AsJson = False,
) -> None:
    """Write every feature of each transaction, with a model's if there is one. Needs no servers."""
    from fraudstream.offline.entity_choices import feature_settings
    from fraudstream.offline.files import chosen_version, compute_features, feature_schema
    from fraudstream.offline.output import open_writer

    settings = load_settings(label_delay=label_delay, entities=(entities := entity_flags(entity)))
    require_safe_outputs({"--out": out}, [file], settings)
    stream, rows = read_stream(file), 0
    version = chosen_version(registry := data_dir(settings).registry, model)
    settings = feature_settings(stream, settings, entities or (), registry.bundle(version) if version else None)
    tokens = card_tokens(settings)
    as_sent = tokens.encrypted_by_chance(batch["transaction_id"] for batch in stream.batches())
    with open_writer(out, feature_schema(settings)) as writer, progress("Features", len(stream)) as advance:
        for batch in compute_features(stream, settings, advance):
            writer.write_batch(batch.set_column(0, batch.field(0), tokens.decrypt_ids(batch[0])) if as_sent else batch)
            rows += len(batch)
    show({"transactions": rows, "set_aside": len(stream) + stream.skipped.count - rows, "out": str(out)}, as_json)


@app.command(cls=ReadsFiles)
def score(
    file: File,
    out: Out,
    history: Annotated[Path | None, typer.Option(help="Earlier transactions, to warm the windows.")] = None,
    model: Annotated[str | None, typer.Option(help="A version, instead of the live or newest model.")] = None,
    as_json: AsJson = False,
) -> None:
    """Write a score, a decision and reasons for each transaction. Needs no servers."""
    from fraudstream.offline.files import load_model, score_stream, scoring_path
    from fraudstream.offline.output import DECISIONS, decision_rows, open_writer

    settings = load_settings()
    require_safe_outputs({"--out": out}, [file, history], settings)
    stream = read_stream(file, use_labels=False)
    chosen, records = load_model(data_dir(settings).registry, model)
    path = scoring_path(settings, chosen, records)
    earlier = read_stream(history, use_labels=False) if history else None
    rows, alerts, tokens = 0, 0, card_tokens(settings)
    with open_writer(out, DECISIONS) as writer, progress("Scoring", len(stream)) as advance:
        for scored in score_stream(stream, path, advance, earlier):
            writer.write_batch(decision_rows(scored, tokens))
            rows, alerts = rows + len(scored.rows.batch), alerts + len(scored.reasons)
    set_aside = len(stream) + stream.skipped.count - rows
    result = {"model": chosen.version, "transactions": rows, "alerts": alerts, "set_aside": set_aside, "out": str(out)}
    show(result, as_json)


@app.command(cls=ReadsFiles)
def links(
    file: File,
    out: Out,
    min_cards: Annotated[int, typer.Option(min=2, help="The fewest cards that make a group.")] = 3,
    max_cards: Annotated[
        int, typer.Option(min=3, max=500, help="A merchant, device or other key with more cards is public.")
    ] = 100,
    entity: Entities = None,
    as_json: AsJson = False,
) -> None:
    """Find cards that act together, and merchants that defrauded cards had in common beforehand."""
    from fraudstream.investigation.known_features import known_features
    from fraudstream.investigation.links.common_points import common_points
    from fraudstream.investigation.links.groups import MEMBERS, find_groups
    from fraudstream.investigation.links.payments import Payments
    from fraudstream.offline.entity_choices import entity_fields
    from fraudstream.offline.output import open_writer

    settings = load_settings(entities=(flagged := entity_flags(entity)))
    require_safe_outputs({"--out": out}, [file], settings)
    with open_writer(out, MEMBERS) as writer:
        stream = read_stream(file)
        settings = settings.model_copy(update={"entities": settings.entities | entity_fields(stream, flagged or {})})
        payments = Payments.of(stream.batches(), card_tokens(settings), known_features(settings).entities)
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

"""Says what is read from a sample of transactions besides the usual fields, and what is not. No value is quoted."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice

import pyarrow as pa
import pyarrow.compute as pc

from fraudstream.operations.doctor.findings import Finding, ok, warning
from fraudstream.operations.printable import printable
from fraudstream_core.mapping.config import CHOICES
from fraudstream_core.mapping.kinds import is_response_code
from fraudstream_core.mapping.layouts import ALIASES, is_alias
from fraudstream_core.pan.card_secrets import may_be_card_secret
from fraudstream_core.pan.masking import masked
from fraudstream_core.serde.flattening import is_wrapped
from fraudstream_schemas.codecs.json import decode_objects
from fraudstream_schemas.columns import TRANSACTIONS, map_entries, text_attribute

_MAX_NAMED = 12


def text_attributes(batch: pa.RecordBatch) -> Iterator[Finding]:
    if names := _names(batch, "texts"):
        detail = f"These are text, and are kept as they come in alerts and the archive: {_listed(names)}."
        yield ok("attributes", detail)


def unread_fields(values: Sequence[bytes | None]) -> Iterator[Finding]:
    """Warns of the fields that records without a mapping have besides ours."""
    records = (record for record in decode_objects(values)[0] if not is_wrapped(record))
    names = [name for name in dict.fromkeys(chain.from_iterable(records)) if name not in TRANSACTIONS.names]
    if unread := [name for name in names if not may_be_card_secret(name)]:
        mend = "If a model or a rule should see them, send them under `attributes`, or describe the topic in [mapping]."
        yield warning("attributes", f"These fields are not read: {_listed(unread)}.", mend)


def kinds_and_outcomes(batch: pa.RecordBatch) -> Iterator[Finding]:
    names = [*_names(batch, "texts"), *_names(batch, "attributes")]
    for field in CHOICES:
        if not (counts := Counter(batch[field].drop_null().to_pylist())):
            continue
        yield ok(
            "kinds", f"By {field}: " + ", ".join(f"{count:,} {word}" for word, count in counts.most_common()) + "."
        )
        source = next((name for name in names if is_alias(name, ALIASES[field])), None)
        if source and (blank := pc.and_(text_attribute(batch, source).is_valid(), batch[field].is_null()).true_count):
            detail = f"{blank:,} of {len(batch):,} payments have a value of {_listed([source])} that gives no {field}."
            mend = f'Say what each means in [mapping] values, or if it is no {field} set {field} = "" in its columns.'
            yield warning("kinds", detail, mend)
    if batch["outcome"].null_count == len(batch) and (codes := list(filter(is_response_code, names))):
        detail = f"No payment has an outcome, so any that {_listed(codes[:1])} declines count as spending."
        yield warning("kinds", detail, "If it is the issuer's answer, name it as outcome in [mapping] columns.")
    if unnamed := pc.and_(pc.equal(batch["kind"], "reversal"), batch["original_id"].is_null()).true_count:
        detail = f"{unnamed:,} reversals do not name the payment that they reverse."
        yield warning("kinds", detail, "Send its id as original_id, or name that field in [mapping] columns.")


def _names(batch: pa.RecordBatch, column: str) -> list[str]:
    return map_entries(batch[column])[1].unique().to_pylist()


def _listed(names: Iterable[str]) -> str:
    shown = [printable(masked(name))[:40] for name in islice(names, _MAX_NAMED + 1)]
    return ", ".join(shown[:_MAX_NAMED]) + " and more" * (len(shown) > _MAX_NAMED)

"""Reads the columns that pages show of a payment from the archive's files."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from fraudstream_aggregator.features.entities import BUILT_IN, Entity
from fraudstream_schemas.columns import TRANSACTIONS, batch_with_nulls

# A payment is looked up by its id as an entity is by its value.
PAYMENT = Entity(("transaction_id",))
_IDS = (PAYMENT, *BUILT_IN.values())
_DECISION = pa.schema({"score": pa.float64(), "decision": pa.string(), "decided_by": pa.string()})
_ROW = pa.unify_schemas([TRANSACTIONS, _DECISION])
_SHOWN = ("event_time", "amount", "currency", "country", "kind", "outcome", *_DECISION.names)


def column_of(entity: Entity) -> str:
    """Returns the name of the column that holds the entity's values."""
    return entity.fields[0] if entity in _IDS else f"entity:{'+'.join(entity.fields)}"


def shown_schema(entities: Collection[Entity]) -> pa.Schema:
    return pa.schema([*map(_ROW.field, _SHOWN), *((column_of(entity), pa.string()) for entity in entities)])


def shown_columns(columns: Mapping[str, pa.Array], entities: Collection[Entity]) -> pa.Table:
    """Returns what pages show of payments, with each entity's values. A column that is not given is missing."""
    rows = batch_with_nulls(_ROW, columns)
    values = [rows["transaction_id"] if entity == PAYMENT else entity.values(rows) for entity in entities]
    return pa.table([*(rows[name] for name in _SHOWN), *values], shown_schema(entities))


def from_records(records: list[dict[str, object]], entities: Collection[Entity]) -> pa.Table:
    """Does what `shown_columns` does for payments that are dictionaries."""
    return shown_columns(
        {each.name: pa.array([r.get(each.name) for r in records], each.type) for each in _ROW}, entities
    )


def read_file(path: Path, entities: Collection[Entity]) -> Iterator[pa.Table]:
    wanted = {*_SHOWN, *(field for entity in entities for field in entity.fields)}
    if set(entities).difference(_IDS):
        wanted |= {"attributes", "texts"}
    with pq.ParquetFile(path) as file:
        names = [name for name in _ROW.names if name in wanted and name in file.schema_arrow.names]
        for rows in file.iter_batches(columns=names, use_threads=False):
            yield shown_columns({name: rows[name] for name in names}, entities)


def read_if_it_may_have(path: Path, entity: Entity, value: str, entities: Collection[Entity]) -> Iterable[pa.Table]:
    """Reads the file, unless the value is an id that its column shows not to be there."""
    if entity in _IDS:
        with pq.ParquetFile(path) as file:
            if pc.index(file.read([column_of(entity)])[0], value).as_py() < 0:
                return ()
    return read_file(path, entities)


def newest_first(payments: pa.Table) -> pa.Table:
    """Sorts payments, and keeps the first row of a payment that is there twice."""
    rows = payments.sort_by([("event_time", "descending"), ("transaction_id", "descending")])
    ids = rows["transaction_id"].combine_chunks()
    return rows.take(pc.index_in(ids.unique(), ids))

"""The record headers that fraudstream reads. Its own each hold a decimal number."""

from fraudstream_core.kafka.records import InputBatch, Record

# On a transaction or a batch of features: read the control topic to this offset first.
CONTROL = "fraudstream-control"
# On a batch: its partition of the transactions topic, and how far that has been processed.
SOURCE, SOURCE_OFFSET = "fraudstream-source", "fraudstream-source-offset"
# On a batch of features: 1 if it has its decisions, so that it is for the retrainer and not for a scorer.
SCORED = "fraudstream-scored"
# On the events that moved cards have brought: the first offset that needed them, and the format of card state.
MOVED, FORMAT = "fraudstream-moved", "fraudstream-format"
# Some Schema Registry serializers put the schema's id here, and not before the value.
SCHEMA_ID = "__value_schema_id"

READ = frozenset({CONTROL, SOURCE, SOURCE_OFFSET, SCORED, MOVED, FORMAT, SCHEMA_ID})


def numbers(record: Record) -> dict[str, int]:
    """The record's headers that hold a number."""
    return {name: number for name, value in record.headers.items() if (number := _number(value)) is not None}


def highest(batch: InputBatch, name: str) -> int:
    """The highest number that any record has in this header, or 0."""
    values = batch.headers[name].unique().to_pylist() if name in batch.headers else ()
    return max((_number(value) or 0 for value in values), default=0)


def _number(value: bytes | None) -> int | None:
    return int(value) if value and value.isdigit() and len(value) < 19 else None

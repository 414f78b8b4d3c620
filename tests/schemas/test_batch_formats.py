"""The batches on our own topics outlast the release that wrote them."""

import pyarrow as pa
import pytest

from fraudstream_schemas.codecs.arrow import (
    BATCH_FORMAT,
    BATCH_FORMAT_KEY,
    FIELDS_BY_FORMAT,
    InvalidBatch,
    arrow_messages,
    from_arrow,
    read_batch,
    to_arrow,
)
from fraudstream_schemas.columns import TRANSACTIONS, with_columns
from fraudstream_schemas.errors import NewerFormat
from tests.support.rows import batch_of, payment

FEATURES = with_columns(batch_of([payment("a")]), {"card_count_1h": pa.array([3.0])})


def stamped(version, batch=FEATURES):
    return to_arrow(batch.replace_schema_metadata({BATCH_FORMAT_KEY: version}))


def test_a_new_field_needs_a_new_format():
    assert FIELDS_BY_FORMAT[BATCH_FORMAT] == tuple(TRANSACTIONS.names)


def test_a_batch_carries_its_format_only_on_the_topic():
    (message,) = arrow_messages(FEATURES)
    assert from_arrow(message).schema.metadata == {BATCH_FORMAT_KEY: b"%d" % BATCH_FORMAT}
    assert read_batch(message).equals(FEATURES, check_metadata=True)


@pytest.mark.parametrize("metadata", [None, {BATCH_FORMAT_KEY: "1"}])
def test_format_1_is_read_with_nulls_for_the_later_fields(metadata):
    old = FEATURES.select([*FIELDS_BY_FORMAT[1], "card_count_1h"])
    assert read_batch(to_arrow(old.replace_schema_metadata(metadata))).equals(FEATURES)


def test_a_later_format_is_refused_by_name_whatever_its_columns():
    with pytest.raises(NewerFormat, match="A batch of features has format version 99"):
        read_batch(stamped("99", pa.record_batch({"other": [1]})))


@pytest.mark.parametrize("value", [stamped("x"), stamped("1", FEATURES.drop_columns("lat"))])
def test_a_batch_that_is_not_of_its_format_is_no_batch(value):
    with pytest.raises(InvalidBatch):
        read_batch(value)

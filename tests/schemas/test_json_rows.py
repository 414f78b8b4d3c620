import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from fraudstream_schemas.codecs.json import encode, to_structs
from fraudstream_schemas.codecs.json_rows import FEWEST_ROWS, encode_rows
from fraudstream_schemas.columns import TIME
from fraudstream_schemas.events import Decision
from fraudstream_schemas.limits import LAST_TIME_MS

TEXTS = pa.string(), st.text() | st.text('ab,"\\\n\x7f é') | st.text("abc-1,")
OTHERS = {
    "event_time": (TIME, st.integers(0, LAST_TIME_MS)),
    "score": (pa.float64(), st.floats()),
    "partial_history": (pa.bool_(), st.booleans()),
    "rules": (pa.int64(), st.integers(-(2**63), 2**63 - 1)),
}


@st.composite
def decisions(draw):
    """Each column repeats a few values, so that it may be constant, null or mixed. The batch is a slice."""
    columns, skipped = {}, draw(st.integers(0, 9))
    for name in Decision.__struct_fields__:
        kind, values = OTHERS.get(name, TEXTS)
        few = draw(st.lists(st.none() | values, min_size=1, max_size=3))
        columns[name] = pa.array([draw(values)] * skipped + (few * FEWEST_ROWS)[:FEWEST_ROWS], kind)
    return pa.record_batch(columns).slice(skipped)


@given(decisions())
def test_columns_encode_to_the_same_bytes_as_events_do(batch):
    assert encode_rows(Decision, batch).to_pylist() == encode(to_structs(Decision, batch))


def test_rows_that_are_all_alike_are_each_encoded():
    batch = pa.record_batch({name: pa.nulls(FEWEST_ROWS, pa.string()) for name in Decision.__struct_fields__})
    assert encode_rows(Decision, batch).to_pylist() == encode(to_structs(Decision, batch))

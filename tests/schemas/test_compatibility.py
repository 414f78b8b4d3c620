"""`schemas/released` holds the contracts that users rely on. `make release-schemas` replaces it."""

from datetime import datetime
from pathlib import Path
from typing import Annotated

import msgspec
import pytest

from fraudstream_schemas.contracts.__main__ import contracts
from fraudstream_schemas.contracts.fields import EVENTS
from fraudstream_schemas.events import Decision, Label
from tests.support.compatibility import breaks

RELEASED = Path(__file__).parents[2] / "schemas" / "released"
ID, FRAUD, TIME, SOURCE = ((each.name, each.type, each.default) for each in msgspec.structs.fields(Label))
EVERY_FORMAT = {"json", "avro", "protobuf"}


def written(folder, **changed):
    for name, text in contracts(EVENTS | changed).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def test_the_events_are_compatible_with_the_released_contracts(tmp_path):
    assert breaks(RELEASED, written(tmp_path)) == []


@pytest.mark.parametrize(
    ("fields", "broken"),
    [
        pytest.param([ID, FRAUD, TIME, SOURCE, ("note", str | None, None)], set(), id="an optional field added"),
        pytest.param([ID, FRAUD, TIME, SOURCE, ("note", str)], {"json", "avro"}, id="a required field added"),
        pytest.param([ID, FRAUD, SOURCE], EVERY_FORMAT, id="a field removed"),
        pytest.param([ID, FRAUD, ("at", datetime), SOURCE], EVERY_FORMAT, id="a field renamed"),
        pytest.param([ID, ("is_fraud", str), TIME, SOURCE], EVERY_FORMAT, id="a type changed"),
        pytest.param([FRAUD, ID, TIME, SOURCE], {"protobuf"}, id="two fields swapped"),
        pytest.param(
            [("transaction_id", Annotated[str, msgspec.Meta(max_length=8)]), FRAUD, TIME, SOURCE],
            {"json"},
            id="a limit tightened",
        ),
    ],
)
def test_a_change_is_refused_in_each_format_that_it_breaks(tmp_path, fields, broken):
    released = written(tmp_path / "released")
    changed = written(tmp_path / "changed", label=msgspec.defstruct("Label", fields, kw_only=True))
    assert {name for name, _ in breaks(released, changed)} == broken


def test_a_field_added_to_the_decision_renumbers_nothing_in_the_alert(tmp_path):
    fields = [(each.name, each.type, each.default) for each in msgspec.structs.fields(EVENTS["alert"])]
    shared = len(Decision.__struct_fields__)
    decision = msgspec.defstruct("Decision", [*fields[:shared], ("note", str | None, None)], kw_only=True)
    alert = msgspec.defstruct("Alert", fields[shared:], bases=(decision,), kw_only=True)
    assert breaks(written(tmp_path / "released"), written(tmp_path / "changed", decision=decision, alert=alert)) == []

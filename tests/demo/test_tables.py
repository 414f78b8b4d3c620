"""Results as people read them, in a terminal of 80 columns."""

import io

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len
from rich.console import Console

from fraudstream.cli.tables import table

MODEL = {"version": "20250405-27f62cd6", "trained_at": "2025-04-06T00:00:00Z", "trigger": "monthly", "promoted": True}
WHY = "caught 105 of 129 held-out frauds, and 20250306-8d5f9012 caught 95"


def lines_of(rows, width=80):
    console = Console(file=io.StringIO(), width=width, markup=False)
    console.print(table(rows, width))
    return [line.rstrip() for line in console.file.getvalue().splitlines()]


def test_a_column_that_does_not_fit_goes_below_its_row():
    assert lines_of([MODEL | {"why": WHY}]) == [
        "version            trained at  trigger  promoted",
        "20250405-27f62cd6  2025-04-06  monthly  yes",
        f"  why  {WHY}",
    ]
    assert len(lines_of([MODEL | {"why": WHY}], width=120)) == 2


def test_headings_wrap_before_a_column_moves():
    assert lines_of([{"name": "a", "average_precision": 0.5, "frauds_caught": 1_200}], width=24) == [
        "name  average    frauds",
        "      precision  caught",
        "a     0.5        1,200",
    ]


@pytest.mark.parametrize("key", ["name", "\x1b[2J"])
def test_a_cell_cannot_control_the_terminal(key):
    assert "\x1b" not in "".join(lines_of([{"card": "\x1b[2J", "attributes": {key: "\x1b[2J"}}]))


@given(st.lists(st.text("xy漢 ", max_size=120), min_size=1, max_size=12))
def test_any_row_fits_and_loses_nothing(cells):
    lines = lines_of([{f"column_{index}": cell for index, cell in enumerate(cells)}])
    assert max(map(cell_len, lines)) <= 80
    assert all("".join(lines).count(letter) == "".join(cells).count(letter) for letter in "xy漢")

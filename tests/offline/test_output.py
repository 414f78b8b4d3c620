import csv

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fraudstream.offline.output import open_writer
from fraudstream_schemas.errors import BadFile
from fraudstream_scorer.explain.wording import describer

FORMULAS = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\uff1d1"]


def written(path, texts, kind=None, name="id"):
    batch = pa.record_batch({name: pa.array(texts, kind), "number": [-1.5] * len(texts)})
    with open_writer(path, batch.schema) as writer:
        writer.write_batch(batch)
    return path


def cells(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


@pytest.mark.parametrize("kind", [pa.string(), pa.large_string(), pa.dictionary(pa.int32(), pa.string())])
def test_text_and_headers_cannot_run_as_formulas(tmp_path, kind):
    rows = cells(written(tmp_path / "out.csv", FORMULAS, kind, "=name"))
    assert rows == [["'=name", "number"], *([f"'{text}", "-1.5"] for text in FORMULAS)]


def test_a_formula_cannot_hide_behind_another_separator(tmp_path):
    rows = cells(written(tmp_path / "out.csv", ["a;=1", "\t=1", "a\n@b"]))
    assert [row[0] for row in rows[1:]] == ["a;'=1", "\t'=1", "a\n'@b"]


def test_ordinary_ids_are_unchanged(tmp_path):
    ids = ["t-1", "007", "-12", "+4915", "a@b.example", "YWJj+w==", 'say "a, b"', "é"]
    assert [row[0] for row in cells(written(tmp_path / "out.CSV", [*ids, "=1"]))[1:-1]] == ids


def test_our_own_reasons_are_left_alone_and_an_attributes_name_is_not(tmp_path):
    signed = ("card_amount_deviation_30d", "card_amount_zscore_30d", "card_amount_ratio_30d", "amount")
    ours = ["; ".join([describer(name)(value)] * 2) for name in signed for value in (-2.5, 2.5)]
    attribute = f"{describer('amount')(1)}; {describer('attributes.=1+1')(3)}"
    rows = cells(written(tmp_path / "out.csv", [*ours, attribute]))
    assert [row[0] for row in rows[1:]] == [*ours, "an amount of 1.00;' =1+1 is 3"]


def test_parquet_keeps_every_text_as_it_is(tmp_path):
    assert pq.read_table(written(tmp_path / "out.parquet", FORMULAS))["id"].to_pylist() == FORMULAS


def test_a_failure_leaves_the_earlier_file_and_no_draft(tmp_path):
    path = written(tmp_path / "out.csv", ["old"])
    with pytest.raises(KeyboardInterrupt), open_writer(path, pa.schema([("id", pa.string())])):
        raise KeyboardInterrupt
    assert (cells(path)[1][0], list(tmp_path.iterdir())) == ("old", [path])


def test_another_ending_is_refused(tmp_path):
    with pytest.raises(BadFile, match=r"\.csv or \.parquet"):
        written(tmp_path / "out.xlsx", ["a"])

import numpy as np

from fraudstream_schemas.columns import text_attribute, unpack_attributes
from tests.support.rows import batch_of, payment


def test_an_attribute_matches_in_any_case_and_its_exact_spelling_wins():
    signals = [{"riskScore": 1}, {"risk_score": 2, "RISK SCORE": 9}, {"other": 3}, None]
    batch = batch_of([payment(number, attributes=each) for number, each in enumerate(signals)])
    np.testing.assert_array_equal(unpack_attributes(batch["attributes"], ["risk_score"]), [[1, 2, np.nan, np.nan]])


def test_an_attribute_is_read_as_text_by_its_folded_name_whether_it_came_as_text_or_as_a_number():
    given = [{"texts": {"Post-Code": "01234"}}, {"attributes": {"post_code": 12345678901234}}, {}]
    batch = batch_of(payment(at, **fields) for at, fields in enumerate([{}, *given, {"attributes": {"postcode": 1.5}}]))
    assert text_attribute(batch[1:], "postcode").to_pylist() == ["01234", "12345678901234", None, "1.5"]

"""On a topic, keys and times of several fields, zones and credits read as in a file, but nothing is inferred."""

import pytest

from tests.mapping.test_records import mapped


def payment(**fields):
    return {"id": "a", "time": "2026-03-02 12:00", "amount": 5} | fields


def test_a_key_and_a_time_may_be_made_of_several_fields():
    columns = {"card_id": "holder.id+card", "event_time": "year+month+day+hour"}
    whole = {"id": "a", "amount": 5, "holder": {"id": 7}, "card": 0, "year": 2026, "month": 3, "day": 2, "hour": 9}
    rows = mapped([whole, whole | {"holder": {}}, whole | {"card": "4.1E+15"}], columns=columns)
    assert rows.batch["card_id"].to_pylist() == ["7|0", None]
    assert rows.batch["event_time"][0].as_py().isoformat() == "2026-03-02T09:00:00+00:00"
    assert "lost digits" in rows.rejections[0].detail


def test_a_record_has_its_own_zone():
    rows = mapped([payment(tz="CET"), payment(), payment(tz="IST")], time_zone="Asia/Tokyo")
    assert [time.hour for time in rows.batch["event_time"].to_pylist()] == [11, 3]
    assert "names several zones" in rows.rejections[0].detail


@pytest.mark.parametrize("amount", ["AIJ1", "AMD1", "B88=", "12 PCS"])
def test_an_amount_in_base64_or_with_no_currency_is_refused(amount):
    rows = mapped([payment(amount=amount), payment(amount="USD 5")])
    assert (rows.batch["amount"].to_pylist(), "is not a number" in rows.rejections[0].detail) == ([5], True)


def test_credits_are_marked_as_in_a_file():
    records = [payment(dr_cr="C"), payment(amount="5.00 CR"), payment(amount=None, back=5), payment(amount=-5)]
    assert mapped(records, columns={"credit": "back"}).batch["amount"].to_pylist() == [-5] * 4
    negative_debit = [payment(amount=-5, dr_cr="D"), payment(amount=-5)]
    assert "mapping.spending is not set" in mapped(negative_debit).rejections[0].detail
    assert mapped(negative_debit, spending="negative").batch["amount"].to_pylist() == [5, 5]

"""Previews of rules that name what the archived rows were not given."""

import numpy as np
import pyarrow as pa
import pytest

from fraudstream.console.errors import RequestError
from fraudstream.console.rules import archived_features
from fraudstream.console.rules import preview as module
from fraudstream.console.rules.preview import preview
from fraudstream.settings import Settings
from fraudstream_core.pan.tokens import CardTokens
from fraudstream_retrainer.store.data_dir import DataDir
from fraudstream_schemas.columns import pack_texts, with_columns
from tests.support.histories import add_day, at, report


@pytest.fixture
def settings(tmp_path, monkeypatch):
    """Twelve days, of which the last three are previewed. Each day's first four payments have one e-mail address."""
    monkeypatch.setattr(module, "_MAX_DAYS", 3)
    settings = Settings(home=tmp_path, entities={"email": ["mail"], "phone": ["phone"]})
    history = DataDir(settings.home).history(settings.label_delay.ms, flushed=0)
    for day in range(12):
        mails = pa.array(["Ann@example.org" if row < 4 else f"{day}-{row}@example.org" for row in range(20)])
        add_day(history, day, 20, texts=pack_texts({"mail": mails}, 20))
    history.transactions.add(with_columns(history.rows(at(11)), {"email_count_3d": np.full(20, 99, np.float32)}))
    report(history, 0, [0], on_day=10)
    history.flush(1)
    return settings


@pytest.mark.parametrize(
    ("condition", "by_day"),
    [
        ("email == 'ann@example.org'", [4, 4, 4]),
        # The window reaches before the first day. What was recorded on the last day is kept.
        ("email_count_3d >= 11", [4, 4, 20]),
        ("card_count_2d == 1", [20, 20, 20]),
        ("email_fraud_count_30d > 0", [0, 0, 4]),
        # No day has outcomes before the first label has come.
        ("email_labelled_count_30d >= 12", [0, 0, 4]),
    ],
)
def test_a_feature_that_the_archive_lacks_is_computed(settings, condition, by_day):
    result = preview(settings, condition)
    assert list(result.by_day.values()) == by_day
    assert result.computed == [name for name in condition.split()[:1] if name != "email"]
    assert result.examples[0]["transaction_id"] == f"11-{by_day[-1] - 1}"
    assert CardTokens(settings.cards, settings.home).fingerprint() is None


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ("attributes.email == 'x'", "No recent payment has the attribute email. They have mail."),
        ("phone_count_1h > 1", "No recent payment has the attribute phone"),
        ("device_count_1h > 1", "cannot be previewed: no payment of .* has a device"),
        ("email_count_8d > 1", "cannot be previewed. The archive lacks email_count_8d"),
    ],
)
def test_a_preview_that_cannot_be_made_says_so_and_shows_no_zero(settings, monkeypatch, condition, message):
    monkeypatch.setattr(archived_features, "MAX_EARLIER_ROWS", 100)
    with pytest.raises(RequestError, match=message):
        preview(settings, condition)

"""The index of cards agrees with a dict."""

from copy import deepcopy

import numpy as np
import pyarrow as pa
from hypothesis import given, settings
from hypothesis import strategies as st

from fraudstream_aggregator.state import index
from fraudstream_aggregator.state.index import NO_CARD, CardIndex


def _agrees_with_a_dict(batches):
    cards, seen = CardIndex(), {}
    for batch in batches:
        expected = [seen.setdefault(card, len(seen)) if card else NO_CARD for card in batch]
        assert cards.slots(pa.array(["before", *batch], pa.string())[1:]).tolist() == expected
        cards = deepcopy(cards)
    assert cards.ids(np.arange(len(cards))).to_pylist() == list(seen)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.lists(st.none() | st.text("aé0", max_size=4), max_size=60), max_size=6))
def test_cards_are_numbered_as_they_are_first_seen(batches):
    _agrees_with_a_dict(batches)


def test_ids_with_one_fingerprint_stay_apart(monkeypatch):
    monkeypatch.setattr(index, "fingerprints", lambda texts: np.full(len(texts), -7))
    _agrees_with_a_dict([["a", "ab", "b", "a"], ["abc", "ab", "ac"] * 20])

"""What a rollback goes back to, and whose release stands."""

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fraudstream_core.control.release_history import KEPT_PREDECESSORS, KEPT_RELEASES, ReleaseHistory
from fraudstream_retrainer.deployment.registry import ModelRecord
from fraudstream_retrainer.stage import DayClose
from fraudstream_retrainer.state import Probation, RetrainerState
from fraudstream_retrainer.store.journal import Journal
from fraudstream_schemas.control import BarrierAck, Thresholds, decode_control, to_chunks
from fraudstream_schemas.time import to_datetime
from fraudstream_scorer.model.releases import new_release
from tests.support.histories import at


def release(model, day=None, why="", rollback=False):
    return new_release(model, Thresholds(0.1), day and at(day), why, rollback)


def test_rollbacks_walk_back_through_the_models_that_were_live():
    releases = [release(model, day) for day, model in enumerate("aabc", 1)]
    releases.append(release("b", rollback=True))
    assert ReleaseHistory(tuple(releases)).predecessor == releases[1]
    assert ReleaseHistory((*releases, release("a", rollback=True))).predecessor is None


def test_a_promotion_is_no_rollback_whatever_its_words():
    promotion = decode_control(msgspec.json.encode(release("a", why="rolled back in spirit")))
    assert ReleaseHistory((release("a", 1), release("b", 2), promotion)).predecessor.model == "b"


@pytest.mark.parametrize(("why", "rollback"), [("rolled back: by hand", True), ("promoted by hand", False)])
def test_a_stored_release_without_the_field_says_what_it_is(why, rollback):
    stored = msgspec.to_builtins(release("a", why=why))
    del stored["rollback"]
    assert decode_control(msgspec.json.encode(stored)).rollback is rollback


@settings(max_examples=25)
@given(st.lists(st.sampled_from([*"abcdef", "thresholds", "thresholds", "rollback"]), min_size=60, max_size=200))
def test_a_history_that_is_trimmed_at_each_step_rolls_back_as_the_whole_one_does(steps):
    whole = trimmed = ReleaseHistory((release("a"),))
    for day, step in enumerate(steps, 1):
        if step == "rollback" and not whole.predecessor:
            continue
        model = {"thresholds": whole.live, "rollback": whole.predecessor}.get(step)
        new = release(model.model if model else step, day, rollback=step == "rollback")
        whole, trimmed = ReleaseHistory((*whole.releases, new)), ReleaseHistory((*trimmed.retained(), new))
        assert trimmed.predecessor == whole.predecessor
        assert len(trimmed.releases) <= KEPT_RELEASES + KEPT_PREDECESSORS + 1


def staged(model, replaces):
    """A journal that is about to promote `b` over `a`, or to give `a` new thresholds."""
    new, promoting = release(model, 9), model == "b"
    journal = Journal(
        state=RetrainerState(probation=Probation("b", "a", Thresholds(0.1), at(40)) if promoting else None)
    )
    entries = [ModelRecord("b", to_datetime(at(9)), "monthly", True, "better")] * promoting
    journal.stage(DayClose([*to_chunks(new.blob, b"zip"), new, BarrierAck("t")], [], entries, replaces), [])
    return journal


@pytest.mark.parametrize("replaces", [release("a").id, ""], ids=["naming what it replaces", "stored without that"])
@pytest.mark.parametrize(
    ("model", "since", "pinned", "stands"),
    [
        ("b", [], False, True),
        ("a", [], True, True),
        ("b", [], True, False),
        ("b", [release("z")], False, False),
        ("a", [release("z", rollback=True)], False, False),
    ],
)
def test_a_staged_release_gives_way_to_a_persons_change(replaces, model, since, pinned, stands):
    journal = staged(model, replaces)
    journal.withdraw_if_overruled(ReleaseHistory((release("a"), *since), pinned))
    assert journal.close.control == (staged(model, replaces).close.control if stands else [BarrierAck("t")])
    promoted = stands and model == "b"
    assert any(each.promoted for each in journal.close.models) == bool(journal.state.probation) == promoted


def test_a_release_that_went_out_before_a_crash_does_not_undo_a_later_rollback():
    journal = staged("b", release("a").id)
    journal.withdraw_if_overruled(
        ReleaseHistory((release("a"), journal.close.release, release("a", why="back", rollback=True)))
    )
    assert journal.close.release is None and journal.close.models[0].promoted

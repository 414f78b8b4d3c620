"""A bank has no card numbers and gives its machines no key, but some of its ids pass for numbers by chance."""

from pathlib import Path

import pyarrow as pa
import pytest

from fraudstream_core.kafka.cluster import Kafka
from fraudstream_core.pan.card_key import CardPolicy
from fraudstream_core.pan.key_check import CheckedTokens, WrongKey, fingerprints
from fraudstream_core.pan.tokens import CardTokens
from tests.live.test_card_numbers import ABSENT, frauds_in_the_archive, label
from tests.support.detector import eventually
from tests.support.numbers import VISA, everything_on
from tests.support.rows import batch_of, payment

IDS = [str(int(VISA) + step) for step in range(40)]


@pytest.fixture
def machine(detector, tmp_path, monkeypatch):
    """Moves to the machine of this name, which has its own home and configuration folder, and gives its tokens."""

    def move_to(name):
        monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / name / "config"))
        detector.change(home=tmp_path / name / "home")
        return CheckedTokens(Kafka(detector.settings))

    return move_to


def test_roles_on_separate_machines_decide_on_every_id_and_find_its_label(detector, machine, first_model):
    detector.publish(first_model.records("first"))
    detector.send(map(label, IDS[:20]), detector.topics.labels)
    roles = []
    for role in ("aggregator", "scorer", "retrainer"):
        machine(role)
        roles.append(detector.start(role))
    detector.send(payment(name, step, card=f"c-{step}", merchant_id=VISA) for step, name in enumerate(IDS[:30]))
    detector.wait_for(detector.topics.decisions, 30)

    # The file is first read with a key of the laptop's own.
    machine("laptop")
    Path("f.csv").write_text("id,time,amount,card\n" + "".join(f"{name},2026-03-02 12:01,5,c\n" for name in IDS[30:]))
    detector.ask("replay", "f.csv", *(word for column in ABSENT for word in ("--column", column)))
    detector.send(map(label, IDS[20:]), detector.topics.labels)
    assert sorted(each["transaction_id"] for each in detector.wait_for(detector.topics.decisions, 40)) == IDS

    stored = machine("retrainer").texts("transaction_id", pa.array(IDS)).to_pylist()
    eventually(lambda: frauds_in_the_archive(detector) == set(stored))
    assert [each.stop() for each in roles] == [0, 0, 0]
    assert machine("newcomer").stored_ids(VISA)[0] == stored[0] != VISA


def test_the_key_is_shared_only_until_a_card_id_is_a_number(detector, machine):
    first = machine("first")
    merchant, card = first.text("merchant_id", VISA), first.card(f"7410{VISA}001")
    key = first.key.read()
    assert first.sought(VISA).startswith("tok_")
    assert (machine("second").text("merchant_id", VISA), machine("third").card(f"7410{VISA}001")) == (merchant, card)
    assert CardTokens(CardPolicy(), detector.settings.home).text("merchant_id", VISA) == merchant

    token = first.card(f"{VISA}-01")
    control = everything_on(detector.kafka, detector.topics.control, compacted=True)
    assert not any(key.encode() in data for _, data in control)
    assert machine("second").card(f"{VISA}-01") == token
    with pytest.raises(WrongKey):
        machine("fourth").text("merchant_id", VISA)


def test_a_key_that_is_made_for_a_card_is_never_shared(detector, machine):
    tokens = machine("first")
    tokens.rows(batch_of([payment("a", card=VISA, merchant_id=VISA)]))
    assert fingerprints(detector.kafka) == {tokens.fingerprint(): None}
    assert len(detector.read(detector.topics.control)) == 1


def test_a_machine_that_cannot_keep_the_shared_key_or_has_lost_it_takes_it_from_the_bus(machine, tmp_path):
    (tmp_path / "unwritable").mkdir()
    (tmp_path / "unwritable" / "config").symlink_to("nowhere")
    merchant = machine("unwritable").text("merchant_id", VISA)
    second = machine("second")
    assert second.text("merchant_id", VISA) == merchant
    second.key.path.unlink()
    assert machine("second").text("merchant_id", VISA) == machine("unwritable").text("merchant_id", VISA) == merchant

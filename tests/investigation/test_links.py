import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy.sparse import coo_array
from scipy.stats import nbinom

from benchmarks import rings
from benchmarks.rings import Planter
from fraudstream.investigation.links.clustering import UNGROUPED, cluster_cards
from fraudstream.investigation.links.common_points import common_points
from fraudstream.investigation.links.groups import find_groups
from fraudstream.investigation.links.payments import Payments
from fraudstream.investigation.links.significance import surprisal_of
from fraudstream_aggregator.features.entities import BUILT_IN, Entity
from fraudstream_producer.simulator.scenario_schema import Fraud, Scenario
from fraudstream_producer.simulator.scenarios import simulate
from fraudstream_schemas.columns import pack_texts, with_column
from fraudstream_schemas.time import DAY_MS, MINUTE_MS
from tests.support.detector import cli


@pytest.fixture(scope="module")
def traffic():
    stolen = (Fraud(pattern="stolen-cards", incidents=10),)
    return simulate(Scenario(name="rings", cards=1_000, days=45, seed=7, fraud=stolen)).whole()


@pytest.fixture
def planter(traffic):
    return Planter(traffic, 7)


def members_of(planter):
    return find_groups(Payments.of([planter.table()])).members.to_pandas().set_index("card_id")


def test_rings_of_every_shape_are_found_among_honest_lookalikes(planter):
    rings.plant(planter, rings.DEVELOPMENT + rings.HELD_OUT, 2, (6, 12))
    rings.add_lookalikes(planter)
    judged = rings.judge(planter.rings, members_of(planter).group.to_dict())
    assert judged.precision >= 0.9 and judged.recall >= 0.9
    # Merchants that outsiders use too are weak evidence among so few cards.
    assert {shape for shape, recall in judged.recall_by_shape.items() if recall < 0.8} <= {"leaky_shells"}


def test_nobody_is_grouped_where_no_ring_was_planted(planter):
    assert members_of(planter).empty
    rings.add_lookalikes(planter)
    assert members_of(planter).empty


def test_each_card_has_the_evidence_of_its_own_ring(planter):
    shapes = rings.lockstep, rings.one_device, rings.shell_merchants, rings.circle
    cards = [planter.ring(shape.__name__, 9 - number) for number, shape in enumerate(shapes)]
    for shape, ring in zip(shapes, cards, strict=True):
        shape(planter, ring)
    members = members_of(planter)
    in_step, device, shells, circle = (members.loc[ring[0]] for ring in cards)

    assert [each.group for each in (in_step, device, shells, circle)] == [1, 2, 3, 4]
    assert (in_step.matching_transactions, in_step.group_size, in_step.shared_devices) == (5, 9, 0)
    assert (device.shared_devices, device.linked_cards) == (1, 7) and "shares device device-" in device.evidence
    assert shells.rare_merchants == 4 and shells.evidence.count("shell-") == 3
    assert circle.money_both_ways == 1 and circle.balance > 0.95 and np.isnan(device.balance)


def test_the_order_of_rows_and_repeated_rows_change_nothing(planter):
    rings.plant(planter, rings.DEVELOPMENT, 1)
    rows = planter.table()
    shuffled = rows.take(np.random.default_rng(0).permutation(len(rows)))
    expected, again = (find_groups(Payments.of(parts)) for parts in ([rows], [shuffled, rows[:5_000]]))
    assert len(expected.members) and again == expected


def test_a_crowd_at_one_merchant_in_one_minute_links_nobody(planter):
    # Compared pair by pair, these rows would make five thousand million pairs.
    cards = np.tile([f"fan-{number}" for number in range(50_000)], 2)
    times = planter.times[0] + np.repeat([DAY_MS, 2 * DAY_MS], 50_000) + planter.rng.integers(0, MINUTE_MS, len(cards))
    amounts = planter.rng.uniform(50, 70, len(cards))
    planter.pay(cards, merchant_id="tickets", device_id="web", event_time=times, amount=amounts)
    assert members_of(planter).empty


def test_device_ids_that_name_tills_are_not_used(traffic, caplog):
    rows = pa.table(traffic).drop_columns("device_id").append_column("device_id", traffic["merchant_id"])
    assert not len(find_groups(Payments.of([rows])).members)
    assert "names no personal device" in caplog.text


def test_families_are_no_rings_where_sharing_a_device_is_common(planter):
    for size in (2,) * 60 + (3,) * 15 + (4,) * 4:
        rings.one_device(planter, planter.ring("family", size))
    rings.one_device(planter, ring := planter.ring("ring", 6))
    assert set(members_of(planter).index) == set(ring)


def test_a_merchant_numbered_like_a_card_is_no_transfer():
    def groups(prefix):
        ids = [f"{prefix}{number}" for number in range(4)]
        columns = {"transaction_id": ids, "card_id": ids, "merchant_id": np.roll(ids, 1), "amount": [100.0] * 4}
        times = pa.array(np.arange(4) * DAY_MS, pa.timestamp("ms", "UTC"))
        return find_groups(Payments.of([pa.table(columns | {"event_time": times})])).members["group"].to_pylist()

    assert (groups(""), groups("account-")) == ([], [1] * 4)


def test_transfers_between_card_numbers_are_followed_by_their_tokens():
    cards = ["4111111111111111", "5555555555554444", "4012888888881881"]
    rows = {"card_id": cards, "merchant_id": np.roll(cards, 1), "amount": 100, "event_time": "2026-01-01T12:00"}
    pd.DataFrame(rows).to_csv("rows.csv", index=False)
    assert cli("links", "rows.csv", "--out", "groups.csv").returncode == 0
    written = pd.read_csv("groups.csv")
    assert written.money_both_ways.tolist() == [1] * 3 and not any(card in written.to_csv() for card in cards)


def test_a_bridge_between_two_rings_does_not_merge_them():
    pairs = [(one, other) for base in (0, 6) for one in range(base, base + 6) for other in range(one + 1, base + 6)]
    first, second = np.transpose([*pairs, (5, 6)])
    groups = cluster_cards(coo_array((np.full(len(first), 50.0), (first, second)), (13, 13)), 3)
    assert len(set(groups[:6])) == len(set(groups[6:12])) == 1 and groups[0] != groups[6] and groups[12] == UNGROUPED


@pytest.mark.parametrize(("count", "expected"), [(2, 0.001), (5, 0.3), (80, 30)])
def test_surprisal_is_the_tails_and_never_more(count, expected):
    exact = -nbinom.logsf(count - 1, 25, 25 / (25 + expected))
    assert exact - 0.1 < surprisal_of(count, expected, 0.2) <= exact + 1e-9


def test_a_breached_merchant_is_named_and_a_busy_one_is_not(planter, traffic):
    planter.pay(planter.rng.choice(planter.cards, 20_000), merchant_id="everything-store")
    assert common_points(Payments.of([planter.table()])) == []

    rows = planter.table().to_pandas()
    breached = rows.merchant_id.value_counts().index[1]
    visits = rows[(rows.merchant_id == breached) & (rows.event_time.dt.day_of_year < 20)].drop_duplicates("card_id")[
        ::2
    ]
    delays = planter.rng.integers(2 * DAY_MS, 20 * DAY_MS, len(visits))
    planter.pay(
        visits.card_id.to_numpy(), event_time=visits.event_time.astype(np.int64).to_numpy() + delays, is_fraud=True
    )
    (point,) = common_points(Payments.of([planter.table()]))
    assert point.merchant_id == breached and point.defrauded >= 0.8 * len(visits) > 3 * point.expected


def test_a_shop_is_not_blamed_for_the_frauds_of_the_shop_next_door(planter):
    regulars, start_ms = planter.ring("regulars", 30), planter.times[0]
    planter.pay(regulars, merchant_id="bakery", event_time=start_ms + DAY_MS)
    planter.pay(regulars, merchant_id="butcher", event_time=start_ms + 5 * DAY_MS, is_fraud=True)
    assert [point.merchant_id for point in common_points(Payments.of([planter.table()]))] == ["bakery"]
    planter.pay(regulars, merchant_id="butcher", event_time=start_ms + 40 * DAY_MS)
    assert common_points(Payments.of([planter.table()])) == []


def test_the_command_writes_grouped_cards_only(planter):
    rings.one_device(planter, ring := planter.ring("device", 4))
    planter.table().to_pandas().to_csv("rows.csv", index=False)
    result = json.loads(cli("links", "rows.csv", "--out", "groups.csv", "--json").stdout)
    written = pd.read_csv("groups.csv")
    assert (result["groups"], result["grouped_cards"], result["merchants"]) == (1, 4, [])
    assert list(written.columns[:2]) == ["card_id", "group"] and set(written.card_id) == set(ring)


def test_the_command_links_by_a_column_and_lists_the_known_ones_for_another(traffic):
    rows = traffic.select(["event_time", "card_id", "amount"]).to_pandas()[:5_000]
    ring = rows.card_id.unique()[:4]
    rows.assign(Contact=rows.card_id.mask(rows.card_id.isin(ring), "ring") + "@example.org").to_csv(
        "rows.csv", index=False
    )
    cli("links", "rows.csv", "--out", "groups.csv", "--entity", "email=Contact")
    written = pd.read_csv("groups.csv")
    assert (set(written.card_id), set(written.evidence)) == (set(ring), {"shares email ring@example.org"})
    assert "Contact" in cli("links", "rows.csv", "--out", "groups.csv", "--entity", "email=mail").stderr


@pytest.mark.parametrize("rows", [1, 2, 5])
def test_a_few_rows_with_no_merchants_have_no_groups(traffic, rows):
    for amount in (0.0, 5.0):
        few = pa.table(traffic[:rows].select(["transaction_id", "event_time", "card_id"]))
        few = few.append_column("amount", [[amount] * rows]).append_column("is_fraud", [[True] * rows])
        payments = Payments.of([few])
        assert not len(find_groups(payments).members) and common_points(payments) == []


def test_a_file_without_cards_gets_one_message(traffic):
    traffic[:50].select(["event_time", "amount"]).to_pandas().to_csv("rows.csv", index=False)
    done = cli("links", "rows.csv", "--out", "groups.csv")
    assert done.returncode == 1 and "--column card_id=NAME" in done.stderr and "Traceback" not in done.stderr


def test_a_shared_e_mail_address_links_cards_and_a_postcode_or_an_issuer_prefix_does_not(traffic):
    rng, cards = np.random.default_rng(0), traffic["card_id"].dictionary_encode()
    count = len(cards.dictionary)
    emails = np.array([f"{number}@example.org" for number in range(count)], object)
    emails[100:200], emails[200:500], emails[:5] = emails[600:700], "none@example.org", "ring@example.org"

    def skewed(values):
        weights = 1 / np.arange(1, values + 1) ** 0.8
        return rng.choice(values, count, p=weights / weights.sum())

    of_cards = {"email": emails, "issuer": skewed(300), "town": skewed(3_000), "zip": rng.integers(0, 1_500, count)}
    texts = {name: pa.array(each.astype(str)).take(cards.indices) for name, each in of_cards.items()}
    rows = with_column(traffic, "texts", pack_texts(texts, len(traffic)))
    entities = BUILT_IN | {name: Entity.of(name) for name in (*texts, "absent")} | {"own": Entity.of("card", "zip")}
    members = find_groups(Payments.of([rows], entities=entities)).members.to_pandas()

    assert set(members.card_id) == set(cards.dictionary[:5].to_pylist())
    assert set(zip(members.shared_entities, members.evidence, strict=True)) == {(1, "shares email ring@example.org")}

"""E-mail addresses in rules, lists, notes and users' names: people see them, and Kafka and Redis do not."""

import html

import pyarrow as pa
import pytest
from msgspec.structs import replace

from fraudstream.console.auth.roles import Role
from fraudstream.console.errors import Forbidden, RequestError
from fraudstream.console.rules.lists import ListStore
from fraudstream.console.rules.publisher import Publisher
from fraudstream.console.rules.store import RuleStore
from fraudstream_aggregator.features.definitions import FeatureSet
from fraudstream_core.pan.card_key import CardPolicy
from fraudstream_retrainer.store.data_dir import DataDir
from fraudstream_schemas.control import FeatureRequest, Rule, Rules
from fraudstream_scorer.rules.lists import ENTRIES
from fraudstream_scorer.rules.store import list_records
from fraudstream_scorer.rules.syntax import BadRule
from tests.console.support import Site, installation
from tests.support.card_numbers import VISA, everything_in_redis, everything_on, unpacked
from tests.support.detector import eventually
from tests.support.histories import add_day
from tests.support.rows import batch_of, payment

DOMAIN = "private.example"
ANN, BO, ADMIN = (f"{name}@{DOMAIN}" for name in ("ann", "bo", "admin"))


@pytest.fixture
def site(servers, first_model, tmp_path):
    with installation(servers, first_model, tmp_path) as detector:
        detector.change(entities={"email": ("email",), "account": ("bin", "email")})
        yield Site(detector)


@pytest.fixture
def stores(detector, database):
    detector.change(cards=CardPolicy(key=32 * "k"))
    return RuleStore(publisher := Publisher(detector.kafka, database)), ListStore(publisher)


def test_an_address_that_is_used_everywhere_reaches_neither_the_control_topic_nor_redis(site, first_model):
    detector, site.users[Role.admin] = site.detector, site.accounts.add(ADMIN, Role.admin, "test")
    admin = site.client(Role.admin)

    def post(address, **form):
        page = admin.post(address, data=form, follow_redirects=True)
        assert page.status_code == 200, page.text
        return html.unescape(page.text)

    condition = f'email == "{BO}" and attributes.email ends with "@{DOMAIN}" and email_count_1h >= 1'
    assert condition in post("/rules", name="bo", condition=condition, action="review", mode="live")
    post("/rules", name="others", condition=f"card_id != '{ANN}' and email_fraud_count_7d > 9", action="review")
    post("/rules/approval", required="yes")
    assert f">{ADMIN}<" in post(
        "/rules", name="asked", condition=f"account == '4|{ANN}'", action="decline", mode="live"
    )
    post("/rules/approval", required="no")
    post("/lists", list="block", field="email", values=ANN.upper(), note="her own")
    post("/lists", list="allow", field="account", values=f"411111|{ANN}")
    post("/lists", list="block", field="card_id", values=f"{BO}\nc-9", note=f"told by {ANN}")
    detector.cli("lists", "add", "block", BO, "--field", "device_id")
    post("/models/promote", version=first_model.bundle.version)

    worker, retrainer = detector.start("aggregator", "scorer"), detector.start("retrainer")
    senders = {"a": ANN, "b": BO, "c": BO}
    detector.send([payment(name, index, texts={"email": each}) for index, (name, each) in enumerate(senders.items())])
    detector.send([payment("d", 4, device_id=BO), payment("e", 5, card="c-9")])
    label = {"transaction_id": "a", "is_fraud": True, "reported_at": payment("", 6)["event_time"]}
    detector.send([label], detector.topics.labels)
    detector.drain()
    eventually(lambda: not detector.kafka.lag("retrainer", detector.topics.labels))
    worker.stop(), retrainer.stop()
    decided = {name: row["decided_by"] for name, row in detector.features().items()}
    assert decided == {"a": "list:block", "b": None, "c": "rule:bo", "d": "list:block", "e": "list:block"}

    in_redis = list(everything_in_redis(detector.redis, detector.settings.bus.namespace))
    stored = [*everything_on(detector.kafka, detector.topics.control), *in_redis]
    texts = [(source, repr(list(unpacked(data))).lower()) for source, data in stored]
    assert [source for source, text in texts if DOMAIN in text] == []
    # The search does see what is there in clear.
    assert in_redis and all(any(word in text for _, text in texts) for word in ("c-9", "promoted by hash_"))

    assert condition in html.unescape(admin.get("/rules?edit=bo").text).split("<textarea")[1]
    (entry,) = (each for each in detector.cli_json("lists", "show", "ann@")["entries"] if each["field"] == "email")
    assert (entry["value"], entry["note"], entry["author"]) == (ANN, "her own", ADMIN)
    assert ANN in post("/lists/remove", field="email", value=ANN)
    assert {each["field"] for each in detector.cli_json("lists", "show", "ANN@")["entries"]} == {"account"}


def test_entries_from_before_hashing_are_found_replaced_and_removed(detector, stores):
    _, lists = stores
    old = [{"list": "block", "field": "device_id", "value": each} for each in ("d-1", "d-2")]
    detector.publish(list_records(1, pa.Table.from_pylist(old, ENTRIES)))
    lists.add_entries("allow", "device", ["d-1"], "", "", "me", False)
    entries = stores[0].read().entries

    assert entries["value"][0].as_py().startswith("hash_")
    found = lists.shown(lists.search(entries, "d-")[1])
    assert [(each["list"], each["value"]) for each in found] == [("allow", "d-1"), ("block", "d-2")]
    lists.remove_entries("device_id", ["d-1", "d-2"], "me")
    assert len(stores[0].read().entries) == 0


def test_a_rule_and_an_entry_outlive_the_model_that_brought_their_entity(detector, stores, first_model):
    (rules, lists), (*_, release) = stores, first_model.records("first")
    detector.publish([replace(release, features=FeatureSet.of(["user_count_1h"], {"user": ["login"]}).request())])
    rules.put_rule(Rule("busy", "user_count_24h > 3 and user != 'Ann'", "review", shadow=True))
    lists.add_entries("block", "user", ["bo", VISA], "", "", "me", False)
    detector.publish([replace(release, id="later")])
    rules.set_mode("busy", False, "me")

    assert rules.read().rules["busy"].features == FeatureRequest(("user_count_24h",), {"user": ("login",)}, "UTC")
    rules.remove_rule("busy", "me")
    first, second = lists.shown(rules.read().entries)
    assert (first["field"], first["value"], second["value"][:4]) == ("attributes.login", "bo", "ref_")
    lists.remove_entries("attributes.login", ["BO", VISA], "me")
    with pytest.raises(BadRule, match="the known ones are card, merchant, device"):
        rules.put_rule(Rule("busy", "user_count_24h > 3", "review"))


def test_a_stored_rule_keeps_its_hours_until_its_condition_changes(detector, database):
    detector.change(features=detector.settings.features.model_copy(update={"time_zone": "Asia/Tokyo"}))
    detector.publish([Rules(1, (Rule("night", "is_night", "review", shadow=True),))])
    rules = RuleStore(Publisher(detector.kafka, database))
    rules.put_rule(Rule("night", "is_night", "decline"), "night")
    assert rules.read().rules["night"].features.time_zone == "UTC"
    rules.put_rule(Rule("night", "is_night and amount > 5", "decline"), "night")
    assert rules.read().rules["night"].features.time_zone == "Asia/Tokyo"


def test_what_is_unknown_or_past_a_limit_is_refused(detector, database):
    detector.change(entities={f"e{number}": ("entry",) for number in range(9)})
    history = DataDir(detector.settings.home).history(0, flushed=0)
    add_day(history, 0, texts=batch_of([payment(0, texts={"entry": "chip", "mail": ANN})] * 400)["texts"])
    history.flush(1)
    rules, lists = RuleStore(publisher := Publisher(detector.kafka, database)), ListStore(publisher)
    rules.put_rule(Rule("many", " or ".join(f"e0_count_{each}m > 9" for each in range(1, 43)), "review"))

    for condition, message in {
        " or ".join(f"e0_count_{each}h > 9" for each in range(1, 10)): "51 features .* the limit is 50",
        " or ".join(f"e{each}_count_1h > 9" for each in range(1, 9)): "9 entities, and the limit is 8",
        "card_count_31d > 9": "more than the 30 days that a card keeps",
        "device_count_999d > 9": "the limit is 30d",
        "attributes.email == 'x'": "has the attribute email. They have entry, mail",
    }.items():
        with pytest.raises((BadRule, RequestError), match=message):
            rules.put_rule(Rule("new", condition, "review"))
    with pytest.raises(RequestError, match=r"must be one of card_id, .* bin, e0, .* attributes\.mail"):
        lists.add_entries("block", "email", [ANN], "", "", "me", False)
    rules.require_approval(True, "me")
    with pytest.raises(Forbidden, match="declines as widely as a rule"):
        lists.add_entries("block", "e0", ["chip"], "", "", "me", False)
    with pytest.raises(Forbidden, match="a command does not tell"):
        rules.put_rule(Rule("new", "amount > 1", "decline", author=f"shell:{ADMIN}"))

"""Card numbers and security codes go in by every way there is, and are in nothing that we wrote."""

import base64
import gzip
import json

import pandas as pd
import pyarrow as pa
import pytest
from confluent_kafka import murmur2

from fraudstream.console.auth.roles import Role
from fraudstream.offline.output import open_writer
from fraudstream.sandbox.processes import free_ports
from fraudstream_core.kafka.cluster import Kafka
from fraudstream_core.pan.card_key import CardPolicy
from fraudstream_core.pan.key_check import CheckedTokens, WrongKey, key_fingerprints
from fraudstream_core.pan.tokens import CardTokens
from fraudstream_retrainer.store.data_dir import DataDir
from fraudstream_retrainer.store.history import FRAUD
from fraudstream_schemas.time import DAY_MS, day_start
from tests.console.forms import score, upload
from tests.console.support import Site
from tests.support.card_numbers import (
    AMEX,
    CODE,
    FORMS,
    KEY,
    MASTERCARD,
    PUBLIC_NUMBERS,
    SECRET_NAMES,
    VISA,
    everything_in_redis,
    everything_on,
    everything_under,
    grouped,
    leaks,
    unpacked,
    with_check_digit,
)
from tests.support.detector import eventually
from tests.support.rows import NOON_MS, NOT_EXPORTED, NOW_MS, payment

DECISIONS_URL = "/v1/decisions?deadline_ms=60000"
# A long id that no scheme could issue, although its check digit is valid.
LUHN_VALID_ID = with_check_digit("170000000000123")
DISCOVER, JCB, DINERS = PUBLIC_NUMBERS[-3:]
SECRETS = dict.fromkeys(SECRET_NAMES, int(CODE))
# The model's fields that the files lack.
ABSENT = ("channel=", "country=", "currency=", "lat=", "lon=", "merchant_id=", "category=", "device_id=")


def label(name):
    return {"transaction_id": name, "is_fraud": True, "reported_at": "2026-03-03T00:00:00Z"}


def sent_by_the_bank(detector, topic, records):
    """Sends records as the bank would, and returns the partition and offset of each."""
    positions, options = set(), {"delivery.report.only.error": False}
    producer = detector.kafka.producer(
        on_delivery=lambda _, sent: positions.add((sent.partition(), sent.offset())), **options
    )
    for key, record in records:
        producer.produce(topic, json.dumps(record) if isinstance(record, dict) else record, key)
    assert producer.flush(30) == 0
    return positions


def frauds_in_the_archive(detector):
    history, day = DataDir(detector.settings.home).history(DAY_MS), day_start(NOON_MS)
    if day not in history.transactions.days():
        return set()
    return set(history.rows(day, history.outcomes(day, NOW_MS)[day] == FRAUD)["transaction_id"].to_pylist())


def as_numbers(stream, path):
    """Saves the simulated stream with a number and a security code for each card, and returns the numbers."""
    rows = stream.whole().drop_columns(NOT_EXPORTED)
    cards = rows["card_id"].dictionary_encode()
    numbers = [with_check_digit(f"4539{index * 7919:011}") for index in range(1, len(cards.dictionary) + 1)]
    rows = rows.set_column(rows.schema.get_field_index("card_id"), "card_id", pa.array(numbers).take(cards.indices))
    rows = rows.append_column("attributes.cvn", pa.array([737, 123] * len(numbers)).take(cards.indices))
    with open_writer(path, rows.schema) as writer:
        writer.write_batch(rows)
    return numbers


def broken_records():
    good = json.dumps(payment("broken", card=AMEX))
    return [
        good[:-3],
        good.replace(f'"{AMEX}"', AMEX),
        good.replace("2026", "2099"),
        json.dumps(payment(AMEX, card=None)),
        json.dumps(payment("codes", amount=None, attributes=SECRETS, auth={"pin": CODE})),
        json.dumps(payment("swapped", amount=AMEX, card=grouped(AMEX, "-"))),
        json.dumps(payment("huge", card=AMEX, note=AMEX * 20_000)),
        f"broken,2026-03-02,5,{grouped(AMEX)}",
        base64.b64encode(good.encode()),
        gzip.compress(good.encode(), compresslevel=0),
        good.encode("utf-16"),
        b"\x02\x00" + bytes.fromhex(AMEX + "f"),
        b"\0\0\0\0\1" + int(AMEX).to_bytes(8),
    ]


def in_every_form(way):
    """Payments with numbers in each field, beside a card that is another number or is none."""
    for index, form in enumerate(FORMS):
        ids = {"merchant_id": form(JCB), "device_id": form(DINERS), "category": form(JCB)}
        name = form(DISCOVER) if way == "topic" else f"{form(DISCOVER)}:{way}"
        yield payment(name, 20 + index, card=form(PUBLIC_NUMBERS[3]), attributes=SECRETS | {"cvv_match": 1}, **ids)


def test_no_number_or_code_is_in_anything_that_we_wrote(detector, stream, tmp_path_factory):
    bank_files, output, topics = tmp_path_factory.mktemp("bank"), [], detector.topics
    numbers = [*as_numbers(stream, history := bank_files / "history.csv")[:5], *PUBLIC_NUMBERS]
    (small := bank_files / "small.csv").write_text(
        f"id,time,amount,pan,Karte\nfile-1,2026-03-02 12:00:05,7,{grouped(VISA)},{VISA}\n"
        f"file-2,2026-03-02 12:00:06,{AMEX},{AMEX},\n"
    )
    rows = [each.pop("attributes") | each for each in in_every_form("file")]
    forms = bank_files / "forms.csv"
    pd.DataFrame(rows).drop(columns=["onlinepin", "cardverificationvalue"]).to_csv(forms, index=False)
    absent = [word for column in ABSENT for word in ("--column", column)]
    no_location = absent[:10]

    def run(*arguments, status=0):
        done = detector.cli(*arguments)
        assert done.returncode == status, done.stderr
        output.append((str(arguments[:2]), (done.stdout + done.stderr).encode()))
        return done.stdout

    def checked(response, status=200):
        assert response.status_code == status, response.text
        output.append((f"page {len(output)}", response.content + repr(response.headers).encode()))
        return response

    run("train", history, "--promote")
    run("warm", history)
    detector.change(listen=f"127.0.0.1:{free_ports(1)[0]}")
    tokens = CardTokens(CardPolicy(), detector.settings.home)
    # Apart, an id that comes back on its decision has to cross the features topic.
    workers = [detector.start("aggregator", "retrainer"), detector.start("scorer")]
    site = Site(detector)
    admin, service = site.client(Role.admin), site.client(Role.service)
    checked(
        admin.post("/lists", data={"list": "block", "field": "card_id", "values": grouped(VISA), "note": VISA}), 303
    )
    note = f"Card {grouped(JCB, '.')}, CVV {CODE}, PIN is {CODE}3, track {JCB}=2812101{CODE}"
    checked(admin.post("/lists", data={"list": "block", "field": "merchant_id", "values": JCB, "note": note}), 303)
    for values in (f"{AMEX} {JCB}", f"{AMEX}\tJane Doe"):
        checked(admin.post("/lists", data={"list": "block", "field": "card_id", "values": values}), 422)
    device = {"name": "device", "condition": f'device_id == "{DINERS}-01"', "action": "review", "mode": "live"}
    checked(admin.post("/rules", data=device), 303)
    checked(admin.post("/rules", data=device | {"name": "code", "condition": f"attributes.cvn == {CODE}"}), 422)
    rule = {"name": "watch", "condition": f'card_id == "{MASTERCARD}"', "action": "review", "mode": "live"}
    checked(admin.post("/rules", data=rule), 303)
    tries = (payment(f"try-{number}", card=MASTERCARD, cvv=VISA) for number in range(10_000))
    eventually(lambda: checked(service.post(DECISIONS_URL, json=next(tries))).json()["decided_by"] == "rule:watch")

    good = [
        payment(f"{VISA}-1", 1, card=VISA, device_id=VISA, pan=VISA, attributes={"pan": int(VISA)}),
        payment(LUHN_VALID_ID, 2, card=grouped(VISA, "-")),
        payment(LUHN_VALID_ID, 3, card=VISA),
    ]
    records = [(VISA, each) for each in good] + [(AMEX, each) for each in broken_records()]
    records += [(PUBLIC_NUMBERS[3], each) for each in in_every_form("topic")]
    bank_positions = {topics.transactions: sent_by_the_bank(detector, topics.transactions, records)}
    labels = [label(f"{VISA}-1"), label(LUHN_VALID_ID), label(DISCOVER), {"transaction_id": f"{VISA}-2"}]
    bank_positions[topics.labels] = sent_by_the_bank(detector, topics.labels, [(VISA, each) for each in labels])
    run("replay", small, *absent, status=1)
    run("replay", small, *absent, "--skip-bad-rows")
    run("replay", forms, *no_location)
    for request in in_every_form("http"):
        answer = service.post(DECISIONS_URL, json=request).raise_for_status().json()
        assert " " in request["transaction_id"] or answer["transaction_id"] == request["transaction_id"]
    checked(service.post(DECISIONS_URL, json=payment("by-http", 9, card=grouped(VISA), note=VISA)))
    checked(service.post(DECISIONS_URL, json=payment(f"{VISA}-1", 10, card=VISA)), 409)
    checked(service.post(DECISIONS_URL, json=payment("bad", card=int(VISA))), 422)

    # However it came, the card has one history and one entry on the block list.
    renamed, token = tokens.label_ids(pa.array([f"{VISA}-1"]))[0].as_py(), tokens.card(VISA)
    decided = [row for row in detector.features().values() if row["card_id"] == token]
    assert [(row["transaction_id"], row["card_count_1h"], row["decided_by"]) for row in decided] == [
        (name, earlier, "list:block") for earlier, name in enumerate([renamed, LUHN_VALID_ID, "file-1", "by-http"])
    ]
    warmed = checked(
        service.post(DECISIONS_URL, json=payment("warmed", (stream.times[-1] - NOON_MS) / 1000, card=numbers[3]))
    )
    assert detector.features()["warmed"]["card_count_30d"] > 0 and not warmed.json()["partial_history"]
    assert not detector.redis.sismember(f"{{{detector.settings.bus.namespace}:homes}}:split", token)
    encrypted = tokens.text("transaction_id", DISCOVER)
    eventually(lambda: frauds_in_the_archive(detector) >= {renamed, LUHN_VALID_ID, encrypted})

    # Each id comes back on its one decision, and lists and rules meet the merchants and devices that they name.
    decisions = {each["transaction_id"]: each for each in detector.read(topics.decisions)}
    sent = [each["transaction_id"] for way in ("topic", "file", "http") for each in in_every_form(way)]
    assert decisions.keys() >= {name for name in sent if " " not in name}
    assert [decisions[name]["decided_by"] for name in (DISCOVER, f"{DISCOVER}-01")] == ["list:block", "rule:device"]
    assert dict(detector.features()[encrypted]["attributes"]) == {"cvv_match": 1}
    eventually(lambda: admin.post(f"/v1/alerts/{DISCOVER}-01/verdict", json={"is_fraud": True}).is_success)
    eventually(lambda: tokens.text("transaction_id", f"{DISCOVER}-01") in frauds_in_the_archive(detector))

    def labelled():
        alerts = checked(admin.get("/v1/alerts", params={"card_id": VISA})).json()["alerts"]
        return {each["transaction_id"] for each in alerts if each["is_fraud"]} == {renamed, LUHN_VALID_ID} and alerts

    case = f"/cases/{eventually(labelled)[0]['case_id']}"
    assert case in checked(admin.get("/", params={"q": grouped(VISA)}, follow_redirects=True)).text
    assert "…1881" in checked(admin.get("/")).text
    assert token in checked(admin.get("/lists", params={"q": VISA, "card": VISA})).text
    checked(admin.post(f"{case}/notes", data={"note": f"She read out {grouped(VISA)}. {note}"}), 303)
    checked(admin.post(f"/v1/alerts/{VISA}/verdict", json={"is_fraud": True}), 404)
    checked(admin.post("/rules/preview", data=rule))
    checked(admin.post("/rules", data=rule | {"condition": f"card_id == {VISA}"}), 422)
    checked(admin.post("/rules", data=rule | {"name": "bin", "condition": 'card_id starts with "401288"'}), 422)
    checked(upload(admin, f"{VISA}.csv", small.read_bytes()))
    draft = checked(upload(admin, f"{VISA}.csv", forms.read_bytes()))
    result = checked(score(admin, draft)).url.path
    for page in (case, result, f"{result}/result.csv", "/uploads", "/rules", "/audit", "/health"):
        checked(admin.get(page))

    detector.wait_for(topics.dead_letters, len(broken_records()) + 3)
    letters = json.loads(run("dead-letters", "list", "--json"))["letters"]
    (fixed := bank_files / "fixed.json").write_text(json.dumps(payment("corrected", card=AMEX, pan=AMEX)))
    run("dead-letters", "resend", next(each["name"] for each in letters if "2099" in each["record"]), "--fixed", fixed)
    assert json.loads(run("dead-letters", "resend", "--cause", "id_reused", "--json"))["sent"] == 2
    assert json.loads(run("explain", renamed, "--json"))["matches"]
    assert json.loads(run("explain", DISCOVER, "--json"))["matches"]
    run("explain", VISA, status=1)
    run("score", small, *absent, "--skip-bad-rows", "--out", "scores.csv")
    run("features", forms, "--out", "features.parquet")
    detector.checkpointed()
    assert detector.features()["corrected"]["card_id"] == tokens.card(AMEX)
    assert [each.stop() for each in (*workers, site.child)] == [0, 0, 0]

    written = [
        *output,
        *everything_under(detector.folder),
        *everything_in_redis(detector.redis, detector.settings.bus.namespace),
    ]
    for topic in (plan.name for plan in detector.kafka.plans.values()):
        for source, data in everything_on(detector.kafka, topic, bank_positions.get(topic, ())):
            if topic == topics.decisions and data.startswith(b"{") and json.loads(data)["transaction_id"] in sent:
                written.append((source, json.dumps(json.loads(data) | {"transaction_id": ""}).encode()))
            else:
                written.append((source, data))
    assert leaks(written, numbers) == {}
    assert not any(b"attributes.cvn" in piece for _, data in written[len(output) :] for piece in unpacked(data))
    assert not any(tokens.key.read().encode() in data for _, data in written)
    # The same search does find them where the bank put them.
    found = leaks([*everything_on(detector.kafka, topics.transactions), *everything_under(bank_files)], numbers)
    assert set().union(*found.values()) > {*numbers, "cvn", "auth.pin"} - {MASTERCARD}


def test_a_worker_with_another_key_or_none_refuses_to_start(detector, tmp_path):
    def tokens(**cards):
        update = {"cards": CardPolicy(**cards), "home": tmp_path / "elsewhere"}
        return CheckedTokens(Kafka(detector.settings.model_copy(update=update)))

    tokens().check_key(needed=True)
    assert key_fingerprints(detector.kafka) == []
    assert tokens(key=KEY).partitions_for([tokens(key=KEY).card(VISA)], 1_000) == [murmur2(VISA.encode(), 1_000)]
    for cards in ({}, {"key": KEY.upper()}, {"tokenise": False}):
        with pytest.raises(WrongKey, match="FRAUDSTREAM_CARDS__KEY"):
            tokens(**cards).check_key(needed=True)
    with pytest.raises(WrongKey):
        tokens().card(VISA)
    assert not (tmp_path / "elsewhere").exists()

    detector.change(cards=CardPolicy(key=KEY.upper()))
    refused = detector.cli("run", "aggregator")
    assert (refused.returncode, len(refused.stderr.splitlines()), KEY.upper() in refused.stderr) == (1, 1, False)
    assert detector.cli_json("adopt-key")["replaced"] == tokens(key=KEY).fingerprint()
    tokens(key=KEY.upper()).check_key(needed=True)

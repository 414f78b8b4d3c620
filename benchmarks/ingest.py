"""The cost of decoding a record: `python -m benchmarks.ingest`. CPU time of one thread, without Kafka."""

import argparse
import gc
import json
import secrets
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from pydantic import SecretStr

from fraudstream_core.mapping.config import FieldMapping
from fraudstream_core.mapping.records import MappedRecords
from fraudstream_core.pan.card_key import CardPolicy
from fraudstream_core.pan.tokens import CardTokens
from fraudstream_core.serde.config import SchemaRegistryPolicy
from fraudstream_core.serde.framing import Framing
from fraudstream_core.serde.own_records import own_transactions
from fraudstream_schemas.codecs.json import decode_transactions, encode, to_structs
from fraudstream_schemas.events import Transaction
from tests.support.registry import stand_in_server

ROWS, NOW_MS = 20_000, 2_000_000_000_000
MAPPING = FieldMapping(
    columns={"transaction_id": "auth.ref", "event_time": "auth.at", "amount": "cents", "card_id": "card.pan"},
    minor_units=2,
)


def card_number(index: int) -> str:
    digits = f"4539{index:011}"
    doubled = "".join(str(int(digit) * (2 - position % 2)) for position, digit in enumerate(digits))
    return digits + str(-sum(map(int, doubled)) % 10)


def records(card: Callable[[int], str], nested: bool = False) -> list[bytes]:
    """Returns JSON records in which every card is new and every transaction id is a long number."""
    rows = []
    for index in range(ROWS):
        name, moment = f"{10**17 + index}", f"2026-03-01T12:{index // 1000:02}:00.{index % 1000:03}Z"
        plain = {"transaction_id": name, "event_time": moment, "amount": 42.5, "card_id": card(index)}
        mapped = {"auth": {"ref": name, "at": moment}, "cents": 4250, "card": {"pan": card(index)}}
        rows.append((mapped if nested else plain) | {"merchant_id": f"m-{index % 500}", "category": "grocery"})
    return [json.dumps(row).encode() for row in rows]


def with_texts(values: list[bytes], nested: bool) -> list[bytes]:
    texts = (
        {"email": f"u{at}@b.example", "ip": f"10.0.{at // 256}.{at % 256}", "city": f"c{at}"} for at in range(ROWS)
    )
    pairs = zip(values, texts, strict=False)
    return [
        json.dumps(json.loads(value) | ({"attributes": each} if nested else each)).encode() for value, each in pairs
    ]


def microseconds(work: Callable[[], object], repeats: int) -> float:
    work()
    seconds = []
    for _ in range(7):
        started = time.thread_time()
        for _ in range(repeats):
            work()
        seconds.append((time.thread_time() - started) / repeats)
    return 1e6 * float(np.median(seconds))


def costs(size: int, registry: str) -> dict[str, float]:
    tokens, reader = CardTokens(CardPolicy(key=SecretStr(secrets.token_hex(32))), Path()), MappedRecords(MAPPING)
    named, numbered, nested = (
        each[:size] for each in (records("c-{}".format), records(card_number), records(card_number, True))
    )
    names, numbers = (decode_transactions(each, NOW_MS).batch for each in (named, numbered))
    stamps = np.full(size, NOW_MS)
    assert tokens.tokenise(numbers)["card_id"][-1].as_py().startswith("tok_")
    assert reader.transactions(nested, stamps).batch.equals(numbers)
    steps: dict[str, Callable[[], object]] = {
        "Decoding plain JSON": lambda: own_transactions(named, stamps),
        "Looking for card numbers, where there are none": lambda: tokens.tokenise(names),
        "Making tokens, where every card id is a new number": lambda: tokens.tokenise(numbers),
        "Decoding JSON through a mapping": lambda: reader.transactions(nested, stamps),
    }
    # Three values that are new in each record, among its attributes or at its top level.
    loose, flat = with_texts(named, nested=True), with_texts(nested, nested=False)
    texts = own_transactions(loose, stamps).batch
    replayed = encode(to_structs(Transaction, texts))
    steps |= {
        "Decoding plain JSON with three `texts`": lambda: own_transactions(replayed, stamps),
        "The same with those among `attributes`": lambda: own_transactions(loose, stamps),
        "The same through a mapping": lambda: reader.transactions(flat, stamps),
        "Looking for card numbers, with three text attributes": lambda: tokens.tokenise(texts),
    }
    steps["Hashing long transaction ids for their labels, in the retrainer"] = lambda: tokens.label_ids(numbers[0])
    for name in ("avro", "protobuf"):
        framing = Framing(SchemaRegistryPolicy.model_validate({"url": registry, "write": name}))
        write = partial(framing.write, name, Transaction, named)
        steps[f"{name.title()}: reading, on top of JSON"] = partial(framing.read_all, write(), True)
        steps[f"{name.title()}: writing, on top of JSON"] = write
    return {name: microseconds(work, 200 if size == 1 else 1) / size for name, work in steps.items()}


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    # As in a worker.
    gc.set_threshold(200_000)
    with stand_in_server() as registry:
        busy, alone = costs(ROWS, registry.url), costs(1, registry.url)
    print(f"| Step | µs a record, in a batch of {ROWS:,} | µs for a batch of one |\n|---|---|---|")
    for name in busy:
        print(f"| {name} | {busy[name]:.3f} | {alone[name]:.0f} |")


if __name__ == "__main__":
    main()

"""The yardstick: consume, decode, encode and produce in Kafka transactions, with a Python object for each record."""

import gc
import sys
from operator import attrgetter
from typing import Any

import msgspec
from confluent_kafka import Message

from fraudstream.settings import load_settings
from fraudstream_core.kafka.cluster import Kafka
from fraudstream_core.kafka.commits import in_background
from fraudstream_core.kafka.records import Commit, Records, TopicPartition
from fraudstream_schemas.events import Transaction


class Answer(msgspec.Struct, gc=False):
    transaction_id: str
    card_id: str | None
    event_time: object
    score: float = 0.0012345678901234
    decision: str = "allow"
    model: str = "20250303-00000000"


def main() -> None:
    kafka = Kafka(load_settings())
    topics, limit = kafka.topics, kafka.settings.worker.batch_records
    producer = kafka.open_producer(kafka.group("bare-loop"), {"compression.type": "none"})
    committed = in_background(lambda: None)
    consumer = kafka.consumer("aggregator", **{"auto.offset.reset": "earliest"})
    consumer.subscribe([topics.transactions])
    decode, encode = msgspec.json.Decoder(Transaction).decode, msgspec.json.Encoder().encode
    gc.disable()
    sys.setswitchinterval(0.001)
    while True:
        if (first := consumer.poll(0.1)) is None:
            continue
        messages: list[Any] = [first, *consumer.consume(limit - 1, 0)]
        values: list[Any] = list(map(Message.value, messages))
        payments = list(map(decode, values))
        ids, cards, times = (list(map(attrgetter(name), payments)) for name in Answer.__struct_fields__[:3])
        last: dict[Any, Any] = dict(zip(map(Message.partition, messages), messages, strict=True))
        offsets = {TopicPartition(topics.transactions, n): Commit(each.offset() + 1) for n, each in last.items()}
        answers = list(map(encode, map(Answer, ids, cards, times)))
        committed.result()
        producer.begin()
        producer.send_offsets(offsets, consumer.consumer_group_metadata())
        producer.send(Records(topics.decisions, answers, cards))
        committed = in_background(producer.commit)


if __name__ == "__main__":
    main()

"""Whatever is written to a topic that we read, every role goes on."""

import random

import pyarrow as pa

from fraudstream_core.kafka import headers
from fraudstream_schemas.codecs.arrow import to_arrow
from fraudstream_schemas.codecs.json import encode
from fraudstream_schemas.control import OutcomeChanges, to_chunks
from fraudstream_schemas.time import to_datetime
from tests.support.detector import eventually
from tests.support.rows import NOON_MS, NOW_MS, batch_of, payment


def test_no_bytes_on_any_topic_stop_a_role(detector):
    rng, batch = random.Random(1), to_arrow(batch_of([payment("stray")]))
    junk = [None, b"", b"null", b"[" * 100_000, b'{"type": "release"}', b'{"format": "1"}', b"x" * 300_000]
    junk += [rng.randbytes(rng.randrange(200)) for _ in range(50)]
    junk += [batch[:cut] for cut in range(0, len(batch) - 8, 97)] + [to_arrow(pa.record_batch({"other": [1]}))]
    label = b'{"transaction_id": "a", "is_fraud": true, "reported_at": "%s"}'
    junk += [label % time for time in (b"0001-01-01T00:00:00+14:00", b"9999-12-31T23:59:59-14:00")]
    changes = OutcomeChanges("junk", to_datetime(NOW_MS), to_datetime(NOON_MS))
    damaged = [record for data in (batch[:900], batch, b"?") for record in (*to_chunks(changes.blob, data), changes)]

    topics, producer = detector.topics, detector.kafka.producer()
    for topic in (topics.transactions, topics.labels, topics.features, topics.control, detector.kafka.history_topic):
        for value in junk:
            names = (headers.SOURCE, headers.SOURCE_OFFSET, headers.SCORED, headers.CONTROL)
            record_headers = [(name, rng.choice([b"0", b"1", None, rng.randbytes(3)])) for name in names]
            producer.produce(topic, value, b"junk", partition=0, headers=record_headers)
    for value in encode(damaged):
        producer.produce(topics.control, value, b"junk")
    producer.flush()
    roles = [detector.start("aggregator"), detector.start("scorer", "retrainer")]
    detector.send([payment("a")])

    assert [each["transaction_id"] for each in detector.wait_for(topics.decisions, 1)] == ["a"]
    for role, topic in (("scorer", topics.features), ("retrainer", topics.features), ("retrainer", topics.labels)):
        eventually(lambda: not roles[1].running or not detector.kafka.lag(role, topic))  # noqa: B023
    detector.drain()
    origins = [letter["topic"] for letter in detector.read(topics.dead_letters)]
    # A tombstone is no fault on the bank's topics.
    counts = [origins.count(topic) for topic in (topics.transactions, topics.labels, topics.features)]
    assert counts == [len(junk) - 1, len(junk) - 1, len(junk)]
    assert [role.stop() for role in roles] == [0, 0]

"""Partitions that are added while the detector runs are taken up without a restart."""

import json
from contextlib import closing

from confluent_kafka.admin import NewPartitions

from fraudstream_core.kafka.records import Records
from fraudstream_core.kafka.transport import BEGINNING
from tests.support.detector import eventually, wait_for_log
from tests.support.rows import payment


def _grow(kafka, topic, count):
    kafka.admin.create_partitions([NewPartitions(topic, count)])[topic].result()


def test_a_worker_a_producer_and_a_reader_take_up_new_partitions(detector):
    kafka, topic, worker = detector.kafka, detector.topics.transactions, detector.start("aggregator", "scorer")
    with closing(kafka.open_producer()) as producer, closing(kafka.open_reader()) as reader:
        reader.assign(dict.fromkeys(kafka.topic_partitions(topic), BEGINNING))
        producer.send(Records(topic, [json.dumps(payment("old", card="old"))], ["old"], [0]))
        assert (producer.flush(30), kafka.partition_count(topic)) == (None, 3)
        detector.wait_for(detector.topics.decisions, 1)
        _grow(kafka, topic, 5)
        producer.send(Records(topic, [json.dumps(payment("new", card="new"))], ["new"], [4]))
        assert producer.flush(30) is None

        # Left to itself, the client would look for new partitions every five minutes.
        assert len(detector.wait_for(detector.topics.decisions, 2)) == 2
        wait_for_log(worker, "partitions [0, 1, 2, 3, 4]")
        assert eventually(reader.assign_new_partitions) == [(topic, 3), (topic, 4)]
        eventually(lambda: any(4 in batch.partitions for batch in reader.poll(1).values()))
        eventually(lambda: kafka.partition_count(topic) == 5)

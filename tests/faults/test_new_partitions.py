"""Partitions that are added while the detector runs are taken up without a restart."""

import json
from contextlib import closing

from confluent_kafka.admin import NewPartitions as MorePartitions

from fraudstream_core.kafka.new_partitions import NewPartitions
from fraudstream_core.kafka.producer import Records, Sender
from tests.support.detector import eventually, wait_for_log
from tests.support.rows import payment


def _grow(kafka, topic, count):
    kafka.admin.create_partitions([MorePartitions(topic, count)])[topic].result()


def test_a_worker_a_sender_and_a_reader_take_up_new_partitions(detector):
    kafka, topic, worker = detector.kafka, detector.topics.transactions, detector.start("aggregator", "scorer")
    with closing(Sender(kafka)) as sender, closing(kafka.reader(topic)) as reader:
        new_partitions = NewPartitions(kafka, reader, [topic])
        sender.send(Records(topic, [json.dumps(payment("old", card="old"))], ["old"], [0]))
        assert (sender.trouble(30), kafka.partition_count(topic)) == (None, 3)
        detector.wait_for(detector.topics.decisions, 1)
        _grow(kafka, topic, 5)
        sender.send(Records(topic, [json.dumps(payment("new", card="new"))], ["new"], [4]))
        assert sender.trouble(30) is None

        # Left to itself, the client would look for new partitions every five minutes.
        assert len(detector.wait_for(detector.topics.decisions, 2)) == 2
        wait_for_log(worker, "partitions [0, 1, 2, 3, 4]")
        assert eventually(new_partitions.assign) == [(topic, 3), (topic, 4)]
        assert {message.partition() for message in reader.consume(2, 60)} == {0, 4}
        eventually(lambda: kafka.partition_count(topic) == 5)

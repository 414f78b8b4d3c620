"""What the batch calls must withstand on a real broker, beyond the transport's contract."""

import gc
from contextlib import closing
from random import Random

import psutil
import pyarrow as pa
import pytest

from fraudstream_core.kafka import headers, librdkafka
from fraudstream_core.kafka.commits import Committer
from fraudstream_core.kafka.records import OutputBatch, Records, TopicPartition
from fraudstream_core.kafka.transport import BEGINNING, KafkaFailure
from fraudstream_schemas.errors import FraudstreamError
from tests.support.detector import eventually


def test_a_library_that_lacks_a_call_is_refused_with_advice(monkeypatch):
    monkeypatch.setitem(librdkafka._SIGNATURES, "rd_kafka_absent", (None,))
    with pytest.raises(FraudstreamError, match=r"confluent-kafka .*rd_kafka_absent.*Install"):
        librdkafka.load.__wrapped__()


@pytest.mark.parametrize("field", [None, 1])
def test_a_client_that_is_laid_out_otherwise_is_refused_before_its_field_is_followed(monkeypatch, field):
    monkeypatch.setattr(librdkafka, "_first_field", lambda _: field)
    with pytest.raises(FraudstreamError, match="do not begin with librdkafka's handle"):
        librdkafka.load.__wrapped__()


def test_any_keys_values_and_headers_come_back_as_they_were_sent(detector):
    random, topic, producer, expected = Random(0), detector.topics.labels, detector.kafka.producer(), []
    names = [headers.CONTROL, headers.SCHEMA_ID, headers.SOURCE, headers.SOURCE + "x", "", "é"]

    def some_bytes():
        return random.choice([None, b"", random.randbytes(random.choice([1, 9, 3_000]))])

    for _ in range(2_000):
        key, value = some_bytes(), some_bytes()
        sent = [(name, some_bytes()) for name in random.choices(names, k=random.choice([0, 0, 1, 8]))]
        producer.produce(topic, value, key, headers=sent)
        expected.append((key, value, [dict(sent).get(name) for name in names[:3]]))
    assert producer.flush(30) == 0
    read = detector.kafka.read_all(topic)
    assert [(each.key, each.value, list(map(each.headers.get, names[:3]))) for each in read] == expected


def test_a_partitions_error_is_raised_with_its_cause(detector):
    with closing(detector.kafka.open_reader({"auto.offset.reset": "error"})) as reader:
        reader.assign({TopicPartition(detector.topics.labels, 0): 1_000})
        with pytest.raises(KafkaFailure, match="Offset out of range"):
            reader.poll(30)


def test_arguments_that_the_c_functions_would_crash_on_are_refused(detector):
    with closing(detector.kafka.open_reader()) as reader:
        with pytest.raises(KafkaFailure, match="cannot open the topic"):
            reader.assign({TopicPartition("x" * 600, 0): 0})
        with pytest.raises(ValueError, match="room for a record"):
            reader.poll(0, limit=0)


def test_a_reader_with_unread_records_can_be_closed_or_dropped(detector):
    topic = detector.topics.labels
    with closing(detector.kafka.open_producer()) as producer:
        producer.send(Records(topic, [b"v"] * 100))
        assert producer.flush(30) is None
    closed, dropped = detector.kafka.open_reader(), detector.kafka.open_reader()
    for reader in (closed, dropped):
        reader.assign({TopicPartition(topic, 0): BEGINNING})
        assert len(reader.poll(30, limit=1)[topic]) == 1
    closed.close()
    closed.close()
    with pytest.raises(RuntimeError, match="closed"):
        closed.poll(0)
    threads = psutil.Process().num_threads()
    del reader, dropped
    gc.collect()
    eventually(lambda: psutil.Process().num_threads() < threads)


@pytest.mark.slow
def test_memory_is_flat_while_batches_are_written_and_read(detector):
    kafka, topic, rows, sizes = detector.kafka, detector.topics.decisions, 20_000, []
    records = Records(topic, pa.array([bytes(200)] * rows), pa.array(map(str, range(rows))))
    with closing(Committer(kafka, kafka.group("test"))) as committer, closing(kafka.open_reader()) as reader:
        reader.assign(dict.fromkeys(kafka.topic_partitions(topic), BEGINNING))
        for _ in range(100):
            committer.commit(OutputBatch([records]))
            committer.wait()
            unread = rows
            while unread:
                unread -= len(reader.poll(30, rows)[topic])
            sizes.append(psutil.Process().memory_info().rss)
    # A leak of each message would add 400 MB.
    assert sizes[-1] - sizes[20] < 40e6

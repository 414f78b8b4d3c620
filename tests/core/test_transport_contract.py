"""What every transport must do. Each test runs in memory and on a real broker."""

import time
from collections import Counter
from contextlib import ExitStack, closing

import pyarrow as pa
import pytest

from fraudstream_core.kafka import headers
from fraudstream_core.kafka.commits import Committer, transaction
from fraudstream_core.kafka.records import Commit, OutputBatch, Records, TopicPartition
from fraudstream_core.kafka.transport import BEGINNING, END, Fenced, KafkaFailure
from fraudstream_schemas.errors import Unreachable
from tests.support.detector import eventually


@pytest.fixture(params=["memory", pytest.param("kafka", marks=pytest.mark.servers)])
def kafka(request):
    return request.getfixturevalue("memory") if request.param == "memory" else request.getfixturevalue("detector").kafka


@pytest.fixture
def topic(kafka):
    return kafka.topics.transactions


@pytest.fixture
def opened():
    with ExitStack() as stack:
        yield lambda client: stack.enter_context(closing(client))


def send(kafka, *batches):
    with closing(kafka.open_producer()) as producer:
        for records in batches:
            producer.send(records)
        assert producer.flush(30) is None


def begun(kafka, name, records):
    producer = kafka.open_producer(kafka.group(name), {"transaction.timeout.ms": 120_000})
    producer.begin()
    producer.send(records)
    assert producer.flush(30) is None
    return producer


def values(kafka, topic, **options):
    return [record.value for record in kafka.read_all(topic, **options)]


def polled(poll, count):
    records = []
    eventually(lambda: records.extend(poll()) or len(records) >= count)
    return records


class Listener:
    def __init__(self, kafka, topic, reads=True):
        self.events, self.partitions, self._reads = [], [], reads
        self.member = kafka.join_group("aggregator", topic, self)

    def on_assign(self, partitions):
        self.events.append("assign")
        self.partitions, self.group_metadata = partitions, self.member.group_metadata()
        commits = self.member.commits(partitions)
        return {each: commits.get(each, Commit(0)).offset for each in partitions if self._reads}

    def on_revoke(self):
        self.events.append("revoke")
        self.partitions = []

    on_lost = on_revoke

    def close(self):
        self.member.close()

    def poll(self):
        return self.member.poll(0.02, 100)

    def assigned(self):
        eventually(lambda: (self.poll(), self.partitions)[1])
        return self


def test_records_come_back_as_columns(kafka, topic):
    before_ms = time.time() * 1000 - 1
    send(
        kafka,
        Records(topic, [b"one", None, b""], ["a", "b", None], [2, 2, 2]),
        Records(topic, [b"\xff"], ["c"], [2], {headers.CONTROL: "7", "trace": "unread"}),
    )
    records = list(kafka.read_all(topic))
    assert [(each.partition, each.offset, each.key, each.value) for each in records] == [
        (2, 0, b"a", b"one"),
        (2, 1, b"b", None),
        (2, 2, None, b""),
        (2, 3, b"c", b"\xff"),
    ]
    assert list(map(headers.numbers, records)) == [{}, {}, {}, {headers.CONTROL: 7}]
    assert all(before_ms <= each.timestamp_ms <= time.time() * 1000 for each in records)
    assert max(headers.highest(batch, headers.CONTROL) for batch in kafka.read_batches(topic)) == 7
    assert (kafka.offsets(topic), kafka.offsets(topic, end=False)) == ({0: 0, 1: 0, 2: 4}, {0: 0, 1: 0, 2: 0})
    assert values(kafka, topic, starts={2: 3}) == [b"\xff"]


def test_arrow_columns_are_sent_as_lists_are(kafka, topic):
    keys, sent = ["skipped", "a", "", None, "é", "a"], [b"skipped", b"one", None, b"", b"\0\xff", b"two"]
    with transaction(kafka, "test") as output:
        output.add(Records(topic, pa.array(sent)[1:], pa.array(keys)[1:]))
        output.add(Records(topic, pa.array([b""]), pa.array([""])))
    records = list(kafka.read_all(topic, await_open=True))
    expected = [(b"a", b"one"), (b"", None), (None, b""), ("é".encode(), b"\0\xff"), (b"a", b"two"), (b"", b"")]
    assert Counter((each.key, each.value) for each in records) == Counter(expected)
    of_a = [(each.partition, each.value) for each in records if each.key == b"a"]
    assert of_a == [(*kafka.partitions_of(["a"], 3), value) for value in (b"one", b"two")]


def test_columns_keep_their_order_through_a_queue_that_is_too_small_for_them(kafka, topic, opened):
    producer = opened(kafka.open_producer(kafka.group("test"), {"queue.buffering.max.messages": 40}))
    sent = [b"%d" % number for number in range(300)]
    producer.begin()
    producer.send(Records(topic, pa.array(sent), pa.array(["card"] * 300)))
    producer.commit()
    assert values(kafka, topic, await_open=True) == sent


def test_a_key_goes_to_the_partition_that_is_predicted_and_delivery_is_reported(kafka, topic, opened):
    keys, deliveries = [f"card-{number}" for number in range(30)], []
    producer = opened(kafka.open_producer(options={"delivery.report.only.error": False}))
    producer.send(Records(topic, [b"v"] * 30, keys), lambda *delivery: deliveries.append(delivery))
    assert (producer.flush(30), producer.unsent) == (None, 0)
    records = list(kafka.read_all(topic))
    assert {each.key.decode(): each.partition for each in records} == dict(
        zip(keys, kafka.partitions_of(keys, 3), strict=True)
    )
    assert sorted(deliveries) == sorted((None, each.partition, each.offset) for each in records)


def test_a_missing_topic_is_named(kafka):
    assert kafka.missing_topics() == []
    assert kafka.topic_id(kafka.topics.labels) != kafka.topic_id(kafka.topics.alerts)
    with pytest.raises(Unreachable, match="no topic absent"):
        kafka.partitions("absent")


def test_an_open_transaction_hides_what_follows_and_an_aborted_one_is_never_read(kafka, topic, opened):
    send(kafka, Records(topic, [b"before"], None, [0]))
    aborted = begun(kafka, "first", Records(topic, [b"aborted"], None, [0]))
    send(kafka, Records(topic, [b"after"], None, [0]))
    assert values(kafka, topic) == [b"before"]
    assert (kafka.offsets(topic)[0], kafka.offsets(topic, stable=True)[0]) == (3, 1)
    aborted.close()
    opened(begun(kafka, "second", Records(topic, [b"committed"], None, [0]))).commit()
    assert values(kafka, topic, await_open=True) == [b"before", b"after", b"committed"]
    # Each transaction's marker takes an offset.
    eventually(lambda: kafka.offsets(topic, stable=True)[0] == 6)


def test_taking_a_transactional_id_fences_its_holder_and_aborts_its_records(kafka, topic, opened):
    zombie = opened(begun(kafka, "shared", Records(topic, [b"zombie"], None, [0])))
    with transaction(kafka, "shared") as output:
        output.add(Records(topic, [b"successor"], None, [0]))
    with pytest.raises(Fenced):
        zombie.commit()
    assert values(kafka, topic, await_open=True) == [b"successor"]


def test_a_transactional_producer_sends_nothing_outside_a_transaction(kafka, topic, opened):
    producer = opened(kafka.open_producer(kafka.group("test")))
    with pytest.raises(KafkaFailure):
        producer.send(Records(topic, [b"outside"]))
    with pytest.raises(KafkaFailure):
        producer.commit()


@pytest.mark.parametrize("column", [list, pa.array])
def test_a_record_that_is_too_large_fails_its_whole_transaction_and_names_the_topic(kafka, topic, column):
    with pytest.raises(Unreachable, match=f"too large for {topic}"), transaction(kafka, "large") as output:
        output.add(Records(kafka.topics.labels, [b"small"]))
        output.add(Records(topic, column([b"before", bytes(2**21), b"after"]), column(["a", "a", "a"])))
    assert values(kafka, kafka.topics.labels, await_open=True) == values(kafka, topic, await_open=True) == []


def test_a_reader_follows_its_positions_past_markers_and_knows_the_ends(kafka, topic, opened):
    first, second, labels = TopicPartition(topic, 0), TopicPartition(topic, 1), TopicPartition(kafka.topics.labels, 0)
    with transaction(kafka, "test") as output:
        output.add(Records(topic, [b"a", b"b", b"old"], None, [0, 0, 1]))
        output.add(Records(labels.topic, [b"label"]))
    eventually(lambda: kafka.offsets(topic, stable=True) == {0: 3, 1: 2, 2: 0})
    reader = opened(kafka.open_reader())
    reader.assign({first: 1, second: END, labels: BEGINNING})

    def poll():
        return [record.value for batch in reader.poll(0.02, limit=1).values() for record in batch]

    assert sorted(polled(poll, 2)) == [b"b", b"label"]
    eventually(lambda: poll() or reader.at_end == {first, second, labels})
    assert (reader.positions, reader.poll(0.02)) == ({first: 3, second: 2, labels: 2}, {})
    reader.unassign(first)
    send(kafka, Records(topic, [b"unassigned", b"new"], None, [0, 1]))
    assert polled(poll, 1) == [b"new"]
    assert reader.positions == {second: 3, labels: 2}


def test_a_partition_that_is_unassigned_and_assigned_at_once_is_read_from_its_new_start(kafka, topic, opened):
    send(kafka, Records(topic, [b"a", b"b", b"c"], None, [0, 0, 0]))
    reader, tp = opened(kafka.open_reader({"fetch.wait.max.ms": 5})), TopicPartition(topic, 0)
    for start in [0, 2, 1] * 3:
        reader.assign({tp: start})
        assert polled(lambda: reader.poll(0.02, limit=1).get(topic, ()), 1)[0].offset == start
        reader.unassign(tp)


def test_offsets_commit_with_the_outputs_and_a_new_member_starts_from_them(kafka, topic, opened):
    send(kafka, Records(topic, [b"a", b"b", b"c"], None, [1, 1, 1]))
    with closing(Listener(kafka, topic)) as first:
        assert [each.value for each in polled(first.poll, 3)] == [b"a", b"b", b"c"]
        assert (first.member.positions()[1], first.member.lag(), kafka.members("aggregator")) == (3, 0, 1)
        committer, calls = opened(Committer(kafka, kafka.group("worker"))), []
        offsets = {TopicPartition(topic, 1): Commit(2, "metadata")}
        output = OutputBatch([Records(kafka.topics.decisions, [b"out"])], offsets, [lambda: calls.append("committed")])
        committer.commit(output, first.group_metadata)
        committer.wait()
    assert calls == ["committed"]
    assert kafka.commits("aggregator", topic, await_open=True) == {1: Commit(2, "metadata")}
    assert (values(kafka, kafka.topics.decisions, await_open=True), kafka.lag("aggregator", topic)) == ([b"out"], 1)
    assert [each.value for each in polled(opened(Listener(kafka, topic)).poll, 1)] == [b"c"]


def test_a_paused_partition_gives_nothing_and_a_seek_gives_its_records_again(kafka, topic, opened):
    listener = opened(Listener(kafka, topic)).assigned()
    send(kafka, Records(topic, [b"a", b"b"], None, [0, 0]))
    polled(listener.poll, 2)
    listener.member.pause([0])
    listener.member.seek(0, 1)
    send(kafka, Records(topic, [b"other"], None, [1]))
    assert [each.value for each in polled(listener.poll, 1)] == [b"other"]
    listener.member.resume([0])
    assert [each.value for each in polled(listener.poll, 1)] == [b"b"]


def test_a_position_goes_back_with_a_seek_and_never_passes_an_unread_record(kafka, topic, opened):
    send(kafka, Records(topic, [b"v"] * 10, None, [0] * 10))
    member = opened(listener := Listener(kafka, topic)).member
    polled(listener.poll, 10)
    member.seek(0, 2)
    read = polled(lambda: member.poll(0.02, 3), 1)
    assert [each.offset for each in read] == list(range(2, member.positions()[0]))


def test_a_partition_without_a_start_is_held_but_not_read(kafka, topic, opened):
    listener = opened(Listener(kafka, topic, reads=False)).assigned()
    send(kafka, Records(topic, [b"a"], None, [0]))
    assert (listener.partitions, len(listener.member.poll(0.3))) == ([0, 1, 2], 0)


def test_members_share_the_partitions_and_an_outdated_assignment_cannot_commit(kafka, topic, opened):
    first = opened(Listener(kafka, topic)).assigned()
    outdated, second = first.group_metadata, opened(Listener(kafka, topic))
    eventually(lambda: (first.poll(), second.poll(), first.partitions and second.partitions)[2])
    assert sorted(first.partitions + second.partitions) == [0, 1, 2]
    assert first.events == ["assign", "revoke", "assign"]
    committer = opened(Committer(kafka, kafka.group("worker")))
    with pytest.raises(KafkaFailure):
        committer.commit(OutputBatch(offsets={TopicPartition(topic, 0): Commit(1)}), outdated)
        committer.wait()
    assert kafka.commits("aggregator", topic) == {}


def test_poll_raises_the_listeners_error(kafka, topic, opened):
    listener = opened(Listener(kafka, topic))
    listener.on_assign = lambda partitions: 1 / 0
    with pytest.raises(ZeroDivisionError):
        listener.assigned()


def test_a_send_that_reports_its_delivery_never_waits_for_room(detector, opened):
    """The HTTP API sends on its event loop."""
    producer = opened(detector.kafka.open_producer(options={"queue.buffering.max.messages": 1, "linger.ms": 5_000}))
    with pytest.raises(KafkaFailure, match="queue is full"):
        producer.send(Records(detector.topics.transactions, [b"a", b"b"]), lambda *_: None)

"""The worker loop, on the in-memory transport."""

from contextlib import nullcontext
from threading import Event

import pytest

from fraudstream_core.kafka.commits import transaction
from fraudstream_core.kafka.records import Commit, OutputBatch, Records, TopicPartition
from fraudstream_core.worker.loop import OffsetGap, Worker
from fraudstream_core.worker.processor import Processed, Processor, output_with_offsets
from fraudstream_schemas.errors import Unreachable
from tests.core.roles import running


class Copier(Processor):
    """Copies each value to the decisions topic. `before_output` runs between a poll and its commit."""

    role, ready = "aggregator", True

    def __init__(self, kafka):
        self.topic, self._decisions = kafka.topics.transactions, kafka.topics.decisions
        self.events, self.partitions, self.before_output = [], [], lambda: None

    def on_assign(self, partitions, assignments):
        self.partitions = partitions
        return super().on_assign(partitions, assignments)

    def process(self, batch):
        if not self.ready:
            self.events.append("paused")
            return Processed(OutputBatch(), {each: offsets.start for each, offsets in batch.offset_ranges().items()})
        self.before_output()
        output = output_with_offsets(batch)
        output.add(Records(self._decisions, [record.value for record in batch]))
        return Processed(output)

    def on_revoke(self, cleanly):
        self.events.append("revoked" if cleanly else "dropped")
        self.partitions = []


def worker(kafka, processor, skip_gap=False):
    return running(lambda health, stop: Worker(kafka, lambda: nullcontext(processor), health, skip_gap).run(stop))


def send(kafka, numbers):
    values = [b"%d" % number for number in numbers]
    kafka.open_producer().send(Records(kafka.topics.transactions, values, None, [number % 3 for number in numbers]))


def copied(kafka):
    return sorted(int(record.value) for record in kafka.read_all(kafka.topics.decisions))


def once(action):
    actions = [action]
    return lambda: actions and actions.pop()()


def test_a_restarted_worker_goes_on_from_its_last_commit(memory):
    for numbers in (range(10), range(10, 20)):
        send(memory, numbers)
        with worker(memory, processor := Copier(memory)) as until:
            until(lambda: copied(memory) == list(range(numbers.stop)))  # noqa: B023
        assert processor.events[0] == "revoked"
    assert memory.committed("aggregator", memory.topics.transactions) == {0: 7, 1: 7, 2: 6}


def test_an_outage_between_poll_and_commit_loses_and_repeats_nothing(memory):
    def fail():
        raise Unreachable("down")

    send(memory, range(10))
    processor = Copier(memory)
    processor.before_output = once(fail)
    with worker(memory, processor) as until:
        until(lambda: len(copied(memory)) >= 10)
        assert (processor.events[0], until.metric("restarts_total"), until.metric("healthy")) == ("dropped", 1, 1)
    assert copied(memory) == list(range(10))


def test_a_worker_that_was_expelled_cannot_commit_what_its_successor_has_processed(memory):
    send(memory, range(10))
    zombie, polled, resumed = Copier(memory), Event(), Event()
    zombie.before_output = once(lambda: (polled.set(), resumed.wait(30)))
    with worker(memory, zombie) as until_zombie:
        assert polled.wait(30)
        memory.groups["aggregator"][0].expel()
        with worker(memory, Copier(memory)) as until:
            until(lambda: len(copied(memory)) == 10)
        resumed.set()
        until_zombie(lambda: until_zombie.metric("restarts_total") == 1 and zombie.partitions)
    assert copied(memory) == list(range(10))


def test_a_second_worker_takes_partitions_after_a_clean_revocation_and_hands_them_back(memory):
    first, second = Copier(memory), Copier(memory)
    with worker(memory, first) as until:
        send(memory, range(10))
        until(lambda: first.partitions == [0, 1, 2])
        with worker(memory, second):
            send(memory, range(10, 20))
            until(lambda: (first.partitions, second.partitions) == ([0, 2], [1]))
            send(memory, range(20, 30))
        send(memory, range(30, 40))
        until(lambda: len(copied(memory)) >= 40)
        assert (first.events[0], until.metric("restarts_total")) == ("revoked", 0)
    assert copied(memory) == list(range(40))


def test_paused_records_are_not_committed_and_are_read_again_once_the_processor_is_ready(memory):
    send(memory, range(6))
    processor = Copier(memory)
    processor.ready = False
    with worker(memory, processor) as until:
        until(lambda: until.metric("waiting_partitions") == 3)
    assert (processor.events.count("paused"), memory.committed("aggregator", processor.topic)) == (1, {})
    with worker(memory, processor) as until:
        until(lambda: processor.events.count("paused") == 2)
        processor.ready = True
        until(lambda: len(copied(memory)) >= 6)
    assert copied(memory) == list(range(6))


def test_offsets_are_committed_past_the_markers_of_a_transactional_producer(memory):
    with transaction(memory, "bank") as output:
        output.add(Records(memory.topics.transactions, [b"1"], None, [1]))
    with worker(memory, Copier(memory)) as until:
        until(lambda: memory.committed("aggregator", memory.topics.transactions) == {1: 2})


def test_a_committed_offset_past_the_end_stops_the_worker(memory):
    memory.group_offsets["aggregator", TopicPartition(memory.topics.transactions, 2)] = Commit(5)
    with (
        pytest.raises(OffsetGap, match="offset 5 lies past the end of partition 2"),
        worker(memory, Copier(memory)) as until,
    ):
        until(lambda: False)


def test_deleted_records_stop_the_worker_unless_it_may_skip_them(memory, monkeypatch):
    send(memory, range(9))
    topic, offsets = memory.topics.transactions, memory.offsets
    memory.group_offsets["aggregator", TopicPartition(topic, 0)] = Commit(1)
    monkeypatch.setattr(
        memory, "offsets", lambda name, end=True, stable=False: offsets(name, end, stable) | ({} if end else {0: 2})
    )
    with pytest.raises(OffsetGap, match="Offsets 1 to 1 of partition 0"), worker(memory, Copier(memory)) as until:
        until(lambda: False)
    with worker(memory, Copier(memory), skip_gap=True) as until:
        until(lambda: copied(memory) == [1, 2, 4, 5, 6, 7, 8])

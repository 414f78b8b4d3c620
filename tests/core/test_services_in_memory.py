"""The scorer's and the retrainer's loops, on the in-memory transport."""

import json
from contextlib import ExitStack
from copy import copy
from functools import partial

import pytest

from fraudstream.offline.driver import FastPath
from fraudstream_core.control.listener import ControlListener
from fraudstream_core.control.records import publish_control
from fraudstream_core.kafka.commits import Committer, transaction
from fraudstream_core.kafka.records import Records
from fraudstream_core.pan.key_check import checked_tokens
from fraudstream_core.worker.loop import Worker
from fraudstream_core.worker.outputs import FeatureWriter
from fraudstream_retrainer.service import run_retrainer
from fraudstream_retrainer.store.data_dir import DataDir
from fraudstream_retrainer.store.history import History
from fraudstream_retrainer.store.tokenise import ArchiveTokeniser
from fraudstream_schemas.control import Barrier
from fraudstream_schemas.errors import Unreachable
from fraudstream_schemas.time import day_start, to_datetime
from fraudstream_scorer.service import open_scorer
from tests.core.roles import running
from tests.support.rows import NOON_MS, batch_of, payment


def scorer(kafka):
    def run(health, stop):
        Worker(kafka, partial(open_scorer, kafka, kafka.settings.features, health), health).run(stop)

    return running(run)


def retrainer(kafka):
    return running(partial(run_retrainer, kafka))


def send_features(kafka, names, source_offset):
    features = FastPath(kafka.settings).features(batch_of([payment(name, card=name) for name in names]))
    with transaction(kafka, "aggregator") as output:
        FeatureWriter(kafka, scored=False).add(output, features, 0, source_offset, 0)


def read(kafka, topic):
    return [json.loads(record.value) for record in kafka.read_all(topic)]


def archived(kafka):
    history = DataDir(kafka.settings.home).history(0)
    return sorted(
        name for day in history.transactions.days() for name in history.rows(day)["transaction_id"].to_pylist()
    )


def test_the_scorer_waits_for_a_model_and_then_decides_each_row_once(memory, first_model):
    send_features(memory, "ab", 2)
    memory.open_producer().send(Records(memory.topics.features, [b"no batch"], None, [1]))
    with scorer(memory) as until:
        until(lambda: until.metric("waiting_partitions") == 2)
        publish_control(memory, first_model.records("first"))
        until(lambda: until.metric("decision_latency_seconds_count") == 2 and read(memory, memory.topics.dead_letters))
        until(lambda: not memory.lag("scorer", memory.topics.features))
    assert sorted(each["transaction_id"] for each in read(memory, memory.topics.decisions)) == ["a", "b"]
    assert [each["cause"] for each in read(memory, memory.topics.dead_letters)] == ["malformed"]


def test_the_retrainer_acknowledges_a_barrier_only_once_it_has_archived_all_before_it(memory, first_model):
    publish_control(memory, [*first_model.records("first"), Barrier("b-1", to_datetime(NOON_MS), {0: 3}, {})])
    with ControlListener(memory) as listener, scorer(memory), retrainer(memory) as until:
        send_features(memory, "ab", 2)
        until(lambda: until.metric("archived_rows_total") == 2)
        listener.catch_up()
        assert listener.acknowledged_id == ""
        send_features(memory, "c", 3)
        until(lambda: listener.acknowledged_id == "b-1")
    assert archived(memory) == ["a", "b", "c"]


@pytest.mark.parametrize("kafka_commits", [False, True])
def test_the_retrainer_publishes_once_whichever_side_of_the_commit_an_outage_falls(memory, monkeypatch, kafka_commits):
    memory.open_producer().send(Records(memory.topics.labels, [b"no label"]))
    publish_control(memory, [Barrier("b-1", to_datetime(NOON_MS), {}, {0: 1})])
    commit = Committer.commit

    def failing(committer, output, *group_metadata):
        if not any(records.topic == memory.topics.dead_letters for records in output.records):
            return commit(committer, output, *group_metadata)
        monkeypatch.setattr(Committer, "commit", commit)
        if kafka_commits:
            commit(committer, output, *group_metadata)
        raise Unreachable("down")

    monkeypatch.setattr(Committer, "commit", failing)
    with retrainer(memory) as until:
        until(lambda: until.metric("restarts_total") == 1 and until.metric("closed_until_seconds"))
    assert [(each["topic"], each["offset"]) for each in read(memory, memory.topics.dead_letters)] == [
        (memory.topics.labels, 0)
    ]


def test_a_second_retrainer_stands_by_until_the_leader_stops(memory, tmp_path):
    elsewhere = copy(memory)
    elsewhere.settings = memory.settings.model_copy(update={"home": tmp_path / "other"})
    with ExitStack() as first:
        until = first.enter_context(retrainer(memory))
        until(lambda: until.metric("leading") == 1)
        with retrainer(elsewhere) as until_second:
            until_second(lambda: until_second.metric("leading") == 0)
            first.close()
            until_second(lambda: until_second.metric("leading") == 1)


def send_scored(kafka, name, partition):
    with transaction(kafka, "scorer") as output:
        FeatureWriter(kafka, scored=True).add(output, batch_of([payment(name)]), partition, 1, 0)


def test_the_retrainer_archives_a_partition_that_is_added_while_it_runs(memory):
    send_scored(memory, "old", 0)
    with retrainer(memory) as until:
        until(lambda: until.metric("archived_rows_total") == 1)
        memory.logs[memory.topics.features].append([])
        send_scored(memory, "new", 3)
        until(lambda: until.metric("archived_rows_total") == 2)
    assert (archived(memory), memory.offsets(memory.topics.features)[3]) == (["new", "old"], 2)


def test_an_import_that_arrives_while_another_is_merged_is_tokenised_too(memory, monkeypatch):
    home, tokenise_folder = DataDir(memory.settings.home), ArchiveTokeniser.tokenise_folder

    def submit(name):
        with home.staging_folder() as folder:
            history = History(folder, 0)
            history.transactions.add(batch_of([payment(name, card="4012888888881881")]))
            history.flush(1)
            home.submit_import(folder)

    def interrupted(tokeniser, folder):
        tokenise_folder(tokeniser, folder)
        if folder.parent.name == "seeds":
            monkeypatch.setattr(ArchiveTokeniser, "tokenise_folder", tokenise_folder)
            submit("second")

    submit("first")
    # With a key from the start, the archive gets no second pass that would hide the fault.
    checked_tokens(memory).tokenise(batch_of([payment("any", card="4012888888881881")]))
    monkeypatch.setattr(ArchiveTokeniser, "tokenise_folder", interrupted)
    with retrainer(memory) as until:
        until(lambda: until.metric("closed_until_seconds") is not None and not home.pending_imports())
    rows = home.history(0).rows(day_start(NOON_MS))
    assert [card[:4] for card in rows["card_id"].to_pylist()] == ["tok_", "tok_"]

"""`fraudstream run`, with failpoints: `python -m tests.faults.failpoints FILE ROLE...`.

Writing `STEP SIGNAL` to the file makes the process send itself that signal when it next reaches the step.
`STEP HANG` makes the thread that reaches it wait for ever.
"""

import os
import signal
import sys
from pathlib import Path
from threading import Event

from fraudstream.cli.main import main
from fraudstream.run import watchdog
from fraudstream_aggregator.recovery import partitions
from fraudstream_aggregator.state import redis_store
from fraudstream_core.kafka import commits, producer
from fraudstream_retrainer.deployment import registry
from fraudstream_retrainer.store import archive, journal

COMMIT_STEPS = ("offsets-sent", "outputs-sent", "committed")
CHECKPOINT_STEPS = ("before-cards", "before-marker", "after-marker")
UNGUARDED = "FAILPOINTS_WITHOUT_OFFSET_GUARD"


def install_failpoints(failpoint):
    def reach(step, prepare=lambda: None):
        words = failpoint.read_text().split() if failpoint.exists() else []
        if len(words) == 2 and words[0] == step:
            prepare()
            failpoint.unlink()
            if words[1] == "HANG":
                # The committer has a deadline of its own, which must come first.
                if step != "sending-offsets":
                    watchdog.HUNG_SECONDS = 3
                Event().wait()
            os.kill(os.getpid(), signal.Signals[words[1]])

    def wrap(owner, name, before=lambda *_: None, after=lambda *_: None):
        original = getattr(owner, name)

        def wrapped(*arguments, **options):
            before(*arguments)
            result = original(*arguments, **options)
            after(*arguments)
            return result

        setattr(owner, name, wrapped)

    def sent(kafka_producer, records, *_):
        kafka_producer.has_release = getattr(kafka_producer, "has_release", False) or is_a_release(records)
        kafka_producer.has_reports = getattr(kafka_producer, "has_reports", False) or has_key(records, "frauds/")

    def committing(kafka_producer):
        reach("outputs-sent", lambda: kafka_producer.flush(5))
        if vars(kafka_producer).pop("has_release", False):
            reach("release-sent", lambda: kafka_producer.flush(5))
        if vars(kafka_producer).pop("has_reports", False):
            reach("reports-sent", lambda: kafka_producer.flush(5))

    def committed(committer, output, *_):
        reach("committed", committer.wait)
        if any(map(is_a_release, output.records)):
            reach("release-committed", committer.wait)
        if any(has_key(records, "frauds/") for records in output.records):
            reach("reports-committed", committer.wait)

    wrap(producer, "_retrying", lambda call, *_: "offsets" in call.__name__ and reach("sending-offsets"))
    wrap(producer.KafkaProducer, "send_offsets", after=lambda *_: reach("offsets-sent"))
    wrap(producer.KafkaProducer, "send", after=sent)
    wrap(producer.KafkaProducer, "commit", committing)
    wrap(commits.Committer, "commit", after=committed)
    wrap(redis_store.PartitionStore, "write", lambda *_: reach("before-cards"))
    wrap(redis_store.PartitionStore, "_write_figures", after=lambda *_: reach("before-marker"))
    wrap(redis_store.PartitionStore, "_sweep", lambda *_: reach("after-marker"))
    wrap(archive.Archive, "_write", after=lambda *_: reach("archiving"))
    wrap(registry, "write_atomically", after=lambda path, _: path.name == "manifest.json" and reach("saving-bundle"))
    wrap(journal.Journal, "write", after=lambda written, _: written.close.models and reach("journal-written"))
    if UNGUARDED in os.environ:
        wrap(partitions.Partition, "__init__", after=lambda partition, *_: setattr(partition, "committed", 0))


def is_a_release(records):
    return has_key(records, "release/")


def has_key(records, prefix):
    return records.topic.endswith("control") and any(key.startswith(prefix) for key in records.keys)


if __name__ == "__main__":
    install_failpoints(Path(sys.argv[1]))
    sys.argv[1] = "run"
    main()

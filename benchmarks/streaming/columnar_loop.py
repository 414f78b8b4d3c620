"""The limit: the product's transport, decoder and encoder in Kafka transactions, with no state and no model."""

import gc
import sys

import numpy as np
import pyarrow as pa

from benchmarks.streaming.bare_loop import Answer
from fraudstream.settings import load_settings
from fraudstream_core.kafka.cluster import Kafka
from fraudstream_core.kafka.commits import Committer
from fraudstream_core.kafka.records import Records
from fraudstream_core.serde.ingest import ingest_serde
from fraudstream_core.worker.processor import output_with_offsets
from fraudstream_schemas.codecs.json import record_keys
from fraudstream_schemas.codecs.json_rows import encode_rows
from fraudstream_schemas.columns import with_columns


class _FromTheStart:
    def on_assign(self, partitions: list[int]) -> dict[int, int]:
        return dict.fromkeys(partitions, 0)

    def on_revoke(self) -> None:
        sys.exit("The loop has lost its partitions")

    on_lost = on_revoke


def main() -> None:
    kafka = Kafka(load_settings())
    topics, limit, serde = kafka.topics, kafka.settings.worker.batch_records, ingest_serde(kafka)
    committer = Committer(kafka, kafka.group("columnar-loop"))
    member = kafka.join_group("aggregator", topics.transactions, _FromTheStart())
    answer, rng = Answer("", None, None), np.random.default_rng(0)
    gc.disable()
    sys.setswitchinterval(0.001)
    while True:
        if not (batch := member.poll(0.1, limit)):
            continue
        rows, output = serde.transactions(batch).batch, output_with_offsets(batch)
        shared = {name: pa.repeat(getattr(answer, name), len(rows)) for name in ("decision", "model")}
        rows = with_columns(rows, shared | {"score": rng.random(len(rows))})
        output.add(Records(topics.decisions, encode_rows(Answer, rows), record_keys(rows)))
        committer.commit(output, member.group_metadata())


if __name__ == "__main__":
    main()

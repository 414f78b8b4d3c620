"""Writes batches of rows to the features topic."""

from itertools import repeat

import pyarrow as pa

from fraudstream_core.kafka import headers
from fraudstream_core.kafka.records import OutputBatch, Records
from fraudstream_core.kafka.transport import Transport
from fraudstream_core.worker.sizing import batch_values


class FeatureWriter:
    def __init__(self, kafka: Transport, scored: bool) -> None:
        self._kafka, self._topic, self._scored = kafka, kafka.topics.features, scored
        self._partitions = len(kafka.partitions(self._topic))

    def add(self, output: OutputBatch, rows: pa.RecordBatch, source: int, offset: int | None, control: int) -> None:
        """Adds the rows of a `source` partition, which is processed up to `offset`, under the control topic's offset.

        An empty batch goes too, since the retrainer follows `offset` to know how far the fast path has come.
        """
        common = {headers.SOURCE: str(source), headers.CONTROL: str(control), headers.SCORED: str(int(self._scored))}
        final = common | ({headers.SOURCE_OFFSET: str(offset)} if offset else {})
        *values, last = batch_values(self._kafka, self._topic, rows)
        output.add(Records(self._topic, values, None, repeat(source % self._partitions), common))
        output.add(Records(self._topic, [last], None, [source % self._partitions], final))

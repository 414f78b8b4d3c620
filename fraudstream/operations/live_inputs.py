"""Checks a file against the live model before any of it is sent."""

from contextlib import suppress

from fraudstream.offline.input_check import require_inputs
from fraudstream_core.control.records import read_index
from fraudstream_core.kafka.cluster import Kafka
from fraudstream_producer.stream import Stream
from fraudstream_schemas.errors import BadBundle
from fraudstream_scorer.service import read_bundle


def require_live_inputs(kafka: Kafka, stream: Stream, windows_only: bool) -> None:
    if live := read_index(kafka).history().live:
        with suppress(BadBundle):  # The workers say that it is damaged, and score with the model before it.
            require_inputs(stream, read_bundle(kafka, live), windows_only)

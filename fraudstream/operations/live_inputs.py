"""Checks a file against the live model before any of it is sent."""

from contextlib import suppress

from fraudstream.bus.control import read_bundle, read_index
from fraudstream.bus.kafka import Kafka
from fraudstream.lab.input_check import require_inputs
from fraudstream_producer.stream import Stream
from fraudstream_schemas.errors import BadBundle


def require_live_inputs(kafka: Kafka, stream: Stream, windows_only: bool) -> None:
    if live := read_index(kafka).history().live:
        with suppress(BadBundle):  # The workers say that it is damaged, and score with the model before it.
            require_inputs(stream, read_bundle(kafka, live), windows_only)

"""Moves whole batches between Arrow columns and librdkafka, for which confluent-kafka makes an object a record.

The calls are librdkafka's public C API, made on confluent-kafka's own clients. The client does everything else.
"""

import ctypes
from collections.abc import Iterable
from ctypes import c_char_p, c_int, c_ssize_t, c_void_p
from functools import cache
from threading import Lock
from typing import Any

import confluent_kafka as client
import numpy as np
import pyarrow as pa
from confluent_kafka import KafkaError, KafkaException, cimpl
from llvmlite.binding import add_symbol
from numba import types

from fraudstream_core.kafka import headers
from fraudstream_core.kafka.records import BYTES, InputBatch, TopicPartition
from fraudstream_core.kernels import kernel
from fraudstream_schemas.columns import Array
from fraudstream_schemas.errors import FraudstreamError

# `rd_kafka_message_t`. Here and below, a pointer is an integer.
_MESSAGE = np.dtype(
    [("err", np.int32), ("rkt", np.intp), ("partition", np.int32)]
    + [(name, np.intp) for name in ("payload", "len", "key", "key_len")]
    + [("offset", np.int64), ("private", np.intp)],
    align=True,
)
_ANY_PARTITION, _COPY_PAYLOAD = -1, 0x2
# The result and the arguments of each function that Python calls.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "rd_kafka_name": (c_char_p, c_void_p),
    "rd_kafka_queue_new": (c_void_p, c_void_p),
    "rd_kafka_queue_get_partition": (c_void_p, c_void_p, c_char_p, c_int),
    "rd_kafka_queue_forward": (None, c_void_p, c_void_p),
    "rd_kafka_queue_destroy": (None, c_void_p),
    "rd_kafka_consume_batch_queue": (c_ssize_t, c_void_p, c_int, c_void_p, c_ssize_t),
    "rd_kafka_message_errstr": (c_char_p, c_void_p),
    "rd_kafka_topic_new": (c_void_p, c_void_p, c_char_p, c_void_p),
    "rd_kafka_topic_name": (c_char_p, c_void_p),
    "rd_kafka_topic_destroy": (None, c_void_p),
    "rd_kafka_produce_batch": (c_int, c_void_p, c_int, c_int, c_void_p, c_int),
}
# Kernels call these by name, which `load` links. One that held a function's address could not be cached.
_timestamp = types.ExternalFunction("rd_kafka_message_timestamp", types.int64(types.intp, types.intp))
_headers = types.ExternalFunction("rd_kafka_message_headers", types.intc(types.intp, types.intp))
_last_header = types.ExternalFunction("rd_kafka_header_get_last", types.intc(*[types.intp] * 4))
_destroy = types.ExternalFunction("rd_kafka_message_destroy", types.void(types.intp))
_copy = types.ExternalFunction("fraudstream_memmove", types.intp(*[types.intp] * 3))

_HEADER_NAMES = sorted(headers.READ)
_HEADER_C_STRINGS = [ctypes.create_string_buffer(name.encode()) for name in _HEADER_NAMES]
_HEADER_POINTERS = np.array(list(map(ctypes.addressof, _HEADER_C_STRINGS)), np.intp)


@cache
def load() -> ctypes.CDLL:
    """Binds the librdkafka that confluent-kafka has loaded, checks that the two fit, and compiles the kernels."""
    try:
        # A lookup in the extension module also searches the libraries that it links, wherever they were installed.
        library = ctypes.CDLL(cimpl.__file__)
        for name, (result, *arguments) in _SIGNATURES.items():
            function = getattr(library, name)
            function.restype, function.argtypes = result, arguments
        linked = {each.symbol: library[each.symbol] for each in (_timestamp, _headers, _last_header, _destroy)}
        _check_handle(library)
    except (OSError, AttributeError) as error:
        raise FraudstreamError(
            f"Cannot use the batch calls of confluent-kafka {client.__version__}: {error}. "
            "Install the version that fraudstream's constraints.txt names."
        ) from error
    for name, function in (linked | {_copy.symbol: ctypes.memmove}).items():
        add_symbol(name, ctypes.cast(function, c_void_p).value)
    nothing = np.zeros(0, np.intp)
    _describe(nothing)
    _binary_column(nothing, nothing)
    _destroy_all(nothing)
    return library


class FetchQueue:
    """Takes the records of a consumer's partitions, in place of the consumer's own queue.

    That queue keeps the rebalances and other callbacks, which confluent-kafka can run only inside its own `poll`. So no
    partition changes hands in the middle of a batch. Close this before the consumer.
    """

    _queue: int | None = None

    def __init__(self, consumer: client.Consumer) -> None:
        self._library, self._consumer, self._lock = load(), consumer, Lock()
        self._queue = self._library.rd_kafka_queue_new(_handle(consumer))

    def forward(self, tps: Iterable[TopicPartition], here: bool = True) -> None:
        """Sends these partitions' records here, or else holds them back."""
        with self._lock:
            target = self._open_queue() if here else None
            for topic, partition in tps:
                source = self._library.rd_kafka_queue_get_partition(_handle(self._consumer), topic.encode(), partition)
                if not source:
                    raise KafkaException(_cannot_open(topic))
                self._library.rd_kafka_queue_forward(source, target)
                self._library.rd_kafka_queue_destroy(source)

    def take(self, seconds: float, limit: int) -> tuple[dict[str, InputBatch], dict[TopicPartition, int]]:
        """Waits for a first record. Returns all that have arrived, by topic, and the partitions' ends among them."""
        if limit < 1:
            raise ValueError("A batch needs room for a record")
        pointers, count, consume = np.empty(limit, np.intp), 0, self._library.rd_kafka_consume_batch_queue
        with self._lock:
            try:
                # One call for all would wait until the batch was full.
                count = consume(queue := self._open_queue(), round(seconds * 1000), first := pointers.ctypes.data, 1)
                if not count:
                    return {}, {}
                count += consume(queue, 0, first + pointers.itemsize, limit - 1)
                return self._to_columns(pointers[:count])
            finally:
                if count:
                    _destroy_all(pointers[:count])

    def close(self) -> None:
        if self._queue:
            with self._lock:
                queue, self._queue = self._queue, None
                if queue:
                    self._library.rd_kafka_queue_destroy(queue)

    # A consumer that is dropped while this queue holds its records would wait for them for ever.
    __del__ = close

    def _open_queue(self) -> int:
        if not self._queue:
            raise RuntimeError("The consumer is closed")
        return self._queue

    def _to_columns(self, pointers: Array) -> tuple[dict[str, InputBatch], dict[TopicPartition, int]]:
        messages, timestamps_ms, found = _describe(pointers)
        topics, errors, batches, ends = messages["rkt"], messages["err"], {}, {}
        for row in errors.nonzero()[0].tolist():
            code, topic, partition, offset = messages[["err", "rkt", "partition", "offset"]][row].tolist()
            if code != KafkaError._PARTITION_EOF:
                reason = self._library.rd_kafka_message_errstr(int(pointers[row]))
                raise KafkaException(KafkaError(code, reason.decode(errors="replace")))
            ends[TopicPartition(self._name(topic), partition)] = offset
        unread = (errors == 0).nonzero()[0]
        while len(unread):
            same = topics[unread] == topics[unread[0]]
            rows, unread = unread[same], unread[~same]
            rows = rows[messages["partition"][rows].argsort(kind="stable")]
            name = self._name(int(topics[rows[0]]))
            batches[name] = InputBatch(
                name,
                messages["partition"][rows].astype(np.int64),
                messages["offset"][rows],
                timestamps_ms[rows],
                _binary_column(messages["key"][rows], messages["key_len"][rows]),
                _binary_column(messages["payload"][rows], messages["len"][rows]),
                {header: _binary_column(at[rows], sizes[rows]) for header, (at, sizes) in found if at[rows].any()},
            )
        return batches, ends

    def _name(self, topic: int) -> str:
        return self._library.rd_kafka_topic_name(topic).decode()


def produce(producer: client.Producer, topic: str, values: pa.Array, keys: pa.Array) -> tuple[int, KafkaError | None]:
    """Queues copies of the records, with no delivery reports. Returns how many came before the first error, and that.

    A full queue refuses all later records too. After any other error, later ones may have been queued.
    """
    library, messages = load(), np.zeros(len(values), _MESSAGE)
    values, keys = values.cast(BYTES), keys.cast(BYTES)
    messages["payload"], messages["len"] = _locate(values)
    messages["key"], messages["key_len"] = _locate(keys)
    if not (opened := library.rd_kafka_topic_new(_handle(producer), topic.encode(), None)):
        return 0, _cannot_open(topic)
    queued = library.rd_kafka_produce_batch(opened, _ANY_PARTITION, _COPY_PAYLOAD, messages.ctypes.data, len(messages))
    library.rd_kafka_topic_destroy(opened)
    if queued == len(messages):
        return queued, None
    first = int(messages["err"].nonzero()[0][0])
    return first, KafkaError(int(messages["err"][first]))


def _cannot_open(topic: str) -> KafkaError:
    return KafkaError(KafkaError._INVALID_ARG, f"The client cannot open the topic {topic}")


def _handle(of: client.Consumer | client.Producer) -> int:
    """The client's `rd_kafka_t`. That it is the object's first field is all that we assume of confluent-kafka."""
    if not (handle := _first_field(of)):
        raise RuntimeError("The Kafka client is closed")
    return handle


def _first_field(of: object) -> int | None:
    return c_void_p.from_address(id(of) + object.__basicsize__).value


def _check_handle(library: ctypes.CDLL) -> None:
    """Follows a client's first field only after seeing that it is a pointer which closing the client clears."""
    closed, probe = (client.Producer({"client.id": "probe", "log_level": 0}) for _ in range(2))
    closed.close()
    if _first_field(closed) or not _first_field(probe) or b"probe" not in library.rd_kafka_name(_handle(probe)):
        raise AttributeError("its clients do not begin with librdkafka's handle")


def _locate(column: pa.Array) -> tuple[Array, Array]:
    """The address and the size of each value. A null has the address 0."""
    _, offsets, data = column.buffers()
    bounds = np.frombuffer(offsets, np.int64, len(column) + 1, 8 * column.offset)
    # Empty values may have no buffer, and still need an address.
    addresses = bounds[:-1] + (data.address if data else offsets.address)
    if column.null_count:
        addresses[column.is_null().to_numpy(zero_copy_only=False)] = 0
    return addresses, bounds[1:] - bounds[:-1]


def _binary_column(addresses: Array, sizes: Array) -> pa.Array:
    """A copy of the values at these addresses."""
    bounds, data = np.zeros(len(sizes) + 1, np.int64), pa.allocate_buffer(int(sizes.sum()))
    nulls = _concatenate(addresses, sizes, data.address, bounds)
    valid = pa.py_buffer(np.packbits(addresses != 0, bitorder="little")) if nulls else None
    return pa.Array.from_buffers(BYTES, len(sizes), [valid, pa.py_buffer(bounds), data], nulls)


def _describe(pointers: Array) -> tuple[Array, Array, list[tuple[str, Array]]]:
    """The messages, their timestamps, and the addresses and sizes of each header that any of them has."""
    messages, timestamps_ms = np.empty(len(pointers), _MESSAGE), np.empty(len(pointers), np.int64)
    spans, seen = np.zeros((len(_HEADER_NAMES), 2, len(pointers)), np.intp), np.zeros(len(_HEADER_NAMES), bool)
    _read_messages(pointers, _HEADER_POINTERS, messages, timestamps_ms, spans, seen, np.zeros(3, np.intp))
    return messages, timestamps_ms, [(_HEADER_NAMES[each], spans[each]) for each in seen.nonzero()[0]]


@kernel
def _read_messages(
    pointers: Array, names: Array, messages: Array, timestamps_ms: Array, spans: Array, seen: Array, out: Array
) -> None:
    """`out` is room for what the C functions return by reference: a list of headers, and a value with its size."""
    at, word = out.ctypes.data, out.itemsize
    for row, pointer in enumerate(pointers):
        _copy(messages.ctypes.data + row * messages.itemsize, pointer, messages.itemsize)
        timestamps_ms[row] = _timestamp(pointer, 0)
        if messages[row]["err"] or _headers(pointer, at):
            continue
        for index, name in enumerate(names):
            if not _last_header(out[0], name, at + word, at + 2 * word):
                spans[index, 0, row], spans[index, 1, row], seen[index] = out[1], out[2], True


@kernel
def _concatenate(addresses: Array, sizes: Array, target: int, bounds: Array) -> int:
    """Copies the values end to end, notes their bounds, and returns the number of nulls."""
    nulls = 0
    for row, address in enumerate(addresses):
        bounds[row + 1] = bounds[row]
        if address:
            _copy(target + bounds[row], address, sizes[row])
            bounds[row + 1] += sizes[row]
        else:
            nulls += 1
    return nulls


@kernel
def _destroy_all(pointers: Array) -> None:
    for pointer in pointers:
        _destroy(pointer)

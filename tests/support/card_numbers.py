"""Card numbers for tests, and a search for them in whatever was written."""

import base64
import json
import re
from contextlib import closing
from functools import partial
from io import BytesIO
from itertools import count
from zipfile import ZipFile

import pyarrow as pa
import pyarrow.parquet as pq
from confluent_kafka import OFFSET_BEGINNING, TopicPartition

KEY = "a key for tests, of thirty-two characters and more"
VISA, MASTERCARD, AMEX = "4012888888881881", "5105105105105100", "378282246310005"


def is_valid(digits):
    doubled = "".join(str(int(digit) * (1 + index % 2)) for index, digit in enumerate(reversed(digits)))
    return sum(map(int, doubled)) % 10 == 0


def with_check_digit(digits):
    return next(f"{digits}{last}" for last in count() if is_valid(f"{digits}{last}"))


def card_number(serial):
    return with_check_digit(f"400000{serial:09}")


def grouped(number, gap=" "):
    return gap.join(re.findall(r".{1,4}", number))


# The schemes' published test numbers.
PUBLIC_NUMBERS = [VISA, MASTERCARD, AMEX, "2223003122003222", "6011000990139424", "3530111333300000", "30569309025904"]
FORMS = [
    *(form.format for form in ("{}", "{}-01", "{}/01", "{}FFF", "{}002", "000{}", "tx{}ab", "P2P 12 {} 07/29")),
    *(form.format for form in (";{}=28121017370000?", "%B{}^DOE/JANE^2812101737?", "20260301{}0001")),
    *(partial(grouped, gap=gap) for gap in (" ", "-", ".", "_", " - ")),
]
SECRET_NAMES = [
    *("auth.pin", "onlinePin", "onlinepin", "PIN", "pinBlock", "encrypted_pin", "cvn", "csc", "cvd", "cav2", "cid"),
    *("cvv_code", "cardVerificationValue", "cardverificationvalue", "attributes.cvv2", "CVV2", "cardCvc", "cvv.value"),
    *("Security Code", "card_code", "track2", "track2EquivalentData"),
]
CODE = "737"
_NAMED_CODE = re.compile(rf"({'|'.join(SECRET_NAMES)}|CVV|=2812101)(?:\W{{0,8}}| is ){CODE}".encode())


def as_text(table):
    return repr(table.to_pylist()).encode()


def unpacked(data):
    """The bytes, and all that Arrow, Parquet, zip and base64 within them hold."""
    yield data
    if data.startswith(b"PAR1"):
        yield as_text(pq.read_table(pa.BufferReader(data)))
    elif data.startswith(b"\xff\xff\xff\xff"):
        yield as_text(pa.ipc.open_stream(data).read_all())
    elif data.startswith(b"PK\3\4"):
        with ZipFile(BytesIO(data)) as archive:
            yield from map(archive.read, archive.namelist())
    for word in re.findall(rb'"(?:key|value)":"([A-Za-z0-9+/]+=*)"', data):
        if len(word) % 4 == 0:
            yield from unpacked(base64.b64decode(word))


def found_in(data, numbers):
    """Those of the numbers that are there as digits in any grouping, or packed, even without their check digit.

    Also each secret's name that stands before `CODE`.
    """
    found = set()
    for piece in unpacked(data):
        joined = re.sub(rb"[ .\0_+-]|\\u00a0|%20", b"", piece)
        long_runs = b" ".join(re.findall(rb"\d{11,}", joined))
        if CODE.encode() in piece:
            found.update(name.decode() for name in _NAMED_CODE.findall(piece))
        for number in numbers:
            packed = bytes.fromhex(number[: len(number) // 2 * 2]), int(number).to_bytes(8)
            if number[:-1].encode() in long_runs or any(form in piece for form in packed):
                found.add(number)
    return found


def everything_in_redis(redis, namespace):
    for key in redis.scan_iter(f"*{namespace}*"):
        read = {b"hash": redis.hgetall, b"set": redis.smembers, b"string": redis.get}[redis.type(key)]
        yield f"Redis {key}", key + repr(read(key)).encode()


def everything_on(kafka, topic, sent_by_the_bank=frozenset(), compacted=False):
    """With each blob of the control topic in one piece."""
    messages, blob = _raw_messages(kafka, topic), b""
    if compacted:
        messages = sorted({each.key(): each for each in messages}.values(), key=lambda each: each.offset())
    for message in messages:
        source, value = f"{topic} {message.partition()}:{message.offset()}", message.value() or b""
        if topic == kafka.topics.control and (chunk := json.loads(value or "{}")).get("type") == "chunk":
            blob = blob * (chunk["index"] > 0) + base64.b64decode(chunk["data"])
            value = blob * (chunk["index"] + 1 == chunk["count"])
        if (message.partition(), message.offset()) not in sent_by_the_bank:
            yield from ((source, part or b"") for part in (message.key(), value, repr(message.headers()).encode()))


def everything_under(folder):
    for path in folder.rglob("*"):
        if path.is_file():
            yield str(path), str(path).encode() + b" " + (data := path.read_bytes())
            if data.startswith(b"PAR1"):
                yield str(path), data


def leaks(sources, numbers):
    return {source: found for source, data in sources if (found := found_in(data, numbers))}


def _raw_messages(kafka, topic):
    """Through the client itself, since the transport gives only the headers that it knows."""
    messages, unread = [], set(kafka.partitions(topic))
    with closing(kafka.consumer(**{"enable.partition.eof": True})) as consumer:
        consumer.assign([TopicPartition(topic, partition, OFFSET_BEGINNING) for partition in unread])
        while unread:
            message = consumer.poll(60)
            if message.error():
                unread.discard(message.partition())
            else:
                messages.append(message)
    return messages

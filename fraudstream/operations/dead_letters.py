"""Lists the records that got no decision, and sends them again."""

import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, suppress
from itertools import takewhile
from typing import Any

import msgspec
import numpy as np

from fraudstream.operations.printable import printable
from fraudstream_core.kafka.cluster import Kafka
from fraudstream_core.kafka.records import Record, Records
from fraudstream_core.kafka.transport import TIMEOUT_SECONDS
from fraudstream_core.pan.masking import STARS, masked, masked_record, without_secrets
from fraudstream_core.serde.framing import MAGIC_BYTES
from fraudstream_core.serde.ingest import ingest_serde
from fraudstream_core.worker.dead_letters import dead_letter
from fraudstream_retrainer.store.tokenise import ArchiveTokeniser
from fraudstream_schemas.codecs.json import encode, to_structs
from fraudstream_schemas.errors import FraudstreamError
from fraudstream_schemas.events import DeadLetter, Label
from fraudstream_schemas.validation import Rejection

_SHOWN_LENGTH = 2_000
_LAST_DIGITS = re.compile(rb"(?<=\*{12})\d{4}")


class CannotResend(FraudstreamError):
    pass


def dead_letters(kafka: Kafka, cause: str | None = None) -> Iterator[tuple[str, DeadLetter]]:
    """Yields each dead letter with its name, which is `PARTITION:OFFSET` on the dead-letter topic."""
    for record in kafka.read_all(kafka.topics.dead_letters):
        with suppress(msgspec.DecodeError, ValueError, RecursionError):
            letter = msgspec.json.decode(record.value or b"", type=DeadLetter)
            if cause in (None, letter.cause):
                yield f"{record.partition}:{record.offset}", letter


def describe(name: str, letter: DeadLetter) -> dict[str, Any]:
    record = (letter.value or b"").decode(errors="backslashreplace")
    return {
        "name": name,
        "cause": letter.cause,
        "detail": printable(letter.detail),
        "origin": f"{letter.topic} {letter.partition}:{letter.offset}",
        "record": printable(masked(without_secrets(record))[:_SHOWN_LENGTH]),
    }


def resend(kafka: Kafka, names: Collection[str], cause: str | None, fixed: bytes | None, now_ms: int) -> dict[str, Any]:
    """Sends the letters that can now be read, or `fixed` instead of one. The letters themselves stay."""
    if not names and not cause:
        raise CannotResend("Name the dead letters to send again, or give --cause")
    chosen = {name: letter for name, letter in dead_letters(kafka, cause) if not names or name in names}
    if unknown := sorted(set(names) - chosen.keys()):
        raise CannotResend(f"There is no dead letter {', '.join(unknown)}; `fraudstream dead-letters list` names them")
    if fixed is not None and len(chosen) != 1:
        raise CannotResend(f"--fixed replaces one dead letter, and {len(chosen)} are chosen")

    serde, topics, refused, producer = ingest_serde(kafka), kafka.topics, {}, kafka.open_producer()
    serde.tokens.check_key()
    originals, partitions = _originals(kafka, chosen.values()), len(kafka.partitions(topics.transactions))
    for name, letter in chosen.items():
        original = originals.get(_origin(letter))
        old_key, value = letter.key, letter.value
        if original is not None:
            old_key, value = original.key, serde.framing.value(original)
        if fixed is None and original is None and (letter.truncated or STARS.encode() in (value or b"")):
            refused[name] = f"{letter.topic} no longer has the record, and the letter has only part of it; use --fixed"
            continue
        values, is_label = [value if fixed is None else fixed], letter.topic == topics.labels
        rows = (
            serde.read_labels(values) if is_label else serde.read_transactions(letter.topic, values, np.array([now_ms]))
        )
        if rows.rejections:
            refused[name] = printable(serde.tokens.masked(rows.rejections[0].detail))
        elif not len(rows.batch):
            refused[name] = "it is a delete or a tombstone"
        elif is_label:
            (label,) = to_structs(Label, ArchiveTokeniser(serde.tokens).labels(rows.batch))
            producer.send(Records(topics.labels, serde.frame_labels(encode([label])), [label.transaction_id]))
        else:
            (value,), (key,), (partition,) = serde.encode_transactions(rows.batch, partitions)
            # The same card goes to the same partition, whichever partitioner first sent it.
            keyed_by = (old_key or b"").decode(errors="replace")
            if letter.topic == topics.transactions and key in (keyed_by, serde.tokens.search_text(keyed_by)):
                partition = letter.partition
            producer.send(Records(topics.transactions, [value], [key], [partition]))
    if error := producer.flush(3 * TIMEOUT_SECONDS):
        raise CannotResend(f"Kafka did not take every record: {error}")
    return {"sent": len(chosen) - len(refused), "still_refused": refused}


def _originals(kafka: Kafka, letters: Iterable[DeadLetter]) -> dict[tuple[str, int, int], Record]:
    """Returns the letters' original records that Kafka still has, since a letter's own copy is masked."""
    wanted = {_origin(letter): letter for letter in letters if letter.topic != kafka.topics.features}
    found = {}
    for topic, partition in {origin[:2] for origin in wanted}:
        offsets = [origin[2] for origin in wanted if origin[:2] == (topic, partition)]
        if topic not in kafka.metadata().topics or partition not in kafka.partitions(topic):
            continue
        last = max(offsets)
        with closing(kafka.read_all(topic, {partition: min(offsets)})) as records:
            for record in takewhile(lambda record: record.offset <= last, records):  # noqa: B023
                letter = wanted.get((topic, partition, record.offset))
                # A topic that was made anew has other records at the same offsets.
                if letter and _same_record(letter, dead_letter(ingest_serde(kafka), record, Rejection(0, "", ""))):
                    found[_origin(letter)] = record
    return found


def _same_record(letter: DeadLetter, again: DeadLetter) -> bool:
    """Returns whether both letters come from one record. An earlier version may have masked less of it."""
    one, other = (
        _LAST_DIGITS.sub(b"", masked_record(each.value or b"") or each.value or b"") for each in (letter, again)
    )
    # A record whose schema could not be used left no text in its letter, and may be readable by now.
    unread = letter.value.startswith(MAGIC_BYTES) if letter.value else letter.truncated
    return one == other or (unread and letter.key == again.key)


def _origin(letter: DeadLetter) -> tuple[str, int, int]:
    return letter.topic, letter.partition, letter.offset

"""How many bytes each topic takes at once. Kafka applies `max.message.bytes` to a whole batch of records."""

from collections.abc import Callable

from fraudstream_core.settings import CoreSettings
from fraudstream_schemas.errors import BadSetting

# A control chunk fits in this, and so does any one payment's output without its attributes.
SMALLEST_LIMIT = 32 * 1024
# librdkafka's default for `message.max.bytes`.
_CLIENT_LIMIT = 1_000_000
# Room for a batch's header, and for a record's key and headers.
_FRAMING_BYTES = 2_048


class SizeLimits:
    """`describe` gives the limit of each topic that exists, or None if this user may not read it."""

    def __init__(self, settings: CoreSettings, describe: Callable[[], dict[str, int | None]]) -> None:
        self._describe = describe
        self._client_limit = int(settings.bus.client.get("message.max.bytes", _CLIENT_LIMIT))
        self._limits: dict[str, int] = {}
        # For a limit that cannot be read. Each refusal halves it.
        self._assumed = 8 * SMALLEST_LIMIT

    def refresh(self) -> None:
        self._limits = {topic: limit or self._assumed for topic, limit in self._describe().items()}

    def on_refusal(self) -> None:
        """Lowers the assumed limit and reads the others again, as Kafka has refused a batch as too large."""
        self._assumed, self._limits = max(SMALLEST_LIMIT, self._assumed // 2), {}

    def value_bytes(self, topic: str) -> int:
        """The most that one record's value may have."""
        if (limit := self._limits.get(topic)) is None:
            self.refresh()
            limit = self._limits.get(topic, self._assumed)
        return min(limit, self._client_limit) - _FRAMING_BYTES

    def batch_bytes(self) -> int:
        """The producer's batch size, which must fit the smallest limit among the client and all topics."""
        self.refresh()
        return max(1, min([self._client_limit, *self._limits.values()]) - _FRAMING_BYTES)

    def require_room(self, topics: list[str]) -> None:
        for topic in topics:
            if self.value_bytes(topic) + _FRAMING_BYTES < SMALLEST_LIMIT:
                raise BadSetting(
                    f"{topic} takes at most {self._limits[topic]:,} bytes at once, and needs {SMALLEST_LIMIT:,}. "
                    f"Run kafka-configs.sh --alter --topic {topic} --add-config max.message.bytes=1048588"
                )

"""The servers and the processes of a demo."""

import secrets
import time
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow as pa
from pydantic import SecretStr

from fraudstream.operations.warm import warm
from fraudstream.run.roles import start_roles
from fraudstream.sandbox.processes import Child
from fraudstream.sandbox.servers import QUICK_START, sandbox
from fraudstream.settings import Settings
from fraudstream_core.kafka.admin import create_topics
from fraudstream_core.kafka.cluster import Kafka
from fraudstream_core.mapping.config import FieldMapping
from fraudstream_core.pan.card_key import CardKey
from fraudstream_retrainer.store.data_dir import DataDir
from fraudstream_schemas.errors import FraudstreamError


class LocalDetector:
    """Kafka, Redis, a home folder and a process for each role, all of which go when the stack closes."""

    def __init__(self, settings: Settings, stack: ExitStack) -> None:
        self._stack, self._roles = stack, list[Child]()
        self.home = DataDir(Path(stack.enter_context(TemporaryDirectory(prefix="fraudstream-demo-"))))
        # The stream's tokens are already made, with the key of the user's own home folder.
        key = CardKey(settings.cards, settings.home).read()
        if not key and settings.training.discover:
            # Training and the workers must hash entities alike, and a demo should leave no key behind.
            key = secrets.token_urlsafe(32)
        cards = settings.cards.model_copy(update={"key": key and SecretStr(key)})
        self.settings = settings.model_copy(
            update={"home": self.home.folder, "cards": cards, "mapping": FieldMapping(), "rekey_from": None}
        )

    def start_servers(self) -> dict[str, str]:
        """Starts Kafka and Redis, creates the topics, and returns the servers' addresses."""
        addresses = self._stack.enter_context(sandbox(jvm_options=QUICK_START)).addresses
        self.settings = self.settings.on_sandbox(**addresses)
        self.kafka = Kafka(self.settings)
        create_topics(self.kafka)
        return addresses

    def start_workers(self, history: Iterable[pa.RecordBatch]) -> None:
        """Sends the history that fills the windows, starts the roles, and waits for them to join their groups."""
        self.start_roles("retrainer")
        warm(self.kafka, history, lambda rows: None)
        self.start_roles("aggregator", "scorer")
        while not (self.kafka.members("aggregator") and self.kafka.members("retrainer")):
            self.require_running()
            time.sleep(0.1)

    def start_roles(self, *roles: str) -> None:
        self._roles.append(start_roles(self.settings, self.home.folder / f"{roles[0]}.log", *roles))
        self._stack.callback(self._roles[-1].stop)

    def require_running(self) -> None:
        for child in self._roles:
            if not child.running:
                raise FraudstreamError(f"The {child.log.stem} has stopped: {child.log_tail()}")

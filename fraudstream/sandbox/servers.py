"""Kafka brokers and Redis servers, each with its data in a folder."""

import base64
import hashlib
import logging
import os
import re
import shutil
import socket
import subprocess
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock
from platformdirs import user_cache_path

from fraudstream.sandbox.processes import Child, free_ports
from fraudstream_schemas.errors import FraudstreamError

log = logging.getLogger(__name__)

_SMALL_HEAP = ("-Xmx1g", "-XX:+UseSerialGC")
# As in Kafka's own start script. The serial collector would stop the broker for 18 ms about once a second.
_BROKER_HEAP = ("-Xms1g", "-Xmx1g", "-XX:+UseG1GC", "-XX:MaxGCPauseMillis=20", "-XX:InitiatingHeapOccupancyPercent=35")
# Java's optimising compiler costs more than it saves in a process that lives for a minute or two.
QUICK_START = ("-XX:TieredStopAtLevel=1",)
_POM = Path(__file__).with_name("pom.xml")
_START_SECONDS = 90
HOW_TO_INSTALL = (
    "Real servers need Java 17, Maven and redis-server: `apt-get install default-jre-headless maven redis-server`, "
    "or `brew install maven redis`"
)


class NoServers(FraudstreamError):
    """A server cannot be installed or started on this machine."""


def _program(name: str) -> str:
    if not (path := shutil.which(name)):
        raise NoServers(f"{name} is not installed. {HOW_TO_INSTALL}.")
    return path


def _run(purpose: str, command: Sequence[str | Path]) -> None:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        output = re.sub(r"\x1b\[[0-9;]*m", "", done.stdout + done.stderr).strip().splitlines()
        raise NoServers(f"Cannot {purpose}: {' '.join(output[:2])}. {HOW_TO_INSTALL}.")


def maven_build(name: str, pom: Path, *goals: str) -> Path:
    """Runs Maven's goals on first use, and returns the resulting `target` folder, which stays in the user's cache."""
    cache = user_cache_path("fraudstream", ensure_exists=True)
    built = cache / f"{name.lower()}-{hashlib.sha256(pom.read_bytes()).hexdigest()[:12]}"
    with FileLock(cache / f"{name.lower()}.lock"):
        if not built.exists():
            maven = _program("mvn")
            log.info("Fetching %s into %s", name, built)
            with TemporaryDirectory(dir=cache) as work:
                _run(f"fetch {name}", [maven, "-q", "-B", "-f", shutil.copy(pom, Path(work, "pom.xml")), *goals])
                Path(work, "target").rename(built)
    return built


def kafka_jars() -> Path:
    return maven_build("Kafka", _POM, "dependency:copy-dependencies", "-DoutputDirectory=target")


def java(heap: Sequence[str] = _SMALL_HEAP) -> list[str]:
    return [_program("java"), *heap, "-XX:-UsePerfData"]


class Server:
    """A server's process, which can be stopped and started again on the same port and data."""

    def __init__(self, name: str, folder: Path, port: int, command: Sequence[str | Path]) -> None:
        self.name, self.folder, self.port, self._command = name, folder, port, command

    def start(self) -> None:
        """Starts the process, and waits until it accepts connections."""
        try:
            # Otherwise whatever has the port would be taken for this server.
            socket.create_server(("127.0.0.1", self.port)).close()
        except OSError as error:
            raise NoServers(f"{self.name} cannot have port {self.port}: {os.strerror(error.errno or 0)}.") from error
        self.child = Child(self._command, self.folder / f"{self.name.lower()}.log")
        deadline = time.monotonic() + _START_SECONDS
        while self.child.running and time.monotonic() < deadline:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", self.port)) == 0:
                    return
            time.sleep(0.05)
        self.kill()
        raise NoServers(f"{self.name} did not start: {self.child.log_tail()}")

    def stop(self) -> None:
        """Asks the server to shut down cleanly, and waits for it."""
        self.child.stop(_START_SECONDS)

    def kill(self) -> None:
        self.child.stop(0)


def kafka_server(
    folder: Path, port: int | None = None, properties: Mapping[str, object] | None = None, options: Sequence[str] = ()
) -> Server:
    """Returns a single broker that is its own controller, formatted but not started. `options` go to the JVM."""
    free_port, controller_port = free_ports(2)
    standalone = {"controller.quorum.bootstrap.servers": f"127.0.0.1:{controller_port}", **(properties or {})}
    ports, jvm = (port or free_port, controller_port), [*java(_BROKER_HEAP), *options]
    return formatted_broker(folder, ports, standalone, jvm, ["-t", new_cluster_id(), "--standalone"])


def formatted_broker(
    folder: Path, ports: tuple[int, int], properties: Mapping[str, object], jvm: list[str], format_options: list[str]
) -> Server:
    """Writes a broker's properties and formats its storage. `ports` are for its clients and its controller."""
    jvm = [*jvm, "-cp", f"{kafka_jars()}/*"]
    listeners = f"PLAINTEXT://127.0.0.1:{ports[0]},CONTROLLER://127.0.0.1:{ports[1]}"
    single_node = {
        "process.roles": "broker,controller",
        "node.id": 1,
        "listeners": listeners,
        "advertised.listeners": listeners,
        "controller.listener.names": "CONTROLLER",
        "log.dirs": folder / "kafka",
        "auto.create.topics.enable": "false",
        "offsets.topic.replication.factor": 1,
        "offsets.topic.num.partitions": 1,
        "transaction.state.log.replication.factor": 1,
        "transaction.state.log.min.isr": 1,
        "transaction.state.log.num.partitions": 1,
        "group.initial.rebalance.delay.ms": 0,
        "log.cleaner.dedupe.buffer.size": 2_097_152,
    }
    file = folder / "kafka.properties"
    file.write_text("".join(f"{name}={value}\n" for name, value in {**single_node, **properties}.items()))
    _run("set up Kafka", [*jvm, *QUICK_START, "kafka.tools.StorageTool", "format", "-c", file, *format_options])
    return Server("Kafka", folder, ports[0], [*jvm, "kafka.Kafka", file])


def new_cluster_id() -> str:
    """Returns a random id whose first byte is zero, since one that began with a dash would pass for an option."""
    return base64.urlsafe_b64encode(b"\0" + uuid.uuid4().bytes[1:]).decode().rstrip("=")


def redis_server(
    folder: Path, port: int | None = None, options: Sequence[str] = (), file: Path | None = None
) -> Server:
    port = port or free_ports(1)[0]
    location = ["--bind", "127.0.0.1", "--port", str(port), "--dir", str(folder), "--save", ""]
    return Server("Redis", folder, port, [_program("redis-server"), *([file] if file else []), *location, *options])


@dataclass(frozen=True)
class Sandbox:
    kafka: Server
    redis: Server

    @property
    def addresses(self) -> dict[str, str]:
        return {"kafka": f"127.0.0.1:{self.kafka.port}", "redis": f"redis://127.0.0.1:{self.redis.port}"}


@contextmanager
def sandbox(
    kafka_port: int | None = None, redis_port: int | None = None, jvm_options: Sequence[str] = ()
) -> Iterator[Sandbox]:
    """Runs Kafka and Redis, and at the end kills them and deletes their data."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory(prefix="fraudstream-")))
        redis = redis_server(folder, redis_port)
        kafka = kafka_server(folder, kafka_port, options=jvm_options)
        for server in (redis, kafka):
            server.start()
            stack.callback(server.kill)
        yield Sandbox(kafka, redis)

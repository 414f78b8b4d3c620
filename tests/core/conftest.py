import pytest

from fraudstream.settings import Settings
from fraudstream_core.kafka.memory import MemoryTransport


@pytest.fixture
def memory(tmp_path):
    return MemoryTransport(Settings(home=tmp_path / "home", bus={"partitions": 3}))

from contextlib import closing

import pytest

from fraudstream.console.db.database import Database
from fraudstream.settings import Settings
from tests.console.support import Site, installation
from tests.support.postgres import postgres_server


@pytest.fixture(scope="session")
def postgres():
    with postgres_server() as server:
        yield server


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.servers)])
def database_url(request):
    """The setting `console.database`, for an empty database of each kind."""
    return request.getfixturevalue("postgres").new_database() if request.param == "postgresql" else None


@pytest.fixture
def database(database_url, tmp_path):
    with closing(Database(Settings(home=tmp_path, console={"database": database_url}))) as opened:
        yield opened


@pytest.fixture(scope="module")
def site(servers, first_model, tmp_path_factory):
    """A running console, whose home holds a model. Workers are for a test to start."""
    with installation(servers, first_model, tmp_path_factory.mktemp("site")) as detector:
        yield Site(detector)

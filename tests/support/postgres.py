"""A throwaway PostgreSQL server on loopback."""

import os
import secrets
import shutil
import signal
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psycopg

from fraudstream.sandbox.processes import Child, free_ports
from fraudstream.sandbox.servers import NoServers
from tests.support.detector import eventually


class Postgres:
    def __init__(self, address, data):
        self.address, self.data = address, data

    def new_database(self):
        """The URL of an empty database."""
        name = f"test_{secrets.token_hex(4)}"
        with psycopg.connect(f"{self.address}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"{self.address}/{name}"

    def files_of(self, url):
        """The folder with that database's tables and indexes, once all is written to it."""
        with psycopg.connect(url, autocommit=True) as connection:
            connection.execute("CHECKPOINT")
            (oid,) = connection.execute("SELECT oid FROM pg_database WHERE datname = current_database()").fetchone()
        return self.data / "base" / str(oid)

    def answers(self):
        with suppress(psycopg.OperationalError), psycopg.connect(f"{self.address}/postgres"):
            return True


@contextmanager
def postgres_server():
    # Debian keeps the server's programs off the PATH.
    found = [*filter(None, [shutil.which("initdb")]), *Path("/usr/lib/postgresql").glob("*/bin/initdb")]
    if not found:
        raise NoServers("PostgreSQL is not installed")
    programs, password, (port,) = Path(found[0]).resolve().parent, secrets.token_hex(16), free_ports(1)
    with TemporaryDirectory(prefix="fraudstream-postgres-") as name:
        folder, as_user = Path(name), []
        (folder / "password").write_text(password)
        if os.geteuid() == 0:
            # PostgreSQL refuses to run as root.
            for path in (folder, folder / "password"):
                shutil.chown(path, "nobody")
            as_user = ["setpriv", "--reuid=nobody", "--regid=65534", "--clear-groups", "env", f"--chdir={folder}"]
        server = Postgres(f"postgresql://test:{password}@127.0.0.1:{port}", folder / "data")
        account = ["--username=test", f"--pwfile={folder / 'password'}", "--auth=scram-sha-256"]
        layout = ["--encoding=UTF8", "--locale=C", "--no-sync", server.data]
        subprocess.run([*as_user, programs / "initdb", *account, *layout], check=True)
        options = [f"--port={port}", "--listen_addresses=127.0.0.1", "--unix_socket_directories=", "--fsync=off"]
        server.child = child = Child([*as_user, programs / "postgres", "-D", server.data, *options], folder / "log")
        try:
            eventually(lambda: not child.running or server.answers())
            assert child.running, child.log_tail()
            yield server
        finally:
            # After SIGTERM alone it would wait for every client to leave.
            child.process.send_signal(signal.SIGINT)
            child.stop()

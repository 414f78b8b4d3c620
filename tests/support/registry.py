"""Schema Registries, behind the fixtures `registry` and `protobuf_registry`.

The first is real: Apicurio Registry in memory, through its Confluent-compatible API. That release refuses Protobuf
schemas in the binary form that confluent-kafka sends, so for those a small stand-in answers as Confluent's does.
"""

import json
import re
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

from fraudstream.sandbox.processes import free_ports
from fraudstream.sandbox.servers import Server, java, maven_build

POM = Path(__file__).with_name("registry-pom.xml")


@contextmanager
def registry_server(folder):
    """The running server, which has a `url`. It forgets its schemas when it is killed."""
    built, (port,) = maven_build("Apicurio", POM, "package", "quarkus:build"), free_ports(1)
    options = ["-XX:TieredStopAtLevel=1", "-Dquarkus.http.host=127.0.0.1", f"-Dquarkus.http.port={port}"]
    server = Server("Registry", folder, port, [*java(), *options, "-jar", built / "registry-1-runner.jar"])
    server.url = f"http://127.0.0.1:{port}/apis/ccompat/v6"
    server.start()
    try:
        yield server
    finally:
        server.kill()


class _StandIn(BaseHTTPRequestHandler):
    def do_POST(self):
        posted, schemas = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.server.schemas
        subject, registering = re.match(r"/subjects/([^/?]+)(/versions)?", self.path).groups()
        if posted not in schemas:
            if not registering:
                return self._not_found()
            schemas.append(posted)
        return self._answer(200, posted | {"id": schemas.index(posted) + 1, "subject": subject, "version": 1})

    def do_GET(self):
        if re.match(r"/subjects(\?|$)", self.path):
            return self._answer(200, [])
        found = re.match(r"/schemas/ids/(\d+)", self.path)
        if not found or not 0 < int(found[1]) <= len(self.server.schemas):
            return self._not_found()
        schema = self.server.schemas[int(found[1]) - 1]
        if schema.get("schemaType") == "PROTOBUF" and "format=serialized" not in self.path:
            schema = schema | {"schema": "// Asked in this way, a registry gives the text of the .proto file."}
        return self._answer(200, schema)

    def _not_found(self):
        self._answer(404, {"error_code": 40403, "message": "Schema not found"})

    def _answer(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@contextmanager
def stand_in_server():
    """The running server, which has a `url`. It keeps schemas by id, and checks no compatibility."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _StandIn) as server:
        server.schemas, server.url = [], f"http://127.0.0.1:{server.server_port}"
        Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()

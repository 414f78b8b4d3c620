"""Schema Registries, behind the fixtures `registry` and `protobuf_registry`.

The first is real: Apicurio Registry in memory, through its Confluent-compatible API. That release refuses Protobuf
schemas in the binary form that confluent-kafka sends, and has no rules, contexts or rights to subjects.
For those a small stand-in answers as Confluent's registry does.
"""

import json
import re
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread
from urllib.parse import parse_qs, unquote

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
        posted, server = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.server
        subject, registering = re.match(r"/subjects/([^/?]+)(/versions)?", unquote(self.path)).groups()
        if subject in server.hidden or (registering and server.read_only):
            return self._denied()
        if registering:
            server.registrations += 1
            if posted not in server.schemas:
                server.schemas.append(posted)
        if posted not in server.schemas:
            return self._not_found()
        number, versions = server.schemas.index(posted) + 1, server.subjects.setdefault(subject, [])
        if registering and number not in versions:
            versions.append(number)
        if number not in versions:
            return self._not_found()
        return self._answer(200, posted | {"id": number, "subject": subject, "version": versions.index(number) + 1})

    def do_GET(self):
        server, (path, _, query) = self.server, unquote(self.path).partition("?")
        if path == "/subjects":
            return self._answer(200, sorted(server.subjects.keys() - server.hidden))
        if found := re.fullmatch(r"/subjects/(.+)/versions/(\w+)", path):
            if found[1] in server.hidden:
                return self._denied()
            if not (versions := server.subjects.get(found[1])):
                return self._answer(404, {"error_code": 40401, "message": "Subject not found"})
            return self._schema(server.schemas[versions[-1 if found[2] == "latest" else int(found[2]) - 1] - 1])
        number = int(found[1]) if (found := re.fullmatch(r"/schemas/ids/(\d+)", path)) else 0
        subject = parse_qs(query).get("subject", [None])[0]
        if schema := server.in_contexts.get((subject, number)):
            return self._schema(schema)
        holders = {name for name, versions in server.subjects.items() if number in versions}
        if not 0 < number <= len(server.schemas) or (holders and holders <= server.hidden):
            return self._denied() if server.denies_unknown else self._not_found()
        return self._schema(server.schemas[number - 1])

    def _schema(self, schema):
        if schema.get("schemaType") == "PROTOBUF" and "format=serialized" not in self.path:
            schema = schema | {"schema": "// Asked in this way, a registry gives the text of the .proto file."}
        self._answer(200, schema | self.server.in_every_schema)

    def _not_found(self):
        self._answer(404, {"error_code": 40403, "message": "Schema not found"})

    def _denied(self):
        self._answer(403, {"error_code": 403, "message": "Forbidden"})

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
        # The ids in each subject, the subjects that we may not use, and other contexts' schemas by subject and id.
        server.subjects, server.hidden, server.in_contexts = {}, set(), {}
        # Redpanda's registry denies an id that it lacks.
        server.read_only = server.denies_unknown = False
        server.in_every_schema, server.registrations = {}, 0
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()

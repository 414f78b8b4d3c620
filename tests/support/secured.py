"""Servers as a bank runs them: TLS, passwords and ACLs. Certificates and passwords are made for each run."""

import re
import secrets
from contextlib import ExitStack

import trustme
from confluent_kafka.admin import (
    AclBinding,
    AdminClient,
    NewTopic,
    ScramCredentialInfo,
    ScramMechanism,
    UserScramCredentialUpsertion,
)
from cryptography.hazmat.primitives import serialization

from fraudstream.sandbox.processes import free_ports
from fraudstream.sandbox.servers import kafka_server, redis_server
from tests.support.detector import eventually

_AUTHORIZER_LOG = """\
appender.out.type=Console
appender.out.name=out
rootLogger.level=error
rootLogger.appenderRef.out.ref=out
logger.acl.name=kafka.authorizer.logger
logger.acl.level=trace
"""


def password():
    """With the characters that break a URL, a shell or JSON."""
    return f"{secrets.token_hex(6)}/@:#$ {{{secrets.token_hex(6)}"


class Certificates:
    """An authority, and one identity for 127.0.0.1 that serves for servers and clients alike."""

    def __init__(self, folder):
        folder.mkdir()
        self.ca, self.identity, authority = str(folder / "ca.pem"), str(folder / "identity.pem"), trustme.CA()
        authority.cert_pem.write_to_path(self.ca)
        issued = authority.issue_cert("127.0.0.1", common_name="fraudstream")
        key = serialization.load_pem_private_key(issued.private_key_pem.bytes(), None)
        # Java reads only PKCS #8.
        form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        (folder / "identity.pem").write_bytes(key.private_bytes(*form) + issued.cert_chain_pems[0].bytes())


class SecuredBroker(ExitStack):
    """It denies what no ACL allows, and would create any topic that a client asks for.

    `scram` wants TLS and a password, `mutual` a client's certificate, and `inside` is the administrator's.
    """

    def __init__(self, folder, certificates):
        super().__init__()
        self.certificates, ports = certificates, free_ports(4)
        self.inside, self.scram, self.mutual, controller = addresses = [f"127.0.0.1:{port}" for port in ports]
        protocols = {"INSIDE": "PLAINTEXT", "SCRAM": "SASL_SSL", "MUTUAL": "SSL", "CONTROLLER": "PLAINTEXT"}
        listeners = ",".join(map("{}://{}".format, protocols, addresses))
        properties = {
            "listeners": listeners,
            "advertised.listeners": listeners,
            "controller.quorum.bootstrap.servers": controller,
            "listener.security.protocol.map": ",".join(map(":".join, protocols.items())),
            "inter.broker.listener.name": "INSIDE",
            "sasl.enabled.mechanisms": "SCRAM-SHA-512",
            "listener.name.scram.scram-sha-512.sasl.jaas.config": (
                "org.apache.kafka.common.security.scram.ScramLoginModule required;"
            ),
            "listener.name.mutual.ssl.client.auth": "required",
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": certificates.identity,
            "ssl.truststore.type": "PEM",
            "ssl.truststore.location": certificates.ca,
            "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
            "super.users": "User:ANONYMOUS",
            "auto.create.topics.enable": "true",
        }
        (logging := folder / "log4j2.properties").write_text(_AUTHORIZER_LOG)
        self.server = kafka_server(folder, ports[0], properties, [f"-Dlog4j2.configurationFile={logging}"])
        self.server.start()
        self.callback(self.server.kill)
        self.admin = AdminClient({"bootstrap.servers": self.inside, "log_level": 0})
        self.admin.list_topics(timeout=60)

    def user(self, name):
        """The client settings of a new user, who may do nothing yet."""
        secret, how = password(), ScramCredentialInfo(ScramMechanism.SCRAM_SHA_512, 4096)
        _done(self.admin.alter_user_scram_credentials([UserScramCredentialUpsertion(name, how, secret.encode())]))
        eventually(lambda: not self.admin.describe_user_scram_credentials([name])[name].exception())
        return {
            "security.protocol": "SASL_SSL",
            "ssl.ca.location": self.certificates.ca,
            "sasl.mechanism": "SCRAM-SHA-512",
            "sasl.username": name,
            "sasl.password": secret,
        }

    def allow(self, user, grants):
        bindings = [
            AclBinding(each.resource, each.name, each.pattern, f"User:{user}", "*", each.operation, "ALLOW")
            for each in grants
        ]
        _done(self.admin.create_acls(bindings))

    def create_topic(self, name, partitions=3, config=None):
        _done(self.admin.create_topics([NewTopic(name, partitions, config=config or {})]))
        eventually(lambda: name in self.topics())

    def topics(self):
        """Without those that the broker makes for itself."""
        return {name for name in self.admin.list_topics(timeout=30).topics if not name.startswith("__")}

    def rulings(self, user):
        """The authorizer's lines about the user."""
        return re.findall(rf"Principal = User:{re.escape(user)} is .*", self.server.child.log.read_text())


def secured_redis(folder, certificates, *lines, secret=None, sentinel=False):
    """A server, not yet started, that speaks only TLS. Its password is in a file and not on its command line."""
    folder.mkdir()
    (port,), secret = free_ports(1), secret or password()
    settings = [
        f"tls-port {port}",
        f"tls-cert-file {certificates.identity}",
        f"tls-key-file {certificates.identity}",
        f"tls-ca-cert-file {certificates.ca}",
        "tls-auth-clients no",
        "tls-replication yes",
        "tls-cluster yes",
        f'requirepass "{secret}"',
        *([] if sentinel else [f'masterauth "{secret}"']),
        *lines,
    ]
    (file := folder / "redis.conf").write_text("\n".join(settings) + "\n")
    server = redis_server(folder, port, ["--port", "0", *(["--sentinel"] if sentinel else [])], file)
    server.password, server.url = secret, f"rediss://127.0.0.1:{port}?ssl_ca_certs={certificates.ca}"
    return server


def _done(futures):
    for future in futures.values():
        future.result()

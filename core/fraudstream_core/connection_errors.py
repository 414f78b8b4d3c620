"""Maps the connection errors of Kafka, Redis and the Schema Registry to advice for the user."""

import re

_KAFKA = {
    "Unsupported SASL mechanism": "Set sasl.mechanism in bus.client to one that the broker supports.",
    "not valid in current SASL state": "This listener uses no SASL. Check security.protocol in bus.client.",
    "SASL": "The broker refused the credentials. Check sasl.username, sasl.password and sasl.mechanism in bus.client.",
    "certificate verify failed": (
        "The broker's certificate is not trusted, has expired, or is for another host name. "
        "Set ssl.ca.location in bus.client, and use the name in the certificate."
    ),
    "alert (bad certificate|certificate|unknown ca)": (
        "The broker wants a client certificate that it trusts. "
        "Check ssl.certificate.location and ssl.key.location in bus.client."
    ),
    "SSL_HANDSHAKE": "This listener does not seem to speak TLS. Check the port, and security.protocol in bus.client.",
    "Disconnected|brokers are down": (
        "If the broker is up, its listener wants TLS or SASL: check security.protocol in bus.client."
    ),
    "": "Set FRAUDSTREAM_KAFKA, or start one with `fraudstream sandbox`.",
}
_CLOSED = "reset by peer|closed by server|Broken pipe|EOF occurred|has been closed"
_REDIS = {
    "sentinel.*(?i:auth|password)": "Check FRAUDSTREAM_SENTINEL_PASSWORD.",
    "without any password configured": "This server wants no password. Remove it from the settings.",
    "(?i:auth|password)": "It refused the credentials. Check FRAUDSTREAM_REDIS_PASSWORD, and the user in the URL.",
    "no permissions": "Allow the user `+@all -@dangerous +info`.",
    "Hostname mismatch|address mismatch": "Its certificate is for another host name. Use that name in the URL.",
    "CERTIFICATE_VERIFY_FAILED": "Its certificate is not trusted. Add ?ssl_ca_certs=FILE to the URL.",
    "alert.*(certificate|unknown ca)": (
        "It wants a client certificate that it trusts. Add ssl_certfile and ssl_keyfile to the URL."
    ),
    "No such file|PEM lib|NO_CERTIFICATE": "A file that the URL names is missing, or is not what it should be.",
    _CLOSED: "If the server speaks TLS, begin the URL with rediss://.",
    "Timeout connecting|WRONG_VERSION": "Check the address. If the server speaks no TLS, begin the URL with redis://.",
    "no working master": "Check the master's name in the URL, or wait for the failover to end.",
    "": "Set FRAUDSTREAM_REDIS, or start one with `fraudstream sandbox`.",
}
# TLS 1.3 checks a client's certificate after the handshake, so the server's alert may be lost as it closes the socket.
_REDIS_OVER_TLS = _REDIS | {
    _CLOSED: "It probably wants a client certificate that it trusts. Add ssl_certfile and ssl_keyfile to the URL."
}
_REGISTRY = {
    "status 40[13]": "It refused the credentials. Check basic.auth.user.info in schema_registry.client.",
    "CERTIFICATE_VERIFY_FAILED": "Set ssl.ca.location in schema_registry.client, and use the name in its certificate.",
    "WRONG_VERSION": "It speaks no TLS, so begin schema_registry.url with http://.",
    "": "Check schema_registry.url, and that the registry is up.",
}


def kafka_advice(cause: str) -> str:
    return _first(_KAFKA, cause)


def redis_advice(cause: str, tls: bool) -> str:
    return _first(_REDIS_OVER_TLS if tls else _REDIS, cause)


def registry_advice(cause: str) -> str:
    return _first(_REGISTRY, cause)


def _first(advice: dict[str, str], cause: str) -> str:
    return next(words for pattern, words in advice.items() if re.search(pattern, cause))

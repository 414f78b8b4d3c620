"""The connection to Redis: one server, a cluster, or the master that sentinels name."""

from typing import Any
from urllib.parse import SplitResult, urlsplit

import hiredis
from redis import Redis, RedisCluster, RedisError
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.exceptions import RedisClusterException
from redis.retry import Retry
from redis.sentinel import MasterNotFoundError, Sentinel

from fraudstream_core.connection_errors import redis_advice
from fraudstream_core.settings import CoreSettings
from fraudstream_schemas.errors import BadSetting, Unreachable

Client = Redis | RedisCluster
REDIS_ERRORS = (RedisError, RedisClusterException)

_SENTINEL, _SENTINEL_PORT = "+sentinel", 26379


class _Packer:
    """Leaves the arguments to hiredis. redis-py looks at each in Python, which takes most of a checkpoint's time."""

    def pack(self, command: str, *arguments: Any) -> list[bytes]:
        words: Any = (*command.split(), *arguments)
        return [hiredis.pack_command(words)]


def connect_redis(settings: CoreSettings) -> Client:
    """Finds out by itself whether the server is one node of a cluster."""
    url = settings.redis.get_secret_value()
    # No retries of its own: after a timeout the worker starts again from the marker.
    options = {
        "socket_timeout": 10,
        "socket_connect_timeout": 3,
        "retry": Retry(NoBackoff(), 0),
        "protocol": 2,
        "command_packer": _Packer(),
    }
    if settings.redis_password:
        options["password"] = settings.redis_password.get_secret_value()
    try:
        parts = urlsplit(url)
        client = _master(parts, options, settings) if _SENTINEL in parts.scheme else Redis.from_url(url, **options)
        if not client.info("cluster").get("cluster_enabled"):
            return client
        client.close()
        return RedisCluster.from_url(url, **options)
    except (ValueError, TypeError):
        # The library's own words can quote a password that was taken for a port or an option.
        raise BadSetting(
            "Bad setting redis: it has a wrong scheme, port or option. Write it like redis://HOST:6379/0, "
            "rediss://USER@HOST:6380?ssl_ca_certs=ca.pem or redis+sentinel://HOST:26379,HOST:26379/MASTER"
        ) from None
    except REDIS_ERRORS as error:
        cause = str(error).rstrip(".")
        raise Unreachable(f"Cannot reach Redis ({cause}). {redis_advice(cause, url.startswith('rediss'))}") from error


def _master(url: SplitResult, options: dict[str, Any], settings: CoreSettings) -> Redis:
    """`redis+sentinel://[USER@]HOST:PORT,.../MASTER[/DB]`. TLS, if asked for, is spoken to the sentinels too."""
    user, at, hosts = url.netloc.rpartition("@")
    name, _, database = url.path.strip("/").partition("/")
    addresses = [urlsplit(f"//{host}") for host in hosts.split(",")]
    if not (name and all(address.hostname for address in addresses)):
        raise ValueError("no master or no host is named")
    scheme = url.scheme.removesuffix(_SENTINEL)
    options = options | parse_url(f"{scheme}://{user}{at}/{database}?{url.query}")
    options["ssl"] = options.pop("connection_class", None) is not None
    asking = {key: value for key, value in options.items() if key.startswith(("ssl", "socket_", "protocol"))}
    if settings.sentinel_password:
        asking["password"] = settings.sentinel_password.get_secret_value()
    hosts_and_ports = [(str(address.hostname), address.port or _SENTINEL_PORT) for address in addresses]
    return _Sentinels(hosts_and_ports, sentinel_kwargs=asking | {"socket_timeout": 3}, **options).master_for(name)


class _Sentinels(Sentinel):
    def discover_master(self, service_name: str) -> Any:
        """Names the cause briefly. The library's error prints every option of every connection."""
        try:
            return super().discover_master(service_name)
        except MasterNotFoundError:
            cause = ""
        for sentinel in self.sentinels:
            try:
                sentinel.ping()
            except RedisError as error:
                cause = f"no sentinel answers: {error}"
            else:
                raise MasterNotFoundError(f"the sentinels know no working master named {service_name}")
        raise MasterNotFoundError(cause)

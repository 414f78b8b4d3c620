"""The Kafka broker and Redis server that all tests share: containers where a Docker engine answers, else processes."""

from fraudstream.sandbox.servers import kafka_server, redis_server

KAFKA_IMAGE, REDIS_IMAGE = "confluentinc/cp-kafka:7.9.2", "redis:7.4.5"
BROKER_PROPERTIES = {
    # So that tests which kill a worker need not wait long for its partitions and its open transaction.
    "group.min.session.timeout.ms": 1_000,
    "transaction.abort.timed.out.transaction.cleanup.interval.ms": 500,
}


def start_servers(folder, stack):
    """Starts both servers, and returns the settings `kafka` and `redis`."""
    return _start_containers(stack) if _docker_answers() else _start_processes(folder, stack)


def _start_processes(folder, stack):
    kafka, redis = kafka_server(folder, properties=BROKER_PROPERTIES), redis_server(folder)
    for server in (redis, kafka):
        server.start()
        stack.callback(server.kill)
    return {"kafka": f"127.0.0.1:{kafka.port}", "redis": f"redis://127.0.0.1:{redis.port}"}


def _docker_answers():
    import docker

    try:
        return docker.from_env(timeout=3).ping()
    except docker.errors.DockerException:
        return False


def _start_containers(stack):
    from testcontainers.community.kafka import KafkaContainer
    from testcontainers.community.redis import RedisContainer

    kafka = KafkaContainer(KAFKA_IMAGE).with_kraft()
    one_broker = {f"transaction.state.log.{name}": 1 for name in ("replication.factor", "min.isr", "num.partitions")}
    for name, value in (one_broker | BROKER_PROPERTIES).items():
        kafka.with_env(f"KAFKA_{name.upper().replace('.', '_')}", str(value))
    kafka, redis = stack.enter_context(kafka), stack.enter_context(RedisContainer(REDIS_IMAGE))
    return {
        "kafka": kafka.get_bootstrap_server(),
        "redis": f"redis://{redis.get_container_host_ip()}:{redis.get_exposed_port(6379)}",
    }

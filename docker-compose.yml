name: fraudstream

x-role: &role
  image: fraudstream:0.1.0
  # The worker builds it. No registry has an image of ours under this name.
  pull_policy: never
  restart: unless-stopped
  environment: &settings
    FRAUDSTREAM_KAFKA: kafka:29092
    FRAUDSTREAM_REDIS: redis://redis:6379
  # All must read the one card key, which has a volume apart from the data that it protects.
  volumes: ["home:/data", "keys:/keys"]
  depends_on:
    kafka: {condition: service_healthy}
    redis: {condition: service_healthy}
  healthcheck:
    test: [CMD, python, -c, "import urllib.request as web; web.urlopen('http://127.0.0.1:9100/health')"]
    interval: 10s
    timeout: 5s
    start_period: 90s

services:
  kafka:
    image: apache/kafka:4.1.0
    restart: unless-stopped
    ports: ["127.0.0.1:9092:9092"]
    volumes: ["kafka:/var/lib/kafka/data"]
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: HOST://:9092,INTERNAL://:29092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: HOST://127.0.0.1:9092,INTERNAL://kafka:29092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: HOST:PLAINTEXT,INTERNAL:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INTERNAL
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@kafka:9093
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-broker-api-versions.sh, --bootstrap-server, "kafka:29092"]
      interval: 15s
      timeout: 15s
      start_period: 60s

  redis:
    image: redis:7.4.5
    restart: unless-stopped
    command: [redis-server, --appendonly, "yes", --maxmemory-policy, noeviction]
    ports: ["127.0.0.1:6379:6379"]
    volumes: ["redis:/data"]
    healthcheck:
      test: [CMD, redis-cli, ping]
      interval: 5s
      timeout: 3s

  # Fused, so a decision waits for one commit. `docker compose up --scale worker=3` adds more.
  worker:
    <<: *role
    build: .
    pull_policy: build
    command: [run, aggregator, scorer, --metrics, "0.0.0.0:9100"]

  retrainer:
    <<: *role
    command: [run, retrainer, --metrics, "0.0.0.0:9100"]

  console:
    <<: *role
    command: [run, console, --metrics, "0.0.0.0:9100"]
    environment:
      <<: *settings
      FRAUDSTREAM_LISTEN: 0.0.0.0:8700
    ports: ["127.0.0.1:8700:8700"]

  # docker compose run --rm producer replay --scenario new-fraud
  producer:
    <<: *role
    profiles: [tools]
    restart: "no"
    healthcheck: {disable: true}
    command: [replay, --scenario, new-fraud, --rate, "1000"]

volumes:
  kafka:
  redis:
  home:
  keys:

"""The transport interface, with its Kafka and in-memory implementations."""

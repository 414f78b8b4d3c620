"""Copies records between Kafka and the database."""

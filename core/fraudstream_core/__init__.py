"""What the services share: the Kafka transport, the worker loop, serdes and card tokens."""

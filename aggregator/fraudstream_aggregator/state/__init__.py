"""Card state: in memory, and checkpointed to Redis."""

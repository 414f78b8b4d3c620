"""JSON and Arrow encodings of the events."""

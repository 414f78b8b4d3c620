"""Operator commands: the demo, status, doctor, explain, warm, and repairs of offsets and dead letters."""

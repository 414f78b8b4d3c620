"""The poll, process and commit loop that runs a processor."""

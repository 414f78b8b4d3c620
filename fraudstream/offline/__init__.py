"""Runs the stages over a file in one process, with no servers."""

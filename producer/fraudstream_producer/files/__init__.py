"""Reads files of transactions. `reader.read_file` is the entry point."""

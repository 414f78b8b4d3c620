"""Converts between the bank's wire formats and JSON, which is all that the rest of fraudstream reads and writes.

A record passes `framing` (any wire format to JSON), then `fraudstream_core.mapping`, then `fraudstream_core.pan`, in
the order that `ingest` sets. Add a format that a Schema Registry describes to `formats.WIRE_FORMATS`, and any other to
`framing`.
"""

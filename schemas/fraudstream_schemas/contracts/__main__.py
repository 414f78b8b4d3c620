"""Generates the published contracts: `python -m fraudstream_schemas.contracts FOLDER [--check]`."""

import argparse
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from fraudstream_schemas.contracts.asyncapi import asyncapi
from fraudstream_schemas.contracts.avro import avro_schema
from fraudstream_schemas.contracts.fields import EVENTS
from fraudstream_schemas.contracts.protobuf import proto_text
from fraudstream_schemas.control import ControlRecord


def contracts(events: Mapping[str, type[msgspec.Struct]] = EVENTS) -> dict[str, str]:
    """Each file's text, by its path within `schemas/`."""
    files = {"asyncapi.json": _json(asyncapi()), "json/control.schema.json": _json_schema(ControlRecord)}
    for name, event in events.items():
        files[f"json/{name}.schema.json"] = _json_schema(event)
        files[f"avro/{name}.avsc"] = _json(avro_schema(event))
        files[f"protobuf/{name.replace('-', '_')}.proto"] = proto_text(event)
    return files


def _json_schema(event: Any) -> str:
    schema = msgspec.json.schema(event)
    # This keyword is OpenAPI's, and AsyncAPI refuses its form.
    schema.pop("discriminator", None)
    return _json({"$schema": "https://json-schema.org/draft/2020-12/schema"} | schema)


def _json(document: dict[str, Any]) -> str:
    return json.dumps(document, indent=2) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--check", action="store_true", help="fail if a file is out of date")
    arguments = parser.parse_args()
    for name, text in contracts().items():
        path = arguments.folder / name
        if not arguments.check:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        elif not path.exists() or path.read_text() != text:
            raise SystemExit(f"{path} is out of date; run `make schemas`")


if __name__ == "__main__":
    main()

"""What a change to the contracts would break for those who use the released ones."""

import json
import subprocess
import sys
from pathlib import Path

import avro.schema
from avro.compatibility import ReaderWriterCompatibilityChecker

BUF = Path(sys.executable).with_name("buf")
_WORDS = {"title", "description"}
# Others write these, so they may not gain a required field. They read the rest, which may not lose one.
_INPUTS = {"Transaction", "Label"}


def breaks(released, current):
    """Each fault as (format, message). Both are folders laid out as `schemas/` is."""
    faults = []
    for name, compare in (("json", _json_breaks), ("avro", _avro_breaks)):
        for old in sorted((released / name).iterdir()):
            new = current / name / old.name
            found = compare(old.read_text(), new.read_text()) if new.exists() else ["it is gone"]
            faults += [(name, f"{old.name}: {fault}") for fault in found]
    buf = [BUF, "breaking", current / "protobuf", "--against", released / "protobuf"]
    if (done := subprocess.run(buf, capture_output=True, text=True, check=False)).returncode:
        faults.append(("protobuf", done.stdout + done.stderr))
    return faults


def _avro_breaks(old, new):
    old, new = avro.schema.parse(old), avro.schema.parse(new)
    for reader, writer in ((old, new), (new, old)):
        yield from ReaderWriterCompatibilityChecker().get_compatibility(reader, writer).messages


def _json_breaks(old, new):
    old, new = json.loads(old)["$defs"], json.loads(new)["$defs"]
    for name, before in old.items():
        after = new.get(name, {"properties": {}, "required": []})
        for field, declared in before["properties"].items():
            if _meaning(declared) != _meaning(after["properties"].get(field)):
                yield f"{name}.{field} is changed or gone"
        more, fewer = (after, before) if name in _INPUTS else (before, after)
        for field in sorted(set(more["required"]) - set(fewer["required"])):
            yield f"{name}.{field} is {'now' if name in _INPUTS else 'no longer'} required"


def _meaning(declared):
    return declared and {key: value for key, value in declared.items() if key not in _WORDS}

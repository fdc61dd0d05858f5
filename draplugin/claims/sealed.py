"""The envelope of every JSON file that must outlive a release of this program.

    {"format": 1, "sha256": "<of the second line, as stored>"}
    {...}

The checksum covers bytes, not a re-serialised object, so a field from a newer release cannot break it.
"""

import hashlib
import json
from typing import Any

FORMAT = 1


class Damaged(Exception):
    pass


def seal(body: dict[str, Any], version: int = FORMAT) -> bytes:
    line = json.dumps(body, sort_keys=True).encode() + b"\n"
    header = {"format": version, "sha256": hashlib.sha256(line).hexdigest()}
    return json.dumps(header).encode() + b"\n" + line


def unseal(stored: bytes) -> tuple[dict[str, Any], int]:
    """The body and its format. Later formats only add fields, so they are read too."""
    first, _, line = stored.partition(b"\n")
    try:
        header = json.loads(first)
        if header["sha256"] != hashlib.sha256(line).hexdigest():
            raise Damaged("its checksum does not match")
        return field({"body": json.loads(line)}, "body", dict), field(header, "format", int)
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise Damaged("it is not in the checkpoint's format") from error


def field(body: object, name: str, kind: type) -> Any:
    if not isinstance(body, dict) or not isinstance(body.get(name), kind):
        raise Damaged(f"its {name!r} is missing or of the wrong type")
    return body[name]

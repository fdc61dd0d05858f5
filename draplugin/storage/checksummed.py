"""The format of every JSON file that later and earlier versions must be able to read.

    {"format": 1, "sha256": "<of the second line, as stored>"}
    {...}

The checksum covers the stored bytes and not a re-serialised object, so a field from a newer version cannot break it.
"""

import hashlib
import json
import logging
from contextlib import suppress
from typing import Any

from draplugin.logs import ChangeLogger
from draplugin.storage.safe_dir import SafeDir

log = logging.getLogger(__name__)

FORMAT = 1
_SPARE_BYTES = 128 << 10


class Damaged(Exception):
    pass


def with_checksum(body: dict[str, Any], version: int = FORMAT) -> bytes:
    line = json.dumps(body, sort_keys=True).encode() + b"\n"
    header = {"format": version, "sha256": hashlib.sha256(line).hexdigest()}
    return json.dumps(header).encode() + b"\n" + line


def verify_checksum(stored: bytes) -> tuple[dict[str, Any], int]:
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


class ChecksummedFile:
    """A whole-node file with one writer at a time. A missing or damaged one reads as empty.

    Replacing a file needs free space. So one that must outlast a full disk `has_spare`: a second file, whose space is
    set aside in good time, and which is overwritten in place.
    """

    def __init__(self, folder: SafeDir, name: str, *, has_spare: bool = False) -> None:
        self._folder = folder
        self._name = name
        self._spare = f"{name}.spare" if has_spare else None
        self._format = FORMAT
        self._damage = ChangeLogger(log)
        self.body: dict[str, Any] = {}

    def read(self) -> dict[str, Any]:
        try:
            self.body, self._format = self._read_spare() or verify_checksum(self._folder.read(self._name))
        except PermissionError:
            raise
        except (OSError, Damaged) as error:
            self.body = {}
            if not isinstance(error, FileNotFoundError):
                self._damage.say(f"ignoring {self._folder.path / self._name}: {error}")
        return self.body

    def update(self, **fields: object) -> None:
        """Write only if something changes, and keep the fields that a newer version added."""
        if (body := self.body | fields) != self.body:
            content = with_checksum(body, self._format)
            try:
                self._folder.write(self._name, content, durable=True)
            except OSError:
                if not self._spare:
                    raise
                self._folder.overwrite(self._spare, self._version() + content + b"\0")
            else:
                self.set_spare_aside()
            self.body = body

    def set_spare_aside(self) -> None:
        with suppress(OSError):
            if self._spare and not self._folder.stat(self._spare):
                self._folder.write(self._spare, bytes(_SPARE_BYTES), durable=False)

    def _read_spare(self) -> tuple[dict[str, Any], int] | None:
        with suppress(OSError, Damaged):
            if self._spare and (spare := self._folder.read(self._spare)).startswith(version := self._version()):
                return verify_checksum(spare.removeprefix(version).partition(b"\0")[0])
        return None

    def _version(self) -> bytes:
        """The spare begins with this, and so counts only until the file is next replaced."""
        status = self._folder.stat(self._name)
        return b"%d\n" % (status.st_mtime_ns if status else 0)

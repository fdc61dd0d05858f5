"""What the operator has asked for with `draplugin gpu`. It is a file, so it holds while the driver is down."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import msgspec

from draplugin.loops import Signal
from draplugin.storage.checksummed import ChecksummedFile
from draplugin.storage.flock import dir_lock
from draplugin.storage.safe_dir import SafeDir


@dataclass(frozen=True)
class Overrides:
    # Grows with each change, so that the driver can report which one it has applied.
    serial: int = 0
    # The reason given, by UUID.
    cordons: Mapping[str, str] = field(default_factory=dict)
    # By UUID, the serial of the latest `gpu clear`.
    clears: Mapping[str, int] = field(default_factory=dict)
    paused: bool = False
    # By UUID, the serial of the latest `gpu reset`.
    resets: Mapping[str, int] = field(default_factory=dict)


class OverrideStore:
    def __init__(self, folder: SafeDir) -> None:
        self._folder = folder
        self._file = ChecksummedFile(folder, "orders.json", has_spare=True)
        # As of the last `refresh`.
        self.latest = Overrides()
        self.changed = Signal()

    def set_spare_aside(self) -> None:
        """So that a GPU can be cordoned on a full disk, even if none ever was."""
        self._file.set_spare_aside()

    def refresh(self) -> None:
        if (overrides := self.read()) != self.latest:
            self.latest = overrides
            self.changed.notify()

    def read(self) -> Overrides:
        try:
            return msgspec.convert(self._file.read(), Overrides)
        except msgspec.ValidationError:
            return Overrides()

    def update(self, change: Callable[[Overrides], Overrides], serial: int) -> Overrides:
        """Give the time as `serial`. A plain count would start again from zero if the file were lost."""
        with dir_lock(self._folder):
            before = self.read()
            overrides = change(replace(before, serial=max(serial, before.serial + 1)))
            self._file.update(**vars(overrides))
            return overrides

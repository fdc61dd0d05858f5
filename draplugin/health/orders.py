"""What the operator has asked for with `draplugin gpu`. It is a file, so it holds while the driver is down."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from draplugin.claims.folder import Folder
from draplugin.claims.sealed import SealedFile
from draplugin.kubelet.locks import taking_turns


@dataclass(frozen=True)
class Orders:
    # Grows with each change, so that the driver can say how far it has got.
    serial: int = 0
    # The reason given, by UUID.
    cordons: Mapping[str, str] = field(default_factory=dict)
    # By UUID, the serial of the last order to forget that GPU's past.
    clears: Mapping[str, int] = field(default_factory=dict)
    paused: bool = False


class OrderBook:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._file = SealedFile(folder, "orders.json")

    def read(self) -> Orders:
        body = self._file.read()
        try:
            return Orders(
                int(body["serial"]),
                {uuid: str(reason) for uuid, reason in body["cordons"].items()},
                {uuid: int(serial) for uuid, serial in body["clears"].items()},
                bool(body["paused"]),
            )
        except (ValueError, TypeError, LookupError, AttributeError):
            return Orders()

    def give(self, change: Callable[[Orders], Orders], serial: int) -> Orders:
        """`serial` is the time, rather than a count, which a lost file would start again."""
        with taking_turns(self._folder):
            before = self.read()
            orders = change(replace(before, serial=max(serial, before.serial + 1)))
            self._file.update(**vars(orders))
            return orders

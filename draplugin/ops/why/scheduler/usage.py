"""What allocations take: whole devices, shares of a device's capacity, and counters that devices have in common."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cache
from typing import NamedTuple

from draplugin.cluster.quantity import quantity
from draplugin.cluster.types import JsonObject
from draplugin.ops.view.devices import Key

Amount = int | Fraction


@cache
def amount(text: str) -> Amount:
    """A quantity. Nearly all are whole, and fractions are slow to add."""
    value = quantity(text)
    return int(value) if value.denominator == 1 else value


class Budget(NamedTuple):
    """One capacity of a shared device, or one counter."""

    # The device, or the counter set in its place.
    owner: Key
    name: str
    limit: Amount


@dataclass(frozen=True)
class Booking:
    device: Key
    is_share: bool = False
    is_admin: bool = False
    capacity: Mapping[Budget, Amount] = field(default_factory=dict)
    counters: Mapping[Budget, Amount] = field(default_factory=dict)


class Usage:
    def __init__(self, bookings: Iterable[Booking] = ()) -> None:
        # By device, and by whether they are shares.
        self._bookings: Counter[tuple[Key, bool]] = Counter()
        self._used: defaultdict[Budget, Amount] = defaultdict(int)
        for booking in bookings:
            self.add(booking)

    def admits(self, booking: Booking) -> bool:
        is_taken = self._bookings[booking.device, False] or (
            self._bookings[booking.device, True] and not booking.is_share
        )
        # Admin access may have a device that is taken, but is charged like any other (kubernetes#140729).
        if is_taken and not booking.is_admin:
            return False
        return all(self._used[budget] + cost <= budget.limit for budget, cost in self._costs(booking))

    def left(self, budget: Budget) -> Amount:
        return budget.limit - self._used[budget]

    def add(self, booking: Booking) -> None:
        for budget, cost in self._costs(booking):
            self._used[budget] += cost
        self._bookings[booking.device, booking.is_share] += 1

    def remove(self, booking: Booking) -> None:
        self._bookings[booking.device, booking.is_share] -= 1
        for budget, cost in self._costs(booking):
            self._used[budget] -= cost

    def _costs(self, booking: Booking) -> list[tuple[Budget, Amount]]:
        # A shared device's counters are paid once, by its first share.
        is_paid = booking.is_share and self._bookings[booking.device, True] > 0
        return [*booking.capacity.items(), *(() if is_paid else booking.counters.items())]


def consumed(capacity: JsonObject, asked: str | None) -> Amount | None:
    """How much of a capacity a request takes, once its policy has rounded it up; None if it can never have that."""
    policy, total = capacity.get("requestPolicy") or {}, amount(capacity["value"])
    if asked is None:
        return amount(policy.get("default") or capacity["value"])
    wanted = amount(asked)
    if valid := policy.get("validValues"):
        return next((each for each in map(amount, valid) if wanted <= each <= total), None)
    if limits := policy.get("validRange"):
        least = amount(limits.get("min") or "0")
        wanted, total = max(wanted, least), min(total, amount(limits.get("max") or capacity["value"]))
        if step := amount(limits.get("step") or "0"):
            wanted = least + step * math.ceil(Fraction(wanted - least) / step)
    return wanted if wanted <= total else None

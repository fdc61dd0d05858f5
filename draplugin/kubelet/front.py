"""Decides whether this process is the one that the kubelet talks to, and makes it so.

In front stands the newest shim, else the active driver, of those that stay and answer. Only that process
has a door. Each process only ever takes the front; none assigns it to another.
"""

import functools
import itertools
import logging
import threading
import time
from collections.abc import Callable
from pathlib import Path

from draplugin.claims.folder import Folder
from draplugin.kubelet.client import is_listening
from draplugin.kubelet.door import Door
from draplugin.kubelet.foreign import ForeignPlugins
from draplugin.kubelet.links import Links, Registration
from draplugin.kubelet.locks import taking_turns
from draplugin.kubelet.server import DRA_VERSIONS, HEALTH_VERSIONS, PLUGIN_TYPE, Plugin
from draplugin.kubelet.siblings import Flag, Member, Role, Siblings
from draplugin.kubelet.wire.registration_pb2 import PluginInfo
from draplugin.logs import Notice
from draplugin.paths import NodePaths
from draplugin.timing import Backoff, Due, Loop

log = logging.getLogger(__name__)

_ROUND_SECONDS = 1
_PING_EVERY_SECONDS = 10
# The kubelet looks at its registry once a second.
KUBELET_NOTICES_SECONDS = 1.5


def _rank(member: Member) -> tuple[bool, bool, Member]:
    return member.role == Role.SHIM, member.has(Flag.ACTIVE), member


class Front:
    def __init__(self, paths: NodePaths, siblings: Siblings, plugin: Plugin, patience: float) -> None:
        self._paths = paths
        self._siblings = siblings
        self._plugin = plugin
        self._patience = patience
        self.links = Links(paths)
        self._foreign_plugins = ForeignPlugins(paths)
        # The socket of another plugin under our name; it stays set through that plugin's restarts.
        self.foreign: Path | None = None
        self._foreign_seen = 0.0
        self._door: Door | None = None
        self._door_numbers = itertools.cycle(range(0x1000))
        self._closing: list[threading.Thread] = []
        # Siblings that we have seen serving, and whose leaving will wake the loop.
        self._watched: set[Member] = set()
        self._withdrawn = False
        self._retry_at: float | None = None
        self._retry_delays = Backoff(60, first=4)
        self._lock = threading.Lock()
        self._notice = Notice(log)
        self._due = Due(_PING_EVERY_SECONDS, paths.registry, paths.run)
        self._loop = Loop("standing in front", self._round, longest_retry=2)

    def start(self) -> None:
        self._loop.start()

    def is_mine(self) -> bool:
        registration, door = self.links.current(), self._door
        return bool(registration and door and registration.door == door.path.name)

    def door_answers(self) -> bool:
        return (door := self._door) is None or door.answers()

    def find_foreign(self) -> Path | None:
        """Look now, for callers who must not act on a second-old answer."""
        if found := self._foreign_plugins.find():
            self._foreign_seen, self.foreign = time.monotonic(), found
        elif time.monotonic() - self._foreign_seen > self._patience:
            self.foreign = None
        return self.foreign

    def has_made_way(self) -> bool:
        """Whether another plugin answers the kubelet, at this moment, in our place."""
        foreign = self.foreign
        return foreign is not None and is_listening(foreign) and self.links.current() is None

    def deregister(self) -> None:
        """The door stays open, for calls that the kubelet makes before it notices."""
        with self._lock:
            self._withdrawn = True
            self.links.deregister(unnoticed=self.foreign is not None)

    def resume(self) -> None:
        self._withdrawn = False
        self._look_now()

    def stop(self) -> None:
        """Return once every call in flight has been answered."""
        self._loop.stop()
        self._close_door()
        for closing in self._closing:
            closing.join()

    def info(self) -> PluginInfo:
        registration = self.links.current()
        return PluginInfo(
            type=PLUGIN_TYPE,
            name=self._paths.driver_name,
            endpoint=str(self.links.endpoint(registration.id)) if registration else "",
            supported_versions=[*DRA_VERSIONS, *HEALTH_VERSIONS],
        )

    def registered(self, error: str | None) -> None:
        if error is not None:
            # Kubelets before 1.36 do not try again by themselves.
            log.warning("the kubelet refused the registration, which will be made again: %s", error)
            self._retry_at = time.monotonic() + self._retry_delays.next()
        elif registration := self.links.current():
            log.info("registered with the kubelet as %s", self._paths.driver_name)
            self._retry_at = None
            self.links.confirm(registration.id)

    def _look_now(self) -> None:
        self._due.hurry()
        self._loop.wake()

    def _round(self) -> float:
        if not (self._due.is_due() or self.foreign or self._retry_at):
            return _ROUND_SECONDS
        with self._lock:
            if foreign := self.find_foreign():
                self._step_aside(foreign)
            elif not self._withdrawn:
                self._notice.say(None)
                self._contend()
        self._siblings.bury_the_dead()
        self._due.done()
        return _ROUND_SECONDS

    def _step_aside(self, foreign: Path) -> None:
        self._notice.say(f"stepping aside: another plugin serves {self._paths.driver_name} at {foreign}")
        if self.is_mine():
            time.sleep(KUBELET_NOTICES_SECONDS)  # Until then, the kubelet may have nobody else to call.
        self.links.deregister(unnoticed=True)
        self._close_door()

    def _contend(self) -> None:
        if self.is_mine():
            if self._retry_at and time.monotonic() > self._retry_at:
                self._take(self.links.current(), afresh=True)
            return
        self._close_door()
        if not self._siblings.me.has(Flag.STAYING):
            return
        registration = self.links.current()
        answers = functools.cache(self._siblings.answers)
        my_rank = _rank(self._siblings.me)
        for sibling in self._siblings.staying():
            if _rank(sibling) > my_rank and answers(sibling):
                self._watch(sibling)
                return
        self._take(registration, afresh=not self._kubelet_will_follow(registration, answers))

    def _kubelet_will_follow(self, registration: Registration | None, answers: Callable[[Member], bool]) -> bool:
        """Whether swapping the link is enough.

        It is not when the kubelet is connected to a frozen process, or has been backing off from a dead one.
        """
        if registration is None:
            return False
        owner = registration.door.partition(".")[0]
        living = next((member for member in self._siblings.others() if member.name == owner), None)
        if living and answers(living):
            return True
        # A dying process may close its sockets a moment before its locks.
        died_just_now = any(member.name == owner and not member.has(Flag.ALIVE) for member in self._watched)
        return died_just_now and self.links.is_confirmed()

    def _watch(self, sibling: Member) -> None:
        def wake_when_it_leaves() -> None:
            sibling.wait_while(Flag.STAYING)
            self._look_now()

        if sibling not in self._watched:
            self._watched = {member for member in self._watched if member.has(Flag.ALIVE)} | {sibling}
            threading.Thread(target=wake_when_it_leaves, daemon=True).start()

    def _take(self, seen: Registration | None, *, afresh: bool) -> None:
        with taking_turns(Folder(self._paths.run)):
            if self.links.current() != seen:
                self._look_now()  # A sibling was quicker, so decide again.
                return
            self._close_door()
            name = f"{self._siblings.me.name}.{next(self._door_numbers):x}"
            self._door = Door(self._paths.run / name, self._plugin, self)
            if seen and not afresh:
                self.links.hand_to(seen.id, name)
                log.info("took over the kubelet from %s", seen.door.partition(".")[0])
            else:
                self._retry_at = None
                self.links.register(name)
                log.info("asking the kubelet to register %s", self._paths.driver_name)

    def _close_door(self) -> None:
        if door := self._door:
            self._door = None
            self._closing = [*filter(threading.Thread.is_alive, self._closing), door.close()]

"""Calls to many nodes at once, any of which may never return."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from itertools import islice
from typing import TypeVar

T = TypeVar("T")


def start(call: Callable[[], T]) -> Future[T]:
    """Its thread is a daemon, so neither Ctrl-C nor the exit waits for it."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def concurrently(calls: Sequence[Callable[[], T]], most: int) -> Iterator[T]:
    """Their results, as they come. After Ctrl-C or an error, the remaining calls are not made."""
    waiting = iter(calls)
    running: set[Future[T]] = set()
    while running := running | set(map(start, islice(waiting, most - len(running)))):
        done, running = wait(running, return_when=FIRST_COMPLETED)
        yield from (future.result() for future in done)

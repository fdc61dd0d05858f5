"""Tests wait for conditions, and generously: how fast something is belongs in the benchmark."""

import time


def eventually(condition, what="a condition", seconds=150, interval=0.05):
    """The condition's first true value."""
    end = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > end:
            raise AssertionError(f"waited {seconds} s for {what}")
        time.sleep(interval)
        interval = min(interval * 1.3, max(interval, 0.3))
    return value

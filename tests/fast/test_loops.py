import threading

import pytest

from draplugin.errors import Problem
from draplugin.loops import UNTIL_WOKEN, Loop, Signal, in_turn
from tests.waiting import eventually


def test_a_loop_that_waits_to_be_woken_has_no_thread_and_misses_no_signal():
    changed, wanted, seen = Signal(), [0], [None]

    def step():
        seen[0] = wanted[0]
        return UNTIL_WOKEN

    (loop := Loop("copying", step, wake_on=[changed])).start()
    for number in range(2000):
        wanted[0] = number
        changed.notify()
        eventually(lambda: seen == wanted, interval=0)
    eventually(lambda: "copying" not in [thread.name for thread in threading.enumerate()])
    loop.stop()
    wanted[0] = -1
    loop.wake()
    assert "copying" not in [thread.name for thread in threading.enumerate()]
    assert seen == [1999]


def test_of_steps_in_turn_one_that_fails_keeps_no_other_back():
    def fail():
        raise Problem("no")

    ran = []
    assert in_turn(lambda: UNTIL_WOKEN, lambda: 2)() == 2
    with pytest.raises(Problem, match="no"):
        in_turn(fail, lambda: ran.append(1))()
    assert ran == [1]

"""Whichever GPUs stall, the others are read, and no second call waits on one that stalls."""

import threading
from collections import Counter

import pytest

from draplugin.gpu.model import Failure, Reading
from draplugin.gpu.worker.watch import Poller
from tests.waiting import eventually


@pytest.mark.parametrize("stalled", ["a", "d", "bc", "abd"])
def test_stalled_gpus_cost_only_themselves_and_return(stalled):
    reads, mended, latest = Counter(), threading.Event(), {}

    def read(uuid):
        reads[uuid] += 1
        if uuid in stalled:
            mended.wait()
        return Reading()

    def failures():
        latest.update(poller.poll("abcd"))
        return {uuid: reading.failure for uuid, reading in latest.items()}

    poller = Poller(read, wait_seconds=0.05, stall_seconds=0.05)
    eventually(lambda: failures() == {uuid: Failure.STALLED if uuid in stalled else None for uuid in "abcd"})
    assert [reads[uuid] for uuid in stalled] == [1] * len(stalled)
    mended.set()
    eventually(lambda: failures() == dict.fromkeys("abcd"))

"""The thorough test, on a libcuda that interprets its PTX. So the kernels' own text is what runs, on tiny sizes."""

import ctypes
import re
import struct
from argparse import ArgumentTypeError

import pytest

from draplugin.cli.serve import interval
from draplugin.driver.dirty import holder_of, is_too_much
from draplugin.errors import Problem
from draplugin.gpu import exercises
from draplugin.health import tested

FORMATS = {"u32": "<I", "u64": "<Q", "f32": "<f"}
ARITHMETIC = {
    "mov": lambda a: a,
    "cvta": lambda a: a,
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "rem": lambda a, b: a % b,
    "mad": lambda a, b, c: a * b + c,
    "fma": lambda a, b, c: a * b + c,
}


class Cuda:
    def __init__(self, free=1024, stuck_bit_at=None, fma=ARITHMETIC["fma"]):
        self.memory, self.free, self.stuck_bit_at = bytearray(), free, stuck_bit_at
        self.arithmetic = ARITHMETIC | {"fma": fma}

    def __call__(self, function, *arguments):
        a = [getattr(argument, "_obj", argument) for argument in arguments]
        match function.removesuffix("_v2"):
            case "cuModuleGetFunction":
                self.kernel = re.search(
                    rf"\.entry {a[2].decode()}\((.*?)\)\s*{{(.*?)}}", exercises.KERNELS.decode(), re.S
                )
            case "cuMemGetInfo":
                a[0].value = self.free
            case "cuMemAlloc":
                a[0].value = len(self.memory)
                self.memory += b"\x07" * a[1].value
            case "cuMemcpyHtoD":
                self.memory[a[0].value : a[0].value + a[2].value] = a[1]
            case "cuMemsetD8":
                self.memory[a[0].value : a[0].value + a[2].value] = bytes([a[1]]) * a[2].value
            case "cuMemcpyDtoH":
                ctypes.memmove(ctypes.addressof(a[0]), bytes(self.memory[a[1].value :]), a[2].value)
            case "cuEventElapsedTime":
                a[0].value = 2
            case "cuLaunchKernel":
                self.launch(blocks=a[1], width=a[4], pointers=a[9])

    def launch(self, blocks, width, pointers):
        declared = zip(re.findall(r"\.param \.(\w+) (\w+)", self.kernel[1]), pointers, strict=True)
        values = {
            name: int.from_bytes(ctypes.string_at(at, int(kind[1:]) // 8), "little") for (kind, name), at in declared
        }
        lines = [
            re.findall(r"[^\s,;\[\]]+", line) for line in self.kernel[2].strip().splitlines() if ".reg" not in line
        ]
        for block in range(blocks):
            for thread in range(width):
                self.run(lines, values | {"%ctaid.x": block, "%ntid.x": width, "%tid.x": thread, "0f00000000": 0.0})
        if self.stuck_bit_at and len(self.memory) > self.stuck_bit_at:
            self.memory[self.stuck_bit_at] |= 1

    def run(self, lines, registers):
        at = 0
        while (words := lines[at]) != ["ret"]:
            at += 1
            if words[0].endswith(":") or (words[0].startswith("@") and not registers[words[0][1:]]):
                continue
            name, target, *sources = words[1:] if words[0].startswith("@") else words
            operation, *_, kind = [*name.split("."), ""] if name == "bra" else name.split(".")
            values = [int(source) if source.isdecimal() else registers[source] for source in sources]
            if operation == "bra":
                at = lines.index([f"{target}:"])
            elif name == "setp.ne.u32":
                registers[target] = values[0] != values[1]
            elif operation == "ld":
                registers[target] = values[0] if ".param." in name else self.load(kind, values[0])
            elif operation in ("st", "red"):
                before = self.load(kind, registers[target]) if operation == "red" else 0
                struct.pack_into(FORMATS[kind], self.memory, registers[target], before + values[0])
            else:
                result = self.arithmetic[operation](*values)
                registers[target] = result if kind == "f32" else result % 2 ** (64 if "wide" in name else int(kind[1:]))

    def load(self, kind, address):
        return struct.unpack_from(FORMATS[kind], self.memory, address)[0]


@pytest.fixture
def exercise(monkeypatch):
    assert exercises.ORDER * 127**2 < 2**24
    assert exercises.ORDER**2 % exercises.THREADS == exercises.CHUNK_BYTES // 4 % exercises.THREADS == 0
    for name, value in {"ORDER": 12, "THREADS": 8, "CHUNK_BYTES": 256, "_PRODUCTS": 1}.items():
        monkeypatch.setattr(exercises, name, value)
    return lambda **options: exercises.exercise(Cuda(**options), ctypes.c_int())


def test_a_good_gpu_passes_and_its_copies_are_timed(exercise):
    assert exercise() == 8 * 256 / 0.002


def test_a_stuck_bit_and_a_bad_multiplier_are_wrong_results(exercise):
    with pytest.raises(exercises.WrongResult, match="1 words of its memory"):
        exercise(stuck_bit_at=3 * 12 * 12 * 4 + 8 + 3 * 256 - 1)
    with pytest.raises(exercises.WrongResult, match="matrix product"):
        exercise(fma=lambda a, b, c: a * b + c + 1)


def test_too_little_memory_is_no_wrong_result(exercise):
    with pytest.raises(Problem, match="are free") as raised:
        exercise(free=300)
    assert not isinstance(raised.value, exercises.WrongResult)


def test_slow_copies_are_judged_by_a_past_that_they_do_not_lower():
    past = tested.Tested().after(1, could_run=True, speed=100)
    assert not past.after(2, could_run=True, speed=10).slowness
    past = past.after(2, could_run=True, speed=100)
    for now in range(20):
        past = past.after(now, could_run=True, speed=60)
    assert past.slowness.health == "Degraded"
    assert past.is_due(5000, None, is_suspect=False)
    assert not past.after(30, could_run=True, speed=90).slowness


@pytest.mark.parametrize(
    ("could_run", "later", "seconds", "is_suspect", "is_due"),
    [
        (True, 10**9, None, False, False),
        (True, 0, None, True, True),
        (True, 86399, 86400, False, False),
        (True, 86400, 86400, False, True),
        (True, -5, 86400, False, True),
        (False, 60, None, True, False),
        (False, 3600, None, True, True),
        (False, 3600, 86400, False, True),
        (False, 3600, None, False, False),
    ],
)
def test_when_a_test_is_due(could_run, later, seconds, is_suspect, is_due):
    assert tested.Tested(1000, could_run).is_due(1000 + later, seconds, is_suspect=is_suspect) == is_due


def test_an_interval_works_as_typed_or_is_refused():
    assert list(map(interval, ("", "Never", "0", "24h", "1 day"))) == [None, None, None, 86400, 86400]
    with pytest.raises(ArgumentTypeError, match="with a unit"):
        interval("24")


def test_memory_near_the_limit_changes_nothing_and_an_open_gpu_accuses_nobody():
    assert [is_too_much(900 << 20, was_dirty=was) for was in (False, True)] == [False, True]
    assert holder_of([], ["dcgm (PID 7)"]) == "dcgm (PID 7) or another process (NVML does not say which)"

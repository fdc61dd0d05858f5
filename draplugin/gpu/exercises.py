"""The thorough test of a GPU: patterns in its free memory, a matrix product, and the speed of copies.

Each function works in the current CUDA context, and leaves its memory to the end of the process.
"""

import ctypes
import random
from array import array
from collections.abc import Callable, Sequence
from ctypes import byref, c_float, c_int, c_size_t, c_uint32, c_uint64, c_void_p

from draplugin.errors import Problem

# Calls a function of libcuda, and raises a Problem if that fails.
Cuda = Callable[..., None]

THREADS = 256
# Larger than any GPU's cache.
CHUNK_BYTES = 256 << 20
ORDER = 1024
_PRODUCTS = 16
_COPIES = 8
_TIMINGS = 5
_IS_INTEGRATED = 18
# Each thread has one word, or one element of the product.
KERNELS = b"""
.version 6.0
.target sm_50
.address_size 64

// words[i] = i * step + seed
.visible .entry fill(.param .u64 words, .param .u32 seed, .param .u32 step)
{
    .reg .u32 %block, %width, %index, %value, %step;
    .reg .u64 %address;
    mov.u32 %block, %ctaid.x;
    mov.u32 %width, %ntid.x;
    mov.u32 %index, %tid.x;
    mad.lo.u32 %index, %block, %width, %index;
    ld.param.u32 %value, [seed];
    ld.param.u32 %step, [step];
    mad.lo.u32 %value, %index, %step, %value;
    ld.param.u64 %address, [words];
    cvta.to.global.u64 %address, %address;
    mad.wide.u32 %address, %index, 4, %address;
    st.global.u32 [%address], %value;
    ret;
}

// *wrong += words[i] != i * step + seed
.visible .entry check(.param .u64 words, .param .u32 seed, .param .u32 step, .param .u64 wrong)
{
    .reg .u32 %block, %width, %index, %value, %step, %found;
    .reg .u64 %address;
    .reg .pred %differs;
    mov.u32 %block, %ctaid.x;
    mov.u32 %width, %ntid.x;
    mov.u32 %index, %tid.x;
    mad.lo.u32 %index, %block, %width, %index;
    ld.param.u32 %value, [seed];
    ld.param.u32 %step, [step];
    mad.lo.u32 %value, %index, %step, %value;
    ld.param.u64 %address, [words];
    cvta.to.global.u64 %address, %address;
    mad.wide.u32 %address, %index, 4, %address;
    ld.global.u32 %found, [%address];
    setp.ne.u32 %differs, %found, %value;
    ld.param.u64 %address, [wrong];
    cvta.to.global.u64 %address, %address;
    @%differs red.global.add.u64 [%address], 1;
    ret;
}

// out = left * right, for square matrices that are stored by rows
.visible .entry multiply(.param .u64 left, .param .u64 right, .param .u64 out, .param .u32 order)
{
    .reg .u32 %block, %width, %index, %order, %column, %first, %todo;
    .reg .u64 %left, %right, %out;
    .reg .f32 %sum, %one, %other;
    .reg .pred %more;
    mov.u32 %block, %ctaid.x;
    mov.u32 %width, %ntid.x;
    mov.u32 %index, %tid.x;
    mad.lo.u32 %index, %block, %width, %index;
    ld.param.u32 %order, [order];
    rem.u32 %column, %index, %order;
    sub.u32 %first, %index, %column;
    ld.param.u64 %left, [left];
    cvta.to.global.u64 %left, %left;
    mad.wide.u32 %left, %first, 4, %left;
    ld.param.u64 %right, [right];
    cvta.to.global.u64 %right, %right;
    mad.wide.u32 %right, %column, 4, %right;
    mov.f32 %sum, 0f00000000;
    mov.u32 %todo, %order;
NEXT:
    ld.global.f32 %one, [%left];
    ld.global.f32 %other, [%right];
    fma.rn.f32 %sum, %one, %other, %sum;
    add.u64 %left, %left, 4;
    mad.wide.u32 %right, %order, 4, %right;
    sub.u32 %todo, %todo, 1;
    setp.ne.u32 %more, %todo, 0;
    @%more bra NEXT;
    ld.param.u64 %out, [out];
    cvta.to.global.u64 %out, %out;
    mad.wide.u32 %out, %index, 4, %out;
    st.global.f32 [%out], %sum;
    ret;
}
"""


class WrongResult(Problem):
    """The GPU did the work and got it wrong. No other failure of a test says anything of the GPU."""


def exercise(cuda: Cuda, device: c_int) -> float:
    """Returns the bytes that it copies in a second."""
    module = c_void_p()
    cuda("cuModuleLoadData", byref(module), KERNELS)

    def launch(name: bytes, threads: int, *arguments: c_uint32 | c_uint64) -> None:
        kernel, parameters = c_void_p(), (c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
        cuda("cuModuleGetFunction", byref(kernel), module, name)
        cuda("cuLaunchKernel", kernel, threads // THREADS, 1, 1, THREADS, 1, 1, 0, None, parameters, None)

    _multiply(cuda, launch)
    counter, chunks = _allocate(cuda, 8), _take_memory(cuda, device)
    _write_and_read(cuda, launch, chunks, counter)
    return max(_time_copies(cuda, chunks) for _ in range(_TIMINGS))


def _allocate(cuda: Cuda, size: int) -> c_uint64:
    cuda("cuMemAlloc_v2", byref(address := c_uint64()), c_size_t(size))
    return address


def _multiply(cuda: Cuda, launch: Callable[..., None]) -> None:
    # Few rows and columns differ, so the product is cheap to know. Every sum is below 2**24, and so exact in a float.
    rows, columns = ([random.choices(range(128), k=ORDER) for _ in range(count)] for count in (7, 11))
    sums = [[sum(a * b for a, b in zip(row, column, strict=True)) for column in columns] for row in rows]
    left, right = _tiled(rows), _tiled([[column[k] for column in columns] for k in range(ORDER)])
    expected, size = _tiled(sums), c_size_t(len(left))
    on_gpu, found = [_allocate(cuda, len(left)) for _ in range(3)], ctypes.create_string_buffer(len(left))
    cuda("cuMemcpyHtoD_v2", on_gpu[0], left, size)
    cuda("cuMemcpyHtoD_v2", on_gpu[1], right, size)
    for _ in range(_PRODUCTS):
        cuda("cuMemsetD8_v2", on_gpu[2], 0xFF, size)
        launch(b"multiply", ORDER * ORDER, *on_gpu, c_uint32(ORDER))
        cuda("cuCtxSynchronize")
        cuda("cuMemcpyDtoH_v2", found, on_gpu[2], size)
        if found.raw != expected:
            raise WrongResult("a matrix product came out wrong")


def _tiled(tile: Sequence[Sequence[int]]) -> bytes:
    """The matrix that repeats this to the right and downwards."""
    rows = [(array("f", row) * -(-ORDER // len(row)))[:ORDER].tobytes() for row in tile]
    return b"".join(rows[index % len(rows)] for index in range(ORDER))


def _take_memory(cuda: Cuda, device: c_int) -> list[c_uint64]:
    free, total, is_integrated = c_size_t(), c_size_t(), c_int()
    cuda("cuMemGetInfo_v2", byref(free), byref(total))
    cuda("cuDeviceGetAttribute", byref(is_integrated), _IS_INTEGRATED, device)
    count = free.value * 9 // 10 // CHUNK_BYTES
    if count < 2:
        raise Problem(f"only {free.value >> 20} MiB of its memory are free")
    # An integrated GPU's memory is the node's own.
    return [_allocate(cuda, CHUNK_BYTES) for _ in range(2 if is_integrated.value else count)]


def _write_and_read(cuda: Cuda, launch: Callable[..., None], chunks: list[c_uint64], counter: c_uint64) -> None:
    # With an odd step no two words of a chunk are equal, which shows a write that lands in the wrong place.
    patterns = [[(bits, 0)] * len(chunks) for bits in (0, 0xFFFFFFFF, 0x55555555, 0xAAAAAAAA)]
    patterns += [[(random.getrandbits(32), random.getrandbits(32) | 1) for _ in chunks] for _ in range(2)]
    wrong, size = c_uint64(), c_size_t(8)
    cuda("cuMemsetD8_v2", counter, 0, size)
    for pattern in patterns:
        # All is written before any is read, so that no word comes from the cache.
        for name, extra in ((b"fill", ()), (b"check", (counter,))):
            for chunk, (seed, step) in zip(chunks, pattern, strict=True):
                launch(name, CHUNK_BYTES // 4, chunk, c_uint32(seed), c_uint32(step), *extra)
        cuda("cuCtxSynchronize")
        cuda("cuMemcpyDtoH_v2", byref(wrong), counter, size)
        if wrong.value:
            raise WrongResult(f"{wrong.value} words of its memory did not keep what was written")


def _time_copies(cuda: Cuda, chunks: list[c_uint64]) -> float:
    """By the GPU's own clock."""
    start, end, milliseconds = c_void_p(), c_void_p(), c_float()
    for event in (start, end):
        cuda("cuEventCreate", byref(event), 0)
    cuda("cuEventRecord", start, None)
    for index in range(_COPIES):
        cuda("cuMemcpyDtoD_v2", chunks[(index + 1) % len(chunks)], chunks[index % len(chunks)], c_size_t(CHUNK_BYTES))
    cuda("cuEventRecord", end, None)
    cuda("cuEventSynchronize", end)
    cuda("cuEventElapsedTime", byref(milliseconds), start, end)
    return _COPIES * CHUNK_BYTES * 1000 / max(milliseconds.value, 1e-3)

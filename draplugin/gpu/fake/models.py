"""The GPUs that can be faked, with the figures that the real ones report. The B200's MIG ones are rough."""

from dataclasses import dataclass

MAX_FAKE_GPUS = 64


@dataclass(frozen=True)
class Shape:
    """What a MIG profile has in common on all models. `kind` is NVML's number for it, and `id` the GPU's."""

    kind: int
    id: int
    compute_slices: int
    size: int
    starts: tuple[int, ...]
    media: bool = False


_SHAPES = (
    Shape(0, 19, 1, 1, tuple(range(7))),
    Shape(7, 20, 1, 1, tuple(range(7)), media=True),
    Shape(9, 15, 1, 2, (0, 2, 4, 6)),
    Shape(1, 14, 2, 2, (0, 2, 4)),
    Shape(2, 9, 3, 4, (0, 4)),
    Shape(3, 5, 4, 4, (0,)),
    Shape(4, 0, 7, 8, (0,)),
)


@dataclass(frozen=True)
class Profile:
    shape: Shape
    name: str
    memory_mib: int
    multiprocessors: int
    copy_engines: int
    decoders: int
    jpeg_engines: int
    ofa_engines: int
    encoders: int = 0


def _profiles(gigabytes: str, mebibytes: str, multiprocessors: str, *, ampere: bool = False) -> tuple[Profile, ...]:
    decoders = "0 1 1 1 2 2 5" if ampere else "1 1 1 2 3 4 7"
    ofa = "0 1 0 0 0 0 1"
    columns = (
        mebibytes,
        multiprocessors,
        f"1 1 1 2 3 4 {7 if ampere else 8}",
        decoders,
        ofa if ampere else decoders,
        ofa,
    )
    return tuple(
        Profile(shape, f"{shape.compute_slices}g.{size}gb{'+me' if shape.media else ''}", *map(int, figures))
        for shape, size, *figures in zip(_SHAPES, gigabytes.split(), *map(str.split, columns), strict=True)
    )


def _rtx_profile(kind: int, number: int, name: str, media_engines: int, ofa_engines: int = 0) -> Profile:
    """The RTX PRO 6000 has four compute slices, and three memory slices to each."""
    slices = int(name[0])
    memory, multiprocessors = {1: (24192, 46), 2: (48512, 94), 4: (97408, 188)}[slices]
    shape = Shape(kind, number, slices, 3 * slices, tuple(range(0, 12, 3 * slices)), media="+me" in name)
    return Profile(
        shape, name, memory, multiprocessors, slices, media_engines, media_engines, ofa_engines, media_engines
    )


@dataclass(frozen=True)
class Model:
    product: str
    # 0 if it shares the host's.
    memory_mib: int
    # As in NVML's constant: NVML_DEVICE_ARCH_<architecture>.
    architecture: str
    compute_capability: tuple[int, int]
    mig_profiles: tuple[Profile, ...] = ()
    # The models that have none have nodes in /dev/dri instead.
    nvlinks: int = 0
    # Its power draw under full load.
    watts: int = 700
    # With no NVSwitches, how many links each GPU of the board has up.
    mesh: tuple[int, ...] = ()
    # Whether it is a PCIe card, whose links all lead to its neighbour. The two also share a PCIe switch.
    is_bridged: bool = False

    @property
    def has_nvswitch(self) -> bool:
        return bool(self.nvlinks) and not (self.mesh or self.is_bridged)


_A100_40 = _profiles("5 5 10 10 20 20 40", "4864 4864 9856 9856 19968 19968 40192", "14 14 14 28 42 56 98", ampere=True)
_A100_80 = _profiles(
    "10 10 20 20 40 40 80", "9728 9728 19968 19968 40192 40192 80896", "14 14 14 28 42 56 98", ampere=True
)
_H100 = _profiles("10 10 20 20 40 40 80", "9984 9984 20096 20096 40448 40448 81152", "16 16 26 32 60 64 132")
_H200 = _profiles("18 18 35 35 71 71 141", "16384 16384 33280 33280 71424 71424 143360", "16 16 26 32 60 64 132")
_B200 = _profiles("23 23 45 45 90 90 180", "22272 22272 45312 45312 91392 91392 182784", "16 16 30 36 72 72 148")
_RTX_PRO_6000 = (
    _rtx_profile(0, 14, "1g.24gb", 1),
    _rtx_profile(7, 21, "1g.24gb+me", 1, 1),
    _rtx_profile(10, 47, "1g.24gb+gfx", 1),
    _rtx_profile(15, 65, "1g.24gb+me.all", 4, 1),
    _rtx_profile(13, 67, "1g.24gb-me", 0),
    _rtx_profile(1, 5, "2g.48gb", 2),
    _rtx_profile(11, 35, "2g.48gb+gfx", 2),
    _rtx_profile(16, 64, "2g.48gb+me.all", 4, 1),
    _rtx_profile(14, 66, "2g.48gb-me", 0),
    _rtx_profile(3, 0, "4g.96gb", 4, 1),
    _rtx_profile(12, 32, "4g.96gb+gfx", 4, 1),
)

MODELS = {
    "t4": Model("Tesla T4", 15360, "TURING", (7, 5), watts=70),
    "l4": Model("NVIDIA L4", 23034, "ADA", (8, 9), watts=72),
    "a100-40": Model("NVIDIA A100-SXM4-40GB", 40960, "AMPERE", (8, 0), _A100_40, nvlinks=12, watts=400),
    "a100-80": Model("NVIDIA A100-SXM4-80GB", 81920, "AMPERE", (8, 0), _A100_80, nvlinks=12, watts=400),
    "a100-pcie": Model("NVIDIA A100 80GB PCIe", 81920, "AMPERE", (8, 0), _A100_80, 12, 300, is_bridged=True),
    "h100": Model("NVIDIA H100 80GB HBM3", 81559, "HOPPER", (9, 0), _H100, nvlinks=18),
    "h200": Model("NVIDIA H200", 143771, "HOPPER", (9, 0), _H200, nvlinks=18),
    "b200": Model("NVIDIA B200", 183359, "BLACKWELL", (10, 0), _B200, nvlinks=18, watts=1000),
    "rtx-pro-6000": Model(
        "NVIDIA RTX PRO 6000 Blackwell Server Edition", 97887, "BLACKWELL", (12, 0), _RTX_PRO_6000, watts=600
    ),
    "gb10": Model("NVIDIA GB10", 0, "BLACKWELL", (12, 1), watts=140),
    "v100": Model("Tesla V100-SXM2-16GB", 16384, "VOLTA", (7, 0), nvlinks=6, watts=300, mesh=(4, 4, 5, 5)),
}

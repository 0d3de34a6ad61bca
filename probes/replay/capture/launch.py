"""The names and limits of a capture, and one launch of it as the reader gives it."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from bitwatch.probes.numerics.formats import FORMATS
from bitwatch.probes.replay.capture.tensor_maps import DescribedMap

LAUNCH_FOLDER = re.compile(r"replay-([0-9]{1,18})-(.+)")
DUMP_FILE = re.compile(
    r"launch-(?P<sequence>[0-9]+)-(?P<kernel>.+)-arg(?P<offset>[0-9]+)-(?:"
    r"buffer-base0x(?P<base>[0-9a-fA-F]+)\+0x(?P<delta>[0-9a-fA-F]+)-fmt-?[0-9]+"
    r"|(?P<kind>texture|surface)-(?P<width>[0-9]+)x(?P<height>[0-9]+)x(?P<channels>[0-9]+)-fmt(?P<format>-?[0-9]+)"
    r")\.bin"
)
LONGEST_NAME = 128
"""A mangled kernel name can be longer than a file's name may be. From this length on, a name may be a beginning."""

MAX_GRID = (2**31 - 1, 65535, 65535)
MAX_BLOCK = (1024, 1024, 64)
MAX_BLOCK_THREADS = 1024
MAX_CLUSTER_BLOCKS = 16
MAX_SHARED_BYTES = 1 << 20
MAX_ARGUMENT_BYTES = 1 << 15

CHANNEL_TYPES = {16: "float16", 32: "float32", 1: "uint8", 194: "uint8", 200: "int8"}
"""By image format."""

TYPE_WORDS = {
    "float16": "f16",
    "bfloat16": "bf16",
    "float32": "f32",
    "float64": "f64",
    "float8_e4m3fn": "e4m3",
    "float8_e5m2": "e5m2",
    **{f"uint{bits}": f"u{bits}" for bits in (8, 16, 32, 64)},
    **{f"int{bits}": f"s{bits}" for bits in (8, 16, 32, 64)},
}
_TYPES = {
    **{name: name for name, entry in FORMATS.items() if entry.bits >= 8},
    **{word: name for name, word in TYPE_WORDS.items()},
    **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"b{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"fp{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **dict.fromkeys(("half", "f16x2"), "float16"),
    **dict.fromkeys(("float", "single", "tf32"), "float32"),
    **dict.fromkeys(("e4m3x2", "e4m3fn", "fp8e4nv"), "float8_e4m3fn"),
    **dict.fromkeys(("e5m2x2", "fp8e5"), "float8_e5m2"),
    "bf16x2": "bfloat16",
    "double": "float64",
    "short": "int16",
    "int": "int32",
    "long": "int64",
    "bool_": "bool",
}

Dimensions = tuple[int, int, int]
Capability = tuple[int, int]


def type_named(word: str) -> str | None:
    """The key in FORMATS for a type as PTX, Triton, numpy or torch spells it."""
    return _TYPES.get(word.lower().rpartition(".")[2])


def names_kernel(in_file_name: str, kernel: str) -> bool:
    return in_file_name == kernel or (len(in_file_name) >= LONGEST_NAME and kernel.startswith(in_file_name))


def shape_problem(grid: Sequence[int], block: Sequence[int], shared_bytes: int) -> str | None:
    """Why no CUDA device could run a launch of this shape."""
    for what, sizes, limits in (("grid", grid, MAX_GRID), ("block", block, MAX_BLOCK)):
        for axis, size, limit in zip("xyz", sizes, limits, strict=True):
            if not 1 <= size <= limit:
                return f"the {what}'s {axis} size is {size}, and CUDA allows 1 to {limit}"
    if (threads := block[0] * block[1] * block[2]) > MAX_BLOCK_THREADS:
        return f"the block has {threads} threads, and CUDA allows {MAX_BLOCK_THREADS}"
    if not 0 <= shared_bytes <= MAX_SHARED_BYTES:
        return f"{shared_bytes} bytes of shared memory are outside the limits of 0 and {MAX_SHARED_BYTES}"
    return None


def cluster_problem(grid: Sequence[int], cluster: Sequence[int]) -> str | None:
    if not 1 <= (blocks := math.prod(cluster)) <= MAX_CLUSTER_BLOCKS or min(cluster) < 1:
        return f"the cluster has {blocks} blocks, and CUDA allows 1 to {MAX_CLUSTER_BLOCKS}"
    if any(size % part for size, part in zip(grid, cluster, strict=True)):
        return f"a grid of {tuple(grid)} blocks is no whole number of clusters of {tuple(cluster)}"
    return None


@dataclass(frozen=True)
class Allocation:
    index: int
    base: int
    size: int
    before: Path
    after: Path | None
    """None where the capture has no image of it after the launch."""
    dtype: str | None = None
    """The name of its elements' type in `numerics.formats.FORMATS`."""
    symbol: str | None = None
    """The module's `.global` or `.const` variable that it holds."""

    @property
    def label(self) -> str:
        return f"alloc {self.index}"


@dataclass(frozen=True)
class Pointer:
    """The 8 bytes at `offset` in the arguments point `delta` bytes into the allocation of that index."""

    offset: int
    allocation: int
    delta: int


@dataclass(frozen=True)
class Image:
    """A texture or a surface, saved after the launch."""

    kind: Literal["texture", "surface"]
    offset: int
    handle: int
    width: int
    height: int
    channels: int
    format: int
    file: Path
    bilinear: bool | None = None
    """None where the log has no sampler for it."""

    @property
    def label(self) -> str:
        return f"{self.kind} {self.offset}"

    @property
    def dtype(self) -> np.dtype[Any]:
        """Of a channel."""
        return np.dtype(CHANNEL_TYPES[self.format])


@dataclass(frozen=True)
class Launch:
    manifest: Path
    sequence: int
    kernel: str
    grid: Dimensions
    block: Dimensions
    shared_bytes: int
    arguments: bytes
    allocations: tuple[Allocation, ...] = ()
    """In the order of their indexes."""
    pointers: tuple[Pointer, ...] = ()
    images: tuple[Image, ...] = ()
    gpu: str | None = None
    capability: Capability | None = None
    driver: str | None = None
    fmad: bool | None = None
    """Whether the assembler was free to fuse a multiply with an add."""
    reference: Literal["hardware", "computed"] | None = None
    ptx: str | None = None
    """The name of its file in the capture's ptx/, where the manifest gives one."""
    cluster: Dimensions | None = None
    """A cluster's shape in blocks, where the launch gave one."""
    cooperative: bool = False
    tensor_maps: tuple[DescribedMap, ...] = ()

    @property
    def block_count(self) -> int:
        return math.prod(self.grid)

    @property
    def block_threads(self) -> int:
        return math.prod(self.block)

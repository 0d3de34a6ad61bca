"""Finding the device memory that a recorded launch can reach, and saving it before and after."""

import contextlib
import ctypes
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from bitwatch.probes.errors import UserError
from bitwatch.probes.numerics.formats import Array
from bitwatch.probes.replay.capture.launch import Dimensions, type_named
from bitwatch.probes.replay.capture.tensor_maps import MAP_BYTES, TensorMap
from bitwatch.probes.replay.capture.writer import Argument, Buffer, write_launch
from bitwatch.probes.replay.cuda.child.gpu import DriverError, Gpu
from bitwatch.probes.replay.cuda.module_text import variable_names

LOWEST_ADDRESS, HIGHEST_ADDRESS = 1 << 32, 1 << 57
MOST_MISSES = 1000
"""Of numbers that are tried as addresses, so that an array of large integers is not asked about one by one."""

_ALIGNMENT = 16


@dataclass(frozen=True)
class Region:
    start: int
    end: int
    dtype: str | None = None
    symbol: str | None = None


@dataclass(frozen=True)
class DeviceArray:
    address: int
    region: Region | None
    """None for an empty array."""
    device: int | None = None


def device_array(gpu: Gpu, value: Any, what: str, dtype: str | None = None) -> DeviceArray | None:
    """None if it is no array on a device. `dtype` overrides its own."""
    # Triton's reinterpret() wraps a tensor, and a CuPy view names the array that owns its memory.
    owner = value if getattr(value, "base", None) is None else value.base
    if hasattr(value, "data_ptr"):
        address = int(value.data_ptr())
    elif hasattr(value, "__cuda_array_interface__"):
        address = int(value.__cuda_array_interface__["data"][0])
        dtype = dtype or type_named(np.dtype(value.__cuda_array_interface__["typestr"]).name)
    else:
        return None
    if not address:
        return DeviceArray(0, None)
    key = gpu.api.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    # Not the driver's allocation: a caching allocator puts many tensors, of different types, into one.
    if hasattr(owner, "untyped_storage"):
        storage = owner.untyped_storage()
        span = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
    elif hasattr(owner, "__cuda_array_interface__") or hasattr(value, "__cuda_array_interface__"):
        span = _extent((owner if hasattr(owner, "__cuda_array_interface__") else value).__cuda_array_interface__)
    else:
        span = _driver_allocation(gpu, address) or (address, address)
    if (device := gpu.try_call("INVALID_VALUE", "cuPointerGetAttribute", key, span[0])) is None:
        raise UserError(f"{what} is not in a GPU's memory. Move it there.")
    region = Region(*span, dtype or type_named(str(getattr(value, "dtype", ""))))
    return DeviceArray(address, region if region.end > region.start else None, int(device))


def _merged(regions: Iterable[Region]) -> list[Region]:
    """Those that overlap become one, which has a type only if they all agree."""
    joined: list[Region] = []
    for region in sorted(regions, key=lambda each: (each.start, each.end)):
        if joined and region.start < joined[-1].end:
            last = joined.pop()
            dtype = last.dtype if last.dtype == region.dtype else None
            region = Region(last.start, max(last.end, region.end), dtype, last.symbol or region.symbol)
        joined.append(region)
    return joined


def _pointed_to(gpu: Gpu, words: Array, known: Sequence[Region]) -> list[Region]:
    """Further memory that these numbers point into: of its driver allocation, the stretch between known regions."""
    words = words[(words >= LOWEST_ADDRESS) & (words < HIGHEST_ADDRESS)]
    for region in known:
        words = words[(words < region.start) | (words >= region.end)]
    words, found, misses = np.unique(words), list[Region](), 0
    while len(words) and misses < MOST_MISSES:
        address = int(words[0])
        if span := _driver_allocation(gpu, address):
            start = max([span[0], *(region.end for region in known if region.end <= address)])
            end = min([span[1], *(region.start for region in known if region.start > address)])
            found.append(Region(start, end))
            words = words[np.searchsorted(words, np.uint64(end)) :]
        else:
            words, misses = words[1:], misses + 1
    return found


def _driver_allocation(gpu: Gpu, address: int) -> tuple[int, int] | None:
    found = gpu.try_call("NOT_FOUND INVALID_VALUE INVALID_CONTEXT", "cuMemGetAddressRange", address)
    return (int(found[0]), int(found[0]) + int(found[1])) if found else None


def _extent(interface: dict[str, Any]) -> tuple[int, int]:
    address, shape, size = int(interface["data"][0]), interface["shape"], np.dtype(interface["typestr"]).itemsize
    if 0 in shape or not interface.get("strides"):
        return address, address + size * int(np.prod(shape))
    reaches = [(length - 1) * stride for length, stride in zip(shape, interface["strides"], strict=True)]
    return address + sum(min(reach, 0) for reach in reaches), address + sum(max(reach, 0) for reach in reaches) + size


def scalar_bytes(value: Any, what: str) -> bytes:
    if value is None:
        return bytes(8)
    if isinstance(value, np.generic):
        return np.asarray(value).tobytes()
    if isinstance(value, bytes | bytearray | ctypes._SimpleCData | ctypes.Structure | ctypes.Union | ctypes.Array):
        return bytes(value)
    raise UserError(
        f"{what} is a Python {type(value).__name__}, which has no fixed size. "
        "Give an array, or a typed scalar such as np.int32(n) or np.float32(x)."
    )


@contextlib.contextmanager
def on_device(gpu: Gpu, kernel: str, arguments: Sequence[Any]) -> Iterator[Mapping[int, DeviceArray]]:
    """Copies of the numpy arrays, by position, whose results are copied back. Views that overlap still do."""
    arrays = {number: each for number, each in enumerate(arguments) if isinstance(each, np.ndarray)}
    spans = {number: _host_region(array, f"argument {number + 1} of {kernel}") for number, array in arrays.items()}
    placed = {number: DeviceArray(0, None) for number, array in arrays.items() if not array.size}
    with contextlib.ExitStack() as allocated:
        for host in _merged(span for number, span in spans.items() if number not in placed):
            members = {number: span for number, span in spans.items() if host.start <= span.start < host.end}
            # A lone array starts as cudaMalloc would start it; views keep the alignment that they have to each other.
            lead = host.start % _ALIGNMENT if len({span.start for span in members.values()}) > 1 else 0
            base = int(gpu.call("cuMemAlloc", lead + host.end - host.start))
            allocated.callback(gpu.api.cuMemFree, base)
            gpu.call("cuMemcpyHtoD", base + lead, host.start, host.end - host.start)
            for number, span in members.items():
                address = base + lead + span.start - host.start
                region = Region(address, address + span.end - span.start, span.dtype)
                placed.setdefault(number, DeviceArray(address, region))
        yield placed
        for number, array in arrays.items():
            if array.size and array.flags.writeable:
                gpu.call("cuMemcpyDtoH", spans[number].start, placed[number].address, array.nbytes)


def _host_region(array: Array, what: str) -> Region:
    if not (array.flags.c_contiguous or array.flags.f_contiguous):
        raise UserError(f"{what} is not contiguous. Give np.ascontiguousarray of it.")
    if array.dtype.hasobject or not array.dtype.isnative:
        raise UserError(f"{what} has the type {array.dtype}, which a GPU cannot read. Convert it.")
    return Region(array.ctypes.data, array.ctypes.data + array.nbytes, type_named(array.dtype.name))


@dataclass(frozen=True)
class Call:
    kernel: str
    ptx: str
    module: int
    grid: Dimensions
    block: Dimensions
    shared_bytes: int
    fmad: bool
    arguments: bytes
    regions: Sequence[Region]
    tensor_maps: Mapping[int, TensorMap] = field(default_factory=dict)
    """By their offsets in the arguments."""
    cluster: Dimensions | None = None
    cooperative: bool = False


def pack(kernel: str, values: Sequence[bytes], places: Sequence[tuple[int, int]]) -> bytes:
    """`places` are the driver's offset and size for each parameter."""
    if len(values) != len(places):
        raise UserError(f"{kernel} takes {len(places)} arguments, and was given {len(values)}.")
    packed = b""
    for number, (value, (offset, size)) in enumerate(zip(values, places, strict=True), 1):
        if len(value) != size:
            raise UserError(f"argument {number} of {kernel} has {len(value)} bytes, and its parameter takes {size}.")
        packed = packed.ljust(offset, b"\0") + value
    return packed


def capture_call(gpu: Gpu, capture: Path, call: Call, start: Callable[[], object]) -> Path:
    """`start` launches the kernel, on any stream of the current context."""
    facts = gpu.facts() | {"fmad": str(call.fmad).lower()}
    gpu.wait()
    buffers = _reachable(gpu, call)

    def write() -> Path:
        arguments = _with_pointers(call, buffers)
        others = list(buffers.values())
        given = call.grid, call.block, arguments, call.shared_bytes, others, facts
        return write_launch(capture, call.kernel, call.ptx, *given, cluster=call.cluster, cooperative=call.cooperative)

    try:
        start()
        gpu.wait()
    except DriverError as error:
        raise UserError(
            f"{call.kernel} failed on the GPU: {error}. What it was given is saved in {write()}: "
            "replay it on the CPU to find the line."
        ) from None
    for region, buffer in buffers.items():
        buffer.after = _read(gpu, region)
    facts["reference"] = "hardware"
    return write()


def _reachable(gpu: Gpu, call: Call) -> dict[Region, Buffer]:
    variables = ((name, gpu.variable(call.module, name)) for name in variable_names(call.ptx))
    symbols = [Region(found[0], sum(found), symbol=name) for name, found in variables if found and found[1]]
    regions = _merged([*call.regions, *symbols])
    images = {region: _read(gpu, region) for region in regions}
    tables = [
        _words(memoryview(image)[-region.start % 8 :])
        for region, image in images.items()
        if region.dtype in (None, "int64", "uint64")
    ]
    for words in (_words(call.arguments), *tables):
        images |= {region: _read(gpu, region) for region in _pointed_to(gpu, words, list(images))}
    return {region: Buffer(image, None, region.dtype, region.start, region.symbol) for region, image in images.items()}


def _read(gpu: Gpu, region: Region) -> bytearray:
    return gpu.read(region.start, region.end - region.start)


def _words(data: bytes | bytearray | memoryview) -> Array:
    return np.frombuffer(data, "<u8", len(data) // 8)


def _with_pointers(call: Call, buffers: dict[Region, Buffer]) -> list[Argument]:
    arguments: list[Argument] = []
    # From the top, so that an address at which one region ends and the next starts goes to the next.
    regions = sorted(buffers, key=lambda region: -region.start)
    offset = 0
    while word := call.arguments[offset : offset + 8]:
        mapped = call.tensor_maps.get(offset)
        address = mapped.address if mapped else int.from_bytes(word, "little") if len(word) == 8 else 0
        inside = next((region for region in regions if region.start <= address <= region.end), None)
        if mapped and inside:
            arguments.append(buffers[inside].mapped(mapped, address - inside.start))
            offset += MAP_BYTES
        else:
            arguments.append(buffers[inside].at(address - inside.start) if inside else word)
            offset += 8
    return arguments

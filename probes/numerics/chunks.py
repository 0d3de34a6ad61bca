"""Walking tensors in pieces that fit the processor's cache, and the arithmetic on those pieces."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import DTypeLike

from bitwatch.probes.numerics.formats import Array, NumberFormat

# A chunk's working copies should stay in the cache; smaller chunks lose the time to numpy's call overhead.
CHUNK = 1 << 16
_CACHE_LINE = 64


def as_bits(array: Array, number: NumberFormat) -> Array:
    """A view of the bit patterns, as unsigned integers in the tensor's own byte order."""
    return array.view(number.unsigned.newbyteorder(array.dtype.byteorder))


def bit_chunks(array: Array, number: NumberFormat) -> Iterator[Array]:
    """The bit patterns in row-major order, as native unsigned integers, whatever the byte and memory order."""
    unsigned, bits = number.unsigned, as_bits(array, number)
    # Reshaping a strided tensor would copy all of it; slicing its flat iterator copies only the slice.
    flat = bits.reshape(-1) if bits.flags.c_contiguous else bits.flat
    for start in range(0, bits.size, CHUNK):
        chunk = flat[start : start + CHUNK].astype(unsigned, copy=False)
        yield chunk & ((1 << number.bits) - 1) if number.bits < 8 else chunk


class Scratch:
    """Aligned arrays that are reused from chunk to chunk. Fresh ones cost several times more, in page faults."""

    def __init__(self) -> None:
        self.size = 0
        self._arrays: dict[tuple[str, DTypeLike], Array] = {}

    def resize(self, size: int) -> None:
        if size != self.size:
            self.size, self._arrays = size, {}

    def get(self, name: str, dtype: DTypeLike, fill: int = 0) -> Array:
        array = self._arrays.get((name, dtype))
        if array is None:
            length = self.size * np.dtype(dtype).itemsize
            raw = np.empty(length + _CACHE_LINE, np.uint8)
            start = -raw.ctypes.data % _CACHE_LINE
            array = self._arrays[name, dtype] = raw[start : start + length].view(dtype)
            array.fill(fill)
        return array


def distances(left: Array, right: Array, flipped: Array, number: NumberFormat, scratch: Scratch) -> Array:
    """How many representable values lie between each pair of bit patterns. `flipped` is their exclusive or."""
    if number.kind != "float":
        if number.kind == "int":
            left, right = (bits.view(number.dtype).astype(number.signed, copy=False) for bits in (left, right))
        # A signed subtraction may wrap, but the true distance always fits the unsigned type of that width.
        between: Array = np.maximum(left, right) - np.minimum(left, right)
        return between.view(number.unsigned)
    # With equal signs, the difference of the patterns is the difference of the magnitudes.
    gaps = np.subtract(left, right, out=scratch.get("gaps", left.dtype))
    np.abs(gaps.view(number.signed), out=gaps.view(number.signed))
    signs = flipped.view(number.signed)
    if signs.min() < 0:
        # With opposite signs, the distance is the sum of the magnitudes: the patterns' sum less its one sign bit.
        across = np.add(left, right, out=scratch.get("across", left.dtype))
        across ^= 1 << (number.bits - 1)
        across ^= gaps
        across &= np.right_shift(signs, number.bits - 1, out=scratch.get("signs", signs.dtype)).view(left.dtype)
        gaps ^= across
    return gaps


def as_words(bits: Array) -> Array:
    """The same bytes as fewer, wider elements, where they divide evenly."""
    return bits.view(np.uint64) if bits.nbytes % 8 == 0 else bits


def count_set_bits(bits: Array) -> int:
    if not hasattr(np, "bitwise_count"):  # numpy 1, which ttnn needs
        return int(np.count_nonzero(np.unpackbits(bits.view(np.uint8))))
    return int(np.bitwise_count(as_words(bits)).sum(dtype=np.uint32))


def dot(left: Array, right: Array) -> float:
    # Above 10,000 float64 elements OpenBLAS wakes its threads, which then spin and double the CPU time.
    step = 8192
    if left.dtype == np.float32 or left.size <= step:
        return float(left.dot(right))
    return sum(float(left[at : at + step].dot(right[at : at + step])) for at in range(0, left.size, step))

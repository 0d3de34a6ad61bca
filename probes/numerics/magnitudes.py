"""The size of one side's values: mean magnitude, RMS, and whether they are all zero or all NaN."""

import math
import sys
from dataclasses import dataclass

import numpy as np

from bitwatch.probes.numerics.chunks import Scratch, bit_chunks, dot
from bitwatch.probes.numerics.formats import Array, NumberFormat

# Sums of float32 squares between these neither overflow nor lose digits to underflow.
_FLOAT32_SAFE = (1e-25, 1e30)


@dataclass(frozen=True)
class Chunk:
    """A piece of one side as floats, with its non-finite values zeroed."""

    values: Array
    sizes: Array
    total: float
    squares: float
    original: Array | None = None
    """The values before zeroing, if any was not finite."""


class Magnitudes:
    """Running sums over one side's finite values, which are first divided by 2**exponent."""

    def __init__(self, name: str, array: Array, number: NumberFormat, scratch: Scratch) -> None:
        self._name, self._number, self._scratch = name, number, scratch
        self.exponent = _exponent(array, number)
        self._elements = self._finite = array.size
        self._nans = 0
        self.total = self.squares = 0.0

    def narrow_sizes(self, bits: Array) -> tuple[Array, float]:
        """A float32 chunk's absolute values, and their sum."""
        sizes = np.abs(bits.view(np.float32), out=self._scratch.get(self._name, np.float32))
        return sizes, dot(sizes, self._scratch.get("ones", np.float32, fill=1))

    def narrow(self, bits: Array) -> Chunk | None:
        """A float32 chunk as it is, or None where float32 arithmetic would not do."""
        sizes, total = self.narrow_sizes(bits)
        squares = dot(sizes, sizes)
        safe = total == 0 or _FLOAT32_SAFE[0] < squares < _FLOAT32_SAFE[1]
        return Chunk(bits.view(np.float32), sizes, total, squares) if safe else None

    def wide(self, bits: Array) -> Chunk:
        values, original = self._scratch.get(self._name + " values", np.float64), None
        np.copyto(values, bits.view(self._number.dtype), casting="unsafe")
        finite = np.isfinite(values)
        if not finite.all():
            original = values.copy()
            np.putmask(values, ~finite, 0)
        sizes = np.abs(values, out=self._scratch.get(self._name, np.float64))
        scaled = self.scaled(sizes)
        return Chunk(values, sizes, float(scaled.sum()), dot(scaled, scaled), original)

    def add(self, chunk: Chunk) -> None:
        self.total += chunk.total
        self.squares += chunk.squares
        if chunk.original is not None:
            self._finite -= chunk.original.size - int(np.count_nonzero(np.isfinite(chunk.original)))
            self._nans += int(np.count_nonzero(np.isnan(chunk.original)))

    def scaled(self, values: Array) -> Array:
        return np.ldexp(values, -self.exponent) if self.exponent else values

    @property
    def mean_abs(self) -> float | None:
        return saturated(np.ldexp(self.total / self._finite, self.exponent)) if self._finite else None

    @property
    def rms(self) -> float:
        return saturated(np.ldexp(math.sqrt(self.squares / self._finite), self.exponent)) if self._finite else 0.0

    @property
    def nonfinite(self) -> int:
        return self._elements - self._finite

    @property
    def all_zero(self) -> bool:
        return 0 < self._elements == self._finite and self.total == 0

    @property
    def all_nan(self) -> bool:
        return 0 < self._elements == self._nans


def _exponent(array: Array, number: NumberFormat) -> int:
    """A power of two that keeps squares from overflowing or vanishing. Only float64's range calls for one."""
    if number.dtype != np.float64:
        return 0
    largest = 0.0
    for bits in bit_chunks(array, number):
        values = bits.view(np.float64)
        ends = [float(values.max()), -float(values.min())]
        if not all(map(math.isfinite, ends)):
            ends = [float(np.abs(values[np.isfinite(values)]).max(initial=0))]
        largest = max(largest, *ends)
    exponent = math.frexp(largest)[1]
    return exponent if abs(exponent) > 200 else 0


def saturated(value: float) -> float:
    """JSON has no infinity, so an overflow is reported as the largest float64."""
    return min(float(value), sys.float_info.max)

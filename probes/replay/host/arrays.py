"""numpy arrays and CPU torch tensors as the allocations of a capture. Views keep their strides, and still overlap."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from bitwatch.probes.errors import UserError
from bitwatch.probes.numerics.formats import FORMATS, Array
from bitwatch.probes.replay.capture.launch import type_named
from bitwatch.probes.replay.capture.writer import Buffer, BufferPointer


def as_array(value: Any, what: str) -> Array | None:
    """One that shares the value's memory. None for what is neither an array nor a tensor."""
    if hasattr(value, "untyped_storage"):
        import torch

        if value.device.type != "cpu" or not (name := type_named(str(value.dtype))):
            problem = f"has the type {value.dtype}" if value.device.type == "cpu" else f"is on {value.device}"
            raise UserError(f"{what} {problem}. Give a CPU tensor of a type that a kernel reads.")
        words = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[value.element_size()]
        array: Array = value.detach().view(words).numpy().view(FORMATS[name].dtype)  # torch gives numpy no bfloat16
        return array
    if not isinstance(value, np.ndarray):
        return None
    if value.dtype.hasobject or not value.dtype.isnative:
        raise UserError(f"{what} has the type {value.dtype}, which a GPU cannot read. Convert it.")
    return value


@dataclass
class _Span:
    start: int
    end: int
    arrays: list[Array]


class HostMemory:
    def __init__(self, arrays: Iterable[Array]) -> None:
        spans: list[_Span] = []
        given = list(arrays)
        for array in sorted((each for each in given if each.size), key=byte_bounds):
            start, end = byte_bounds(array)
            if spans and start < spans[-1].end:
                spans[-1].end = max(end, spans[-1].end)
                spans[-1].arrays.append(array)
            else:
                spans.append(_Span(start, end, [array]))
        self._pointers = {id(each): Buffer(b"").at(0) for each in given}
        for span in spans:
            types = {type_named(each.dtype.name) for each in span.arrays}
            image = bytearray(span.end - span.start)
            buffer = Buffer(image, dtype=types.pop() if len(types) == 1 else None)
            for array in span.arrays:
                self._pointers[id(array)] = buffer.at(array.ctypes.data - span.start)
                self._view(array, image)[...] = array

    def pointer(self, array: Array) -> BufferPointer:
        return self._pointers[id(array)]

    def expect_no_change(self) -> None:
        for pointer in self._pointers.values():
            pointer.buffer.after = bytearray(pointer.buffer.before)

    def expect(self, array: Array, values: Any, what: str) -> None:
        """They are rounded to the array's type, so they may be worked out in a wider one."""
        given = as_array(values, f"what is expected of {what}")
        given = np.asarray(values) if given is None else given
        if given.shape != array.shape and not (given.size == array.size and min(given.ndim, array.ndim) <= 1):
            raise UserError(f"{what} has the shape {array.shape}, and what is expected of it has {given.shape}.")
        with np.errstate(all="ignore"):
            rounded = given.reshape(array.shape).astype(array.dtype)
        if array.dtype.kind in "iub" and not np.array_equal(rounded, given.reshape(array.shape)):
            raise UserError(f"{what} holds {array.dtype}, and what is expected of it does not fit that type.")
        if array.size:
            self._view(array, self.pointer(array).buffer.after)[...] = rounded

    def _view(self, array: Array, image: Any) -> Array:
        return np.ndarray(array.shape, array.dtype, image, self.pointer(array).delta, array.strides)

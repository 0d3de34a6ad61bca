"""A call of a PTX or CUDA kernel. Its parameters say how wide each Python number is."""

import ctypes
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bitwatch.probes.errors import UserError, one_line, suggestion
from bitwatch.probes.numerics.formats import Array
from bitwatch.probes.replay.capture.corpus import read_ptx
from bitwatch.probes.replay.capture.launch import Capability
from bitwatch.probes.replay.capture.tensor_maps import MAP_BYTES, TensorMap
from bitwatch.probes.replay.capture.writer import Argument
from bitwatch.probes.replay.compilers.entries import find_entry, hidden_parameters
from bitwatch.probes.replay.compilers.nvcc import compile_cuda, is_cuda_source
from bitwatch.probes.replay.host.arrays import HostMemory, as_array
from bitwatch.probes.replay.host.call import Call, Sizes
from bitwatch.probes.replay.ptx.parser import parse_module
from bitwatch.probes.replay.ptx.syntax import Variable
from bitwatch.probes.runtimes.scratch import scratch_folder

KEYWORDS = ("block", "entry", "shared_bytes", "cluster", "cooperative", "fmad", "flags")
_C_VALUES = (bytes, bytearray, ctypes._SimpleCData, ctypes.Structure, ctypes.Union, ctypes.Array)


def ptx_call(
    kernel: str | os.PathLike[str],
    grid: Sizes,
    arguments: Sequence[Any],
    capability: Capability | None,
    keywords: Mapping[str, Any],
) -> Call:
    for key in sorted(keywords.keys() - set(KEYWORDS)):
        raise UserError(f'make_capture takes no "{key}" for PTX or CUDA source. {suggestion(key, KEYWORDS)}')
    text, path = _text_of(kernel, keywords.get("flags", ()), capability)
    module = parse_module(text, path)
    entry = find_entry(module, keywords.get("entry"), None, str(path), "entry=")
    if (block := keywords.get("block", entry.directives.get("reqntid"))) is None:
        raise UserError(f"{entry.name} does not say how many threads a block has. Give block=.")
    if not 0 <= len(entry.parameters) - len(arguments) <= hidden_parameters(module, entry):
        raise UserError(f"{entry.name} takes {len(entry.parameters)} arguments, and was given {len(arguments)}.")
    labels = [f"arguments[{number}] of {entry.name}" for number in range(len(entry.parameters))]
    maps = {number: each[1] for number, each in enumerate(arguments) if _is_mapped(each)}
    bare = (each[0] if number in maps else each for number, each in enumerate(arguments))
    found = (as_array(*pair) for pair in zip(bare, labels, strict=False))
    arrays: dict[int | str, Array] = {number: each for number, each in enumerate(found) if each is not None}
    memory, packed, end = HostMemory(arrays.values()), list[Argument](), 0
    for number, parameter in enumerate(entry.parameters):
        packed.append(bytes(padding := -end % parameter.alignment))
        end += padding + parameter.size
        if number not in arrays:
            packed.append(_scalar(arguments[number] if number < len(arguments) else None, parameter, labels[number]))
        elif number in maps and parameter.size == MAP_BYTES:
            packed.append(
                memory.pointer(arrays[number]).buffer.mapped(maps[number], memory.pointer(arrays[number]).delta)
            )
        elif number in maps:
            raise UserError(f"{labels[number]} is a tensor map, but its parameter has {parameter.size} bytes.")
        elif parameter.size == 8:
            packed.append(memory.pointer(arrays[number]))
        else:
            raise UserError(f"{labels[number]} is an array, but its parameter of {parameter.size} bytes is no pointer.")
    call = Call(entry.name, text, grid, block, packed, memory, arrays, keywords.get("shared_bytes", 0))
    call.cluster, call.cooperative = keywords.get("cluster"), keywords.get("cooperative", False)
    call.facts["fmad"] = str(bool(keywords.get("fmad", True))).lower()
    return call


def _is_mapped(argument: Any) -> bool:
    return isinstance(argument, tuple) and len(argument) == 2 and isinstance(argument[1], TensorMap)


def _text_of(
    kernel: str | os.PathLike[str], flags: str | Sequence[str], capability: Capability | None
) -> tuple[str, Path]:
    is_text = isinstance(kernel, str) and bool(re.search(r"\n|\.entry\s", kernel))
    path = Path("the PTX") if is_text else Path(kernel).expanduser()
    if is_cuda_source(path):
        with scratch_folder() as folder:
            words = shlex.split(flags) if isinstance(flags, str) else flags
            compile_cuda(path.absolute(), words, capability, folder / "kernel.ptx")
            return read_ptx(folder / "kernel.ptx"), path
    if flags:
        raise UserError("flags are for nvcc, and go with a .cu file.")
    return str(kernel).strip("\0\ufeff") if is_text else read_ptx(path), path


def _scalar(value: Any, parameter: Variable, what: str) -> bytes:
    size, kind = parameter.size, "struct" if parameter.shape or not parameter.type else parameter.type.kind
    # np.float64 is a Python float too.
    is_float, is_integer = isinstance(value, float | np.floating), isinstance(value, int | np.integer)
    if is_float and kind in ("signed", "unsigned"):
        raise UserError(f"{what} is {value}, but its parameter is an integer.")
    if value is None:
        return bytes(size)
    if (is_float or is_integer) and kind == "float":
        return np.array(value, f"<f{size}").tobytes()
    if isinstance(value, np.generic) and not (is_integer and kind != "struct"):
        data = np.asarray(value).tobytes()
    elif isinstance(value, _C_VALUES):
        data = bytes(value)
    elif is_float and kind == "bits" and size in (4, 8):
        data = np.array(value, f"<f{size}").tobytes()
    elif is_integer and kind != "struct":
        if not -(1 << 8 * size - 1) <= int(value) < 1 << 8 * size:
            raise UserError(f"{what} is {value}, which does not fit its parameter of {size} bytes.")
        data = (int(value) % (1 << 8 * size)).to_bytes(size, "little")
    else:
        remedy = "Give an array, a numpy scalar such as np.float16(x), a ctypes value or bytes."
        raise UserError(f"{what} is a {one_line(type(value).__name__, 60)}, which cannot be passed there. {remedy}")
    if len(data) != size:
        raise UserError(f"{what} has {len(data)} bytes, and its parameter takes {size}.")
    return data

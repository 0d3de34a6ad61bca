"""Making a capture from arrays, with no GPU."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bitwatch.probes.errors import UserError, listing, one_line
from bitwatch.probes.replay.capture.launch import Capability
from bitwatch.probes.replay.capture.manifest import capability_written
from bitwatch.probes.replay.capture.writer import Buffer, raw_bytes, write_launch
from bitwatch.probes.replay.compilers.nvcc import DEFAULT_CAPABILITY
from bitwatch.probes.replay.host.arrays import as_array
from bitwatch.probes.replay.host.call import Call
from bitwatch.probes.replay.host.ptx_call import ptx_call
from bitwatch.probes.replay.ptx.parser import parse_module


def make_capture(
    capture: str | os.PathLike[str],
    kernel: Any,
    grid: Any,
    arguments: Sequence[Any],
    *,
    expected: Mapping[int | str, Any] | None = None,
    capability: str | int | None = None,
    variables: Mapping[str, Any] | None = None,
    **keywords: Any,
) -> Path:
    """Add a launch to the folder `capture`, and return that folder. Nothing runs, and the arrays are not changed.

    `kernel` is a .ptx or .cu file, PTX text, or a Triton kernel. `expected` gives what arrays hold afterwards, by their
    place in `arguments` or by Triton's name for them; the others must then stay as they are. `keywords` are Triton's
    own, or else `block`, `entry`, `shared_bytes`, `cluster`, `cooperative`, `fmad` and nvcc's `flags`.
    """
    folder, gpu = Path(capture).expanduser(), _capability(capability)
    if not isinstance(arguments, list | tuple):
        raise UserError(f"arguments is a {type(arguments).__name__}. Give a list of the kernel's arguments.")
    if isinstance(kernel, str | os.PathLike):
        call = ptx_call(kernel, grid, arguments, gpu, keywords)
    elif type(kernel).__module__.startswith("triton."):
        from bitwatch.probes.replay.host.triton_call import triton_call

        call = triton_call(kernel, grid, arguments, gpu or DEFAULT_CAPABILITY, keywords)
    else:
        raise UserError(f"a {type(kernel).__name__} is no kernel. Give a .ptx or .cu file, or a @triton.jit function.")
    others = _variables(call, variables or {})
    if expected is not None:
        _expect(call, others, expected)
    if gpu:
        call.facts["capability"] = f"{gpu[0]}.{gpu[1]}"
    launch = call.grid, call.block, call.arguments, call.shared_bytes
    write_launch(folder, call.kernel, call.ptx, *launch, others, call.facts, call.cluster, call.cooperative)
    return folder


def _capability(written: str | int | None) -> Capability | None:
    if written is not None and not (found := capability_written(str(written))):
        raise UserError(f'"{one_line(written, 40)}" is not a compute capability. Write one such as "9.0".')
    return None if written is None else found


def _variables(call: Call, values: Mapping[str, Any]) -> list[Buffer]:
    declared = parse_module(call.ptx, Path(call.kernel)).scope.variables if values else {}
    buffers = []
    for name, value in values.items():
        if name not in declared or declared[name].space not in ("global", "const"):
            raise UserError(f'the PTX has no .global or .const variable "{one_line(name, 120)}".')
        array = as_array(value, f"the variable {name}")
        array = np.asarray(value) if array is None else array
        if (size := raw_bytes(array).size) != declared[name].size:
            raise UserError(f"the variable {name} has {declared[name].size} bytes, and was given {size}.")
        buffers.append(Buffer(array, symbol=name))
    return buffers


def _expect(call: Call, variables: Sequence[Buffer], expected: Mapping[int | str, Any]) -> None:
    if not isinstance(expected, Mapping):
        raise UserError("expected is a dict, from an argument's place to its values, such as {2: x + y}.")
    call.memory.expect_no_change()
    for each in variables:
        each.after = each.before
    for key, values in expected.items():
        if key not in call.arrays:
            raise UserError(f"expected names {key!r}, which is no array. The arrays are: {listing(call.arrays)}.")
        call.memory.expect(call.arrays[key], values, f"arguments[{key}]" if isinstance(key, int) else key)
    call.facts["reference"] = "computed"

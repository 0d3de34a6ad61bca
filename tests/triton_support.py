"""Compiling tests/triton_kernels.py with a real Triton, which needs no GPU for that, and running the result."""

import contextlib
import json
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from packaging.version import Version
from tma_support import Mapped, run_with_maps

from bitwatch.probes.replay.capture.tensor_maps import triton_tensor_map
from bitwatch.probes.runtimes.environments import Environment

_TYPE_NAMES = {
    "float16": "fp16",
    "bfloat16": "bf16",
    "float32": "fp32",
    "float64": "fp64",
    "float8_e4m3fn": "fp8e4nv",
    "float8_e5m2": "fp8e5",
    "int8": "i8",
    "int16": "i16",
    "int32": "i32",
    "int64": "i64",
    "uint8": "u8",
    "uint32": "u32",
}
SCRATCH = (np.uint64(0), np.uint64(0))
"""Triton appends two pointers to every kernel's parameters."""


@dataclass
class Descriptor:
    """Stands where a TensorDescriptor made on the host would."""

    array: np.ndarray
    block: tuple


def _type_of(argument):
    if isinstance(argument, Descriptor):
        return f"tensordesc<{_TYPE_NAMES[argument.array.dtype.name]}{list(argument.block)}>"
    return "*" * isinstance(argument, np.ndarray) + _TYPE_NAMES[argument.dtype.name]


def launch_arguments(kernel, arguments, blocks):
    """As Triton's launcher passes them."""
    maps, passed = iter(kernel["maps"] or ()), []
    for each in arguments:
        if isinstance(each, Descriptor):
            shape, strides = each.array.shape, np.int64(each.array.strides) // each.array.itemsize
            passed += [Mapped(each.array, triton_tensor_map(next(maps), shape, strides)), *np.int32(shape), *strides]
        else:
            passed.append(each)
    scratch = np.zeros(kernel["scratch"] * blocks, np.uint8)
    return [*passed, scratch if scratch.size else SCRATCH[0], SCRATCH[1]]


class Triton:
    def __init__(self, process):
        self._process = process
        self.last_ptx = None

    def compile(self, name, arguments, architecture, constants, aligned=True, **options):
        types = [_type_of(each) for each in arguments]
        request = {"name": name, "types": types, "constants": constants, "architecture": architecture}
        print(json.dumps(request | {"options": options, "aligned": aligned}), file=self._process.stdin, flush=True)
        answer = json.loads(self._process.stdout.readline())
        assert "error" not in answer, answer["error"]
        return answer

    def run(self, name, arguments, architecture, constants, grid=1, mma="exact", hazards=(), **options):
        kernel = self.compile(name, arguments, architecture, constants, **options)
        grid, blocks = np.atleast_1d(grid).copy(), options.get("num_ctas", 1)
        grid[0] *= blocks
        launch = {
            "grid": grid,
            "cluster": blocks if blocks > 1 else None,
            "block": 32 * kernel["warps"],
            "shared": kernel["shared"],
        }
        self.last_ptx, passed = kernel["ptx"], launch_arguments(kernel, arguments, int(np.prod(grid)))
        ran = run_with_maps(kernel["ptx"], *passed, **launch, mma=mma, hazards=hazards)
        assert not [each.statement.instruction for each in ran.run.program.instructions if each.refusal]
        return ran.arrays


@contextlib.contextmanager
def started_triton(release="3.9.0", **variables):
    environment = Environment("triton", Version(release), companions=("numpy",))
    environment.ensure()
    command = [environment.python, "-I", Path(__file__).with_name("triton_kernels.py")]
    variables = os.environ | {"TRITON_CACHE_DIR": str(environment.folder / "kernels")} | variables
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=variables) as process:
        yield Triton(process)

"""Running PTX on the simulator, and building captures, for tests."""

import contextlib
import functools
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from bitwatch.probes.replay.capture.corpus import entries_in, find_ptx, read_ptx
from bitwatch.probes.replay.capture.reader import list_launches, read_launch
from bitwatch.probes.replay.capture.writer import Buffer, write_launch
from bitwatch.probes.replay.executor.simulation import Run, Settings, simulate_launch
from bitwatch.probes.replay.ptx.parser import parse_module

CAPTURES = Path(__file__).parent / "data" / "captures"
CUDA_SOURCES = CAPTURES.with_name("cuda")
needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
_MODULES = {}


@dataclass
class Ran:
    arrays: list
    run: Run


def run_kernel(ptx, *arguments, grid=1, block=32, kernel=None, shared=0, folder=None, **settings):
    """Arrays become allocations, and come back as they are afterwards. A launch that stops raises its Stop."""
    arrays = [each for each in arguments if isinstance(each, np.ndarray)]
    given = [Buffer(each.tobytes()) if isinstance(each, np.ndarray) else each for each in arguments]
    with contextlib.nullcontext(folder) if folder else tempfile.TemporaryDirectory() as folder:
        write_launch(Path(folder), kernel or entries_in(ptx)[0], ptx, grid, block, given, shared)
        launch = read_launch(list_launches(Path(folder))[0])
        if ptx not in _MODULES:
            _MODULES.clear()
            _MODULES[ptx] = parse_module(read_ptx(path := find_ptx(launch, None)), path)
        run = simulate_launch(launch, _MODULES[ptx], Settings(**settings))
    if run.stop:
        raise run.stop
    return Ran([run.memory_after(index).view(each.dtype).reshape(each.shape) for index, each in enumerate(arrays)], run)


def kernel(body, parameters="out", top=""):
    """A kernel `k` whose parameters are pointers, each loaded into the register of its name.

    It has %r, %rd, %f, %fd, %h and %p registers, the thread's number in the grid as `i`, and for each pointer `x`
    the address of that thread's 32-bit word as `x_i`.
    """
    names = parameters.split()
    loads = "".join(f".reg .b64 {x}, {x}_i; ld.param.u64 {x}, [{x}_p]; mad.wide.u32 {x}_i, i, 4, {x}; " for x in names)
    return f""".version 8.7
.target sm_90
.address_size 64
{top}
.visible .entry k({", ".join(f".param .u64 {name}_p" for name in names)}) {{
.reg .b32 %r<40>, i, t; .reg .b64 %rd<20>; .reg .f32 %f<20>; .reg .f64 %fd<9>; .reg .b16 %h<9>; .reg .pred %p<9>;
mov.u32 t, %tid.x; mov.u32 i, %ctaid.x; mov.u32 %r0, %ntid.x; mad.lo.u32 i, i, %r0, t; {loads}
{body}
ret;
}}
"""


def line_of(ptx, text):
    [line] = [number for number, each in enumerate(ptx.split("\n"), 1) if text in each]
    return line


def sample(name):
    """A copy that the test may change."""
    return Path(shutil.copytree(CAPTURES / name, name))


def after_image(capture, argument):
    [file] = [each for each in (capture / "dump").iterdir() if re.search(f"-arg0*{argument}-", each.name)]
    return file


def flip(file, byte, bit=0):
    data = bytearray(file.read_bytes())
    data[byte] ^= 1 << bit
    file.write_bytes(data)


@functools.cache
def compiled_by_nvcc(source, options):
    command = ["nvcc", "-std=c++20", "-ptx", "-w", *options.split(), CUDA_SOURCES / f"{source}.cu", "-o", "program.ptx"]
    subprocess.run(command, check=True)
    return Path("program.ptx").read_text()

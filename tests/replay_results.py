"""Captures of small kernels with known results, and their verdicts."""

from pathlib import Path

import numpy as np

from bitwatch import replay_capture
from bitwatch.probes.replay.capture.writer import Buffer, write_launch

from replay_support import kernel

COUNT = "st.global.u32 [out_i], i;"


def output(after, typed=True, **keywords):
    """An allocation that starts as zeros."""
    before = np.zeros_like(after)
    return Buffer(before if typed else before.tobytes(), after, **keywords)


def constant(values):
    return Buffer(values, values)


def capture(body, *arguments, parameters="out", grid=1, block=32, top="", folder="capture", name="k", **keywords):
    ptx = kernel(body, parameters, top).replace(".entry k(", f".entry {name}(")
    write_launch(Path(folder), name, ptx, grid, block, arguments, **keywords)
    return Path(folder)


def counting(grid=1, block=32, **keywords):
    return capture(COUNT, output(np.arange(grid * block, dtype="u4")), grid=grid, block=block, **keywords)


def ptx_of(folder):
    [file] = (folder / "ptx").iterdir()
    return file


def replayed(folder, *chosen, **settings):
    [result] = replay_capture(folder, *chosen, **settings).results
    assert "traceback" not in result.details, result.details["traceback"]
    return result


def nudged(values, index, steps=1):
    changed = values.copy()
    changed.view(f"i{values.itemsize}").ravel()[index] += steps
    return changed

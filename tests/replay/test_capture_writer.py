"""What the writer writes, the reader reads; and a write that stops leaves no launch."""

import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from bitwatch.probes.errors import UserError
from bitwatch.probes.replay.capture.corpus import find_ptx, read_ptx
from bitwatch.probes.replay.capture.launch import Pointer
from bitwatch.probes.replay.capture.reader import list_launches, read_launch, select_launches
from bitwatch.probes.replay.capture.writer import Buffer, Picture, write_launch

CAPTURE = Path("capture")


def write(arguments=(), kernel="k", note="", **keywords):
    return write_launch(CAPTURE, kernel, f".entry {kernel}() {{}} // {note}\n", (2, 3), 32, arguments, **keywords)


def launches():
    return [read_launch(folder) for folder in list_launches(CAPTURE)]


def test_a_launch_comes_back_as_it_was_given():
    x, y = Buffer(np.arange(3, dtype=">i4")), Buffer(np.zeros(4, ml_dtypes.bfloat16), np.ones(4, ml_dtypes.bfloat16))
    texture, surface = Picture("texture", np.ones((2, 3, 4), "f2"), True), Picture("surface", np.ones((1, 2, 1), "i1"))
    variable = Buffer(b"ab", b"cd", "u8", 0x1000, "table")
    arguments = [np.int8(-1), y.at(8), x, y, np.int16(5), np.float32(2), b"abc", texture, surface]
    write(arguments, shared_bytes=64, others=[variable], facts={"gpu": "NVIDIA\nH100", "fmad": "false"})
    (launch,) = launches()
    first, second, third = launch.allocations
    assert launch.arguments == struct.pack(
        "bQQQhf3sQQ", -1, first.base + 8, second.base, first.base, 5, 2, b"abc", 1, 2
    )
    assert launch.pointers == (Pointer(8, 0, 8), Pointer(16, 1, 0), Pointer(24, 0, 0))
    assert (first.dtype, first.before.read_bytes(), first.after.read_bytes()) == ("bfloat16", bytes(8), b"\x80\x3f" * 4)
    assert (second.dtype, second.before.read_bytes(), second.after) == ("int32", struct.pack("3i", 0, 1, 2), None)
    assert (third.base, third.symbol, third.after.read_bytes()) == (0x1000, "table", b"cd")
    shapes = [(each.kind, each.width, each.height, each.format, each.bilinear) for each in launch.images]
    assert shapes == [("texture", 3, 2, 16, True), ("surface", 2, 1, 200, None)]
    assert (launch.grid, launch.block, launch.shared_bytes) == ((2, 3, 1), (32, 1, 1), 64)
    assert (launch.gpu, launch.capability, launch.fmad) == ("NVIDIA H100", (9, 0), False)


def test_launches_of_one_name_find_their_own_ptx():
    for note in "aba":
        write(note=note)
    for corpus in (None, CAPTURE / "ptx"):
        assert [read_ptx(find_ptx(launch, corpus))[-2] for launch in launches()] == list("aba")
    assert [launch.sequence for launch in launches()] == [1, 2, 3] and len(list(CAPTURE.glob("ptx/*"))) == 2
    find_ptx(launches()[1], None).unlink()
    with pytest.raises(UserError, match=r"is missing: there is no .*k-"):
        find_ptx(launches()[1], None)


def test_a_name_longer_than_a_files():
    for ending in ("float", "double"):
        write([Buffer(b"a", ending[:1].encode())], kernel="_Z" + "x" * 400 + ending)
    ((frame, folder),) = select_launches(CAPTURE, "double")
    assert (frame, folder.sequence, read_launch(folder).allocations[0].after.read_bytes()) == (1, 2, b"d")


def test_a_failed_write_leaves_nothing():
    with pytest.raises(UserError, match="2 bytes before the launch, 1 after"):
        write([Buffer(b"a", b"b"), Buffer(b"ab", b"c")])
    with pytest.raises(UserError, match="int is no argument"):
        write([3])
    assert not list(CAPTURE.glob("*/*"))


def test_a_killed_write_is_no_launch_and_lends_nothing_to_the_next():
    code = """
import os, pathlib
from bitwatch.probes.replay.capture.writer import Buffer, write_launch
pathlib.Path.rename = lambda *_: os._exit(9)
write_launch(pathlib.Path("capture"), "k", ".entry k", 1, 1, [Buffer(b"a", b"b")])"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 9 and list(CAPTURE.glob("dump/*"))
    with pytest.raises(UserError, match="has no launch"):
        launches()
    write([Buffer(b"a")])
    assert [(launch.sequence, launch.allocations[0].after) for launch in launches()] == [(2, None)]


def test_a_writer_that_tries_a_number_just_as_it_is_finished_costs_no_file(monkeypatch):
    rename = Path.rename

    def rename_and_be_followed(folder, target):
        renamed = rename(folder, target)
        if renamed.is_dir():
            folder.mkdir()
        return renamed

    monkeypatch.setattr(Path, "rename", rename_and_be_followed)
    write([Buffer(b"a", b"b")])
    assert launches()[0].allocations[0].after.read_bytes() == b"b"
    assert (CAPTURE / "replay" / ".unfinished-000001").exists()


def test_writers_at_once_get_their_own_numbers():
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: write([Buffer(bytes([number]), bytes([number]))]), range(40)))
    saved = [launch.allocations[0] for launch in launches()]
    assert sorted(each.before.read_bytes() + each.after.read_bytes() for each in saved) == [
        bytes([number] * 2) for number in range(40)
    ]

"""`bitwatch replay` and the Python functions behind it."""

import shutil
import subprocess
import sys

import numpy as np
import pytest

from bitwatch import Unavailable, UserError, replay_capture, simulate
from bitwatch.probes.replay.spec import parse_blocks

from replay_results import COUNT, capture, counting, output, ptx_of, replayed
from replay_support import CAPTURES, after_image, flip, line_of, sample
from support import cli, findings, strict_json

COUNTS = np.arange(32, dtype="u4")
LOOP = """mov.u32 %r1, 0; mov.f32 %f1, 0f3FC00000;
again: add.u32 %r1, %r1, 1;
mul.f32 %f1, %f1, 0f7E800000;
setp.lt.u32 %p1, %r1, 3; @%p1 bra again;
st.global.u32 [out_i], i;"""


def three_launches():
    counting(name="fill_a")
    counting(grid=2, name="fill_b")
    return counting(grid=3, name="fill_a")


def test_a_pass_and_a_mismatch_as_text_and_as_json():
    folder = sample("collatz")
    assert cli("replay", folder).returncode == 0
    flip(after_image(folder, 8), 4 * 70)
    done = cli("replay", folder, "coll", 1)
    assert done.returncode == 1
    assert "by block 1,0,0, thread 6,0,0" in done.stdout and "elements by ULP distance: 0: 127, 1: 1" in done.stdout
    [result] = strict_json(cli("replay", folder, "--json").stdout)["results"]
    assert (result["family"], result["cell"], result["status"]) == ("replay", "collatz#1", "mismatch")
    assert cli("replay", folder, "--blocks", "0,0").returncode == 0
    assert cli("replay", folder, "--max-ulp", 1).returncode == 0


@pytest.mark.parametrize(
    ("chosen", "cells"),
    [
        ((), ["fill_a#1", "fill_b#1", "fill_a#2"]),
        (("_a",), ["fill_a#1", "fill_a#2"]),
        (("_a", 2), ["fill_a#2"]),
        (("fill", 2), ["fill_b#1"]),
    ],
)
def test_launches_are_picked_by_kernel_and_frame(chosen, cells):
    results = replay_capture(three_launches(), *chosen).results
    assert [(each.cell, each.status) for each in results] == [(cell, "identical") for cell in cells]


@pytest.mark.parametrize(
    ("written", "blocks"),
    [
        ("1,2", [(1, 2, 0)]),
        ("1,2,3", [(1, 2, 3)]),
        ("0,0, 1,0 ,2,0", [(0, 0, 0), (1, 0, 0), (2, 0, 0)]),
        ("0,0,1;0,2,0", [(0, 0, 1), (0, 2, 0)]),
        ("0,0,1 4,5", [(0, 0, 1), (4, 5, 0)]),
    ],
)
def test_blocks_are_pairs_or_triples(written, blocks):
    assert parse_blocks(written) == blocks


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        *(({"blocks": each}, "names no blocks") for each in ("", "1", "a,b", "-1,0", "0,0,0,0,0", [[0]], [[0, -1]])),
        ({"blocks": [[0.5, 1]]}, "write each block as"),
        ({"blocks": "1,0"}, "line 2: a grid of 1 by 1 by 1 has no block 1,0,0"),
        ({"mma": "amper"}, 'Did you mean "ampere"'),
        ({"watch": "x:%r1"}, "Write LINE:%reg"),
        ({"watch": "1:%r1"}, "line 1: no instruction of k starts there"),
        ({"watch": "8:%nope"}, 'no register "%nope"'),
        ({"kernel": "other"}, "The kernels are: k"),
        ({"frame": 2}, "The only frame is 1"),
        ({"frame": 0}, "greater than or equal to 1"),
        ({"on": "cuda", "mma": "ada"}, 'mma applies only with on = "cpu"'),
        ({"on": "tpu"}, "'cpu' or 'cuda'"),
        ({"corpus": "nowhere"}, "is missing"),
    ],
)
def test_bad_arguments_are_named(settings, message):
    with pytest.raises(UserError, match=message):
        replay_capture(counting(), **settings)


def cut_in_half(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


@pytest.mark.parametrize(
    ("pattern", "damage", "message"),
    [
        ("ptx/*", cut_in_half, ".ptx, line "),
        ("ptx/*", lambda file: file.unlink(), "manifest.txt, line 1: the PTX"),
        ("ptx/*", lambda file: file.write_text(file.read_text().replace("%tid.x;", "%tid.x")), ".ptx, line "),
        ("replay/*/alloc-1.bin", cut_in_half, "alloc-1.bin"),
        ("dump/*arg008*", cut_in_half, "arg008"),
    ],
)
def test_a_damaged_capture_exits_2_with_the_place(pattern, damage, message):
    [file] = (folder := sample("collatz")).glob(pattern)
    damage(file)
    done = cli("replay", folder, "--json")
    assert done.returncode == 2 and message in strict_json(done.stdout)["error"]


@pytest.mark.parametrize(
    ("body", "status", "kind", "thread"),
    [
        ("st.global.u32 [out_i+4], i;", "crash", "out_of_bounds", 31),
        ("setp.eq.u32 %p1, i, 7; @%p1 st.global.u32 [out_i+2], i;", "crash", "misaligned", 7),
        ("bar.sync 0, 64;", "crash", "deadlock", 0),
        ("again: bra again;", "unverified", "step_limit", 0),
        ("frobnicate.u32 %r1, i;", "unverified", "unsupported", 0),
        ("add.sideways.u32 %r1, i, i;", "unverified", "unsupported", 0),
    ],
)
def test_a_launch_that_stops_names_its_line_and_passes_nothing(body, status, kind, thread):
    result = replayed(capture(f"{COUNT}\n{body}", output(COUNTS)), max_steps=5000)
    assert (result.status, result.comparisons, result.timings) == (status, [], {})
    assert (result.cause["kind"], result.cause["ptx_line"], result.cause["thread"]) == (kind, 9, [thread, 0, 0])
    assert "line 9" in result.reason
    with pytest.raises(UserError if status == "crash" else Unavailable, match="line 9"):
        simulate("capture", max_steps=5000)
    partial = simulate("capture", max_steps=5000, partial=True)
    assert partial.stopped == result.reason and partial.stores[0].line == 8


def test_a_crash_exits_1_and_an_unsupported_instruction_3():
    crash = cli("replay", capture("st.global.u32 [out_i+4], i;", output(COUNTS)))
    assert crash.returncode == 1 and "PTX line 8, block 0,0,0, thread 31,0,0" in crash.stdout
    assert cli("replay", capture("frobnicate;", output(COUNTS), folder="other")).returncode == 3


def test_the_ptx_may_be_in_a_corpus():
    folder = sample("saxpy")
    shutil.move(folder / "ptx", "corpus")
    assert replayed(folder, corpus="corpus").status == "identical"


def test_watch_shows_each_run_of_a_line_decoded():
    folder = capture(LOOP, output(COUNTS))
    line = line_of(ptx_of(folder).read_text(), "mul.f32")
    done = cli("replay", folder, "--watch", f"{line}:%r1,%f1", "--watch-thread", 5)
    assert done.returncode == 0 and done.stdout.count(f"line {line}, block 0,0,0, thread 5,0,0") == 3
    assert "%r1 = 0x00000002  u32 2  s32 2  f32 " in done.stdout and "%f1 = 0x7f800000  f32 inf" in done.stdout
    done = cli("replay", folder, "--watch", f"{line}:%f1", "--watch-max", 40, "--json")
    [result] = strict_json(done.stdout)["results"]
    assert [each["registers"]["%f1"]["f32"] for each in result["details"]["watch"]] == [1.5 * 2**126] * 32 + ["inf"] * 8
    assert any("56 more records" in each["message"] for each in result["findings"])


def test_watch_defaults_to_the_lines_own_registers_and_survives_a_crash():
    folder = capture("add.u32 %r1, i, 10;\nst.global.u32 [out_i+4], %r1;", output(COUNTS))
    result = replayed(folder, watch="8", watch_threads=[31])
    [record] = result.details["watch"]
    assert result.status == "crash"
    assert {name: each["u32"] for name, each in record["registers"].items()} == {"%r1": 41, "i": 31}
    assert "No watched thread" in findings(replayed(folder, watch="8", watch_threads=[32]), "watch")


@pytest.mark.parametrize("watch", [["9:%r1", "10:%f1"], "9:%r1,10:%f1", "9: r1; 10: f1"])
def test_several_lines_can_be_watched(watch):
    records = simulate(capture(LOOP, output(COUNTS)), watch=watch, watch_threads=[0]).watch
    assert [(each.line, *each.registers) for each in records] == [(9, "%r1"), (10, "%f1")] * 3


def test_simulate_returns_the_state():
    folder = capture(LOOP, output(np.arange(96, dtype="u4")), grid=3)
    run = simulate(folder, blocks=[(2, 0), (0, 0)], watch="9:%r1", watch_threads=[0])
    assert run.registers["i"].tolist() == [list(range(32)), list(range(64, 96))]
    assert (run.registers["%r1"] == 3).all() and np.isposinf(run.registers["%f1"]).all()
    [store] = run.stores
    assert (store.line, store.target, store.values.dtype) == (12, "alloc 0", np.uint32)
    assert (store.blocks[33].tolist(), store.threads[33].tolist()) == ([2, 0, 0], [1, 0, 0])
    assert (store.offsets[33], store.values[33, 0]) == (260, 65)
    assert run.memory[0].tolist() == [*range(32), *[0] * 32, *range(64, 96)]
    assert [each.registers["%r1"]["u32"] for each in run.watch] == [1, 1, 2, 2, 3, 3]
    assert run.statements == 64 * (6 + 2 + 3 * 4 + 2) and run.instruction_mix["mul.f32"] == 64 * 3
    assert run.seconds > 0 and run.stopped is None


def test_simulate_returns_surfaces_and_takes_one_launch():
    [(offset, surface)] = simulate(CAPTURES / "tex_surf").surfaces.items()
    assert surface.tobytes() == after_image(CAPTURES / "tex_surf", offset).read_bytes() and surface.ndim == 3
    with pytest.raises(UserError, match="1: fill_a, 2: fill_b, 3: fill_a"):
        simulate(three_launches())
    assert simulate("capture", "_a", 2).registers["i"].shape == (3, 32)


def test_a_replay_leaves_its_capture_alone_and_imports_no_service():
    folder = sample("saxpy")
    before = {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}
    code = "import bitwatch, sys; bitwatch.record; print(bitwatch.replay_capture('saxpy').exit_code, *sys.modules)"
    status, *modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert status == "0" and not {"mlflow", "prefect", "plotly", "onnx"} & set(modules)
    assert before == {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}

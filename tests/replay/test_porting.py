"""Aids for people who port kernels: their own matrix unit, results by block, and looking before comparing."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from bitwatch import Status, UserError, make_capture, replay_capture, run_suite, simulate, write_report
from bitwatch.cli.family_lines import replay_lines
from bitwatch.flows.fleet.bundle import open_suite, pack
from bitwatch.flows.jobs import run_here
from bitwatch.flows.suite import load_suite
from bitwatch.tracking.store.client import Store

from replay_support import CAPTURES, kernel, line_of
from support import table, write_suite

GEMM, EPS = CAPTURES / "mma_gemm", CAPTURES.with_name("kernel-pairs") / "eps"


def test_a_function_takes_the_place_of_the_matrix_unit():
    shapes = set()

    def exact(a, b, c):
        shapes.add((a.shape[1:], b.shape[1:], c.shape[1:]))
        return a @ b + c

    [result] = replay_capture(GEMM, mma=exact).results
    assert (result.status, result.cell, result.facts["mma"]) == (Status.IDENTICAL, "mma_gemm#1 [exact]", "exact")
    assert shapes == {((16, 16), (16, 8), (16, 8))}
    assert replay_capture(GEMM, mma=lambda a, b, c: a @ b - c + 1).results[0].status is Status.MISMATCH
    assert not simulate(GEMM, mma=lambda a, b, c: 0 * c).memory[2].any()


@pytest.mark.parametrize(
    ("unit", "message"),
    [
        (lambda a, b, c: a, r"returned the shape \(\d+, 16, 16\)"),
        (lambda a, b: a, "raised TypeError"),
        ("unit.py:absent", 'no function "absent"'),
        ("absent.py:unit", "no such file"),
    ],
)
def test_a_unit_that_does_not_work_is_an_error(unit, message):
    Path("unit.py").write_text("x = 1")
    with pytest.raises(UserError, match=message):
        replay_capture(GEMM, mma=unit)


def test_each_block_gets_its_own_result():
    expected = np.arange(128, dtype=np.float32)
    expected[40:42] = np.nextafter(expected[40:42], np.float32(99))
    expected[70], expected[96:] = -1, 0
    ptx = kernel("setp.lt.u32 %p1, i, 96; cvt.rn.f32.u32 %f1, i; @%p1 st.global.f32 [out_i], %f1;")
    make_capture("capture", ptx, 4, [np.zeros(128, np.float32)], block=32, expected={0: expected})
    [result] = replay_capture("capture", by_block=True, tolerance={"max_ulp": 1}).results
    rows = [
        (each["block"][0], each["status"], each["elements"], each["differing"]) for each in result.details["blocks"]
    ]
    assert rows == [(2, "mismatch", 32, 1), (1, "close", 32, 2), (0, "identical", 32, 0), (3, None, 0, 0)]
    assert replay_lines(result)[1] == "  block 1,0,0: close, 2 of 32 elements differ, by up to 1 ULP"
    [some] = replay_capture("capture", by_block=True, blocks=[[0, 0], [2, 0]]).results
    assert [(each["block"][0], each["differing"]) for each in some.details["blocks"]] == [(2, 1), (0, 0)]


def test_the_run_that_was_inspected_is_the_one_that_is_compared():
    calls = []
    run = simulate(GEMM, blocks=[(1, 0)], mma=lambda a, b, c: calls.append(1) or a @ b + c)
    made = len(calls)
    [result] = replay_capture(run).results
    assert (result.status, result.facts["blocks"], len(calls)) == (Status.IDENTICAL, "1,0,0", made)
    run.memory[2][-1] ^= 1
    assert not replay_capture(run)
    with pytest.raises(UserError, match="fmad cannot change a run that is already made"):
        replay_capture(run, fmad=True)


def test_watch_hits_counts_each_threads_runs_of_a_line():
    ptx = kernel("mov.u32 %r1, 0;\nagain: add.u32 %r1, %r1, 1;\nsetp.le.u32 %p1, %r1, t; @%p1 bra again;")
    make_capture("capture", ptx, 2, [np.zeros(1, np.uint32)], block=32)
    watch = f"{line_of(ptx, 'again:')}:%r1"
    records = simulate("capture", watch=watch, watch_hits=3).watch
    assert len(records) == 2 * (32 + 31 + 30)
    assert all(each.hit == each.registers["%r1"]["u32"] <= 3 for each in records)
    assert len(simulate("capture", watch=watch, watch_hits=3, watch_max=5).watch) == 5
    assert len(simulate("capture", watch=watch).watch) == 64


@pytest.mark.slow
def test_two_kernels_in_a_suite_alert_show_on_the_pages_and_reach_a_worker(tmp_path):
    shutil.copytree(EPS, "eps")
    Path("unit.py").write_text("def mine(a, b, c):\n    return a @ b + c\n")
    keys = {"captures": "eps/capture", "baseline": "eps/a.ptx", "candidate": "eps/b.ptx,grid=8", "mma": "unit.py:mine"}
    suite = write_suite(table("norm", "replay", **keys))
    [alert] = run_suite(suite).alerts
    assert "PTX line 95" in alert.cause[0]
    pages = "".join(each.read_text() for each in write_report().parent.rglob("*.html"))
    assert "eps/b.ptx,grid=8 against eps/a.ptx" in pages and "PTX line 95" in pages
    shutil.copy("eps/a.ptx", "eps/b.ptx")
    fixed = run_suite(suite)
    assert fixed and "resolved" in json.dumps(fixed.alerts[0].model_dump(mode="json"))
    source = pack(load_suite(suite), Store())
    shutil.rmtree("eps")
    Path("unit.py").unlink()
    [job] = open_suite(source, ("norm", tmp_path / "worker")).jobs()
    [result] = run_here(job, lambda _: None).results
    assert (result.status, result.cell) == (Status.IDENTICAL, "eps/capture/layer_norm#1 [mine]")

"""Bits, times and clean-up, on a pretend card whose base splits the channels in two."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from bitwatch import sweep_grid
from bitwatch.probes.grid.family import FAMILY

from grid_support import PRETEND, SHAPE, by_cell, events, pretend_card, real_ttnn, statuses, swept
from support import cli, findings, strict_json, write_program


@pytest.fixture(autouse=True)
def no_simulator(monkeypatch, pretend_clock):
    for name in ("TT_METAL_SIMULATOR", "TT_METAL_SLOW_DISPATCH_MODE"):
        monkeypatch.delenv(name, raising=False)


def assert_released(processes=1):
    closed = [(each["tensors"], each["traces"], each["capturing"]) for each in events("closed")]
    assert closed == [(0, 0, False)] * processes


def test_the_fastest_is_chosen_among_those_that_change_no_bit():
    outcome = swept("base,T3x2,T4x2,R4x3,T5x2,h2", trace_calls=7)
    cells = by_cell(outcome)
    assert statuses(outcome) == {
        "base": "identical",
        "T3x2": "identical",
        "T4x2": "identical",
        "R4x3": "mismatch",
        "T5x2": "infeasible",
        "h2": "identical",
    }
    assert cells["R4x3"].timings["latency_ms"] == pytest.approx(1)
    assert cells["T4x2"].timings == pytest.approx(
        {"latency_ms": 1.5, "chain_latency_ms": 0.75, "baseline_latency_ms": 3, "latency_ratio": 0.5}
    )
    assert cells["T4x2"].details["replays_ms"]["dram"] == pytest.approx([4.5, 1.5, 3])
    assert {each["calls"] for each in events("replayed")} == {7}
    [summary] = outcome.summaries
    assert (summary.details["cell"], summary.details["config"]) == ("T4x2", cells["T4x2"].details["config"])
    assert "transpose_shards=True" in summary.message and "CoreCoord(3, 1)" in summary.message
    [changed] = cells["R4x3"].comparisons
    assert (changed.dtype, changed.shape) == ("bfloat16", [2, 6, 5, 64])
    assert 0 < changed.differing < changed.elements and 0 < changed.max_abs_error < 0.1
    assert cells["R4x3"].cause["input_channels_a_core"] == [32, 16]
    assert 0 < cells["base"].details["reference"]["relative_error"] < 0.01
    assert outcome.exit_code == 1
    assert_released()


def test_a_tolerance_passes_a_candidate_but_does_not_recommend_it():
    outcome = swept("R4x3", tolerance="default")
    assert statuses(outcome) == {"base": "identical", "R4x3": "close"}
    assert outcome.summaries[0].details["cell"] == "base"


@pytest.mark.slow
def test_only_unsliced_block_shards_of_the_inputs_shape_are_chained():
    cells = by_cell(swept("T3x2,H,auto,h2"))
    assert [name for name, each in cells.items() if "chain" in each.details] == ["base", "T3x2"]
    assert cells["T3x2"].details["chain"]["same_bits"] is True
    for keys in ({"stride": 2}, {"out_channels": 32}, {"padding": "0,1,2,3", "dilation": [2, 1], "kernel": "2x3"}):
        results = swept("T3x2", **keys).results
        assert [(each.status, "chain" in each.details) for each in results] == [("identical", False)] * 2


def test_a_chain_that_changes_bits_or_does_not_fit_is_said_and_not_recommended():
    outcome = swept("T2x2,T3x2,T4x2", {"T4x2": "differs in a chain", "T3x2": "too big as a chain"})
    cells = by_cell(outcome)
    assert set(statuses(outcome).values()) == {"identical"}
    assert cells["T4x2"].details["chain"]["same_bits"] is False and "other bits" in findings(cells["T4x2"], "chain")
    assert cells["T3x2"].details["chain"]["fits"] is False and "Out of Memory" in findings(cells["T3x2"], "chain")
    assert (outcome.summaries[0].details["cell"], outcome.summaries[0].details["chain_cell"]) == ("T4x2", "base")
    assert_released()


def test_what_an_earlier_candidate_left_in_memory_does_not_pass_for_an_answer():
    assert statuses(swept("T3x2", {"T3x2": "skips a row"}))["T3x2"] == "mismatch"


@pytest.mark.parametrize(
    ("fault", "said"), [("dies", "SIGSEGV"), ("hangs", "hung"), ("raises", "confused"), ("dies in a chain", "chain")]
)
@pytest.mark.slow
def test_a_crash_costs_one_candidate(fault, said):
    outcome = swept("T3x2,T4x2", {"T3x2": fault}, timeout=4 if fault == "hangs" else 60)
    assert statuses(outcome) == {"base": "identical", "T3x2": "crash", "T4x2": "identical"}
    assert said in outcome.results[1].reason and "backtrace" not in outcome.results[1].reason
    assert len(events("opened")) == 2
    assert_released(2 if fault == "raises" else 1)


def test_a_card_that_stays_dead_is_tried_once_and_blamed_on_no_other_candidate():
    outcome = swept("T3x2,T4x2,T2x2", {"T3x2": "dies", "opens_once": True})
    assert list(statuses(outcome).values()) == ["identical", "crash", "unverified", "unverified"]
    assert "tt-smi -r" in outcome.results[3].reason and len(events("refused")) == 1


def test_an_error_inside_a_trace_ends_the_capture_and_keeps_the_bits():
    outcome = swept("T4x2,T3x2", {"T4x2": "raises in a trace"})
    failed = by_cell(outcome)["T4x2"]
    assert (failed.status, failed.timings) == ("identical", {}) and "confused" in findings(failed, "timing")
    assert outcome.summaries[0].details["cell"] == "T3x2"
    assert_released(2)


@pytest.mark.parametrize(
    ("fault", "own"),
    [
        ("too big", "unverified"),
        ("raises", "unverified"),
        ("dies", "unverified"),
        ("drops the bias", "mismatch"),
        ("loses one value", "mismatch"),
        ("wobbles", "mismatch"),
    ],
)
@pytest.mark.slow
def test_no_candidate_takes_the_place_of_a_base_that_fails(fault, own):
    outcome = swept("T3x2,T4x2,T5x2", {"base": fault})
    assert list(statuses(outcome).values()) == [own, "unverified", "unverified", "unverified"]
    assert [(each.fits, each.comparisons, each.timings) for each in outcome.results[2:]] == [
        (True, [], {}),
        (False, [], {}),
    ]
    assert not outcome.summaries and outcome.exit_code == (1 if own == "mismatch" else 3)


def test_a_device_that_reads_back_zeros_verifies_nothing():
    outcome = swept("T3x2", {"reads_zeros": True})
    assert set(statuses(outcome).values()) == {"unverified"} and "mock" in outcome.results[0].reason
    assert_released()


@pytest.mark.parametrize("variable", ["TT_METAL_SIMULATOR", "TT_METAL_SLOW_DISPATCH_MODE"])
def test_a_simulator_and_slow_dispatch_give_bits_but_no_times(variable, monkeypatch):
    monkeypatch.setenv(variable, __file__)
    outcome = swept("T4x2,R4x3")
    assert list(statuses(outcome).values()) == ["identical", "identical", "mismatch"]
    assert not any(each.timings for each in outcome.results) and not events("replayed")
    assert (outcome.summaries[0].kind, outcome.summaries[0].details["cells"]) == ("identical", ["base", "T4x2"])
    is_simulator = variable == "TT_METAL_SIMULATOR"
    assert outcome.results[0].facts["target"] == ("simulator" if is_simulator else "card")
    assert bool(findings(outcome.results[0], "timing")) != is_simulator


def test_all_is_every_grid_of_the_device_once():
    outcome = swept("T2x1,all", {"cores": [2, 2]}, timing=False)
    grids = [f"{way}{size}" for way in "TR" for size in ("1x1", "1x2", "2x1", "2x2")]
    assert sorted(each.cell for each in outcome.results) == sorted(["base", *grids])
    assert not events("replayed")


@pytest.mark.slow
def test_a_second_ttnn_is_compared_with_the_first_ones_base():
    old, new = pretend_card("old"), pretend_card("new", base="drops the bias", T3x2="raises")
    outcome = sweep_grid(SHAPE, "T3x2,T4x2", ttnn=[old, new, "python=/bin/false"])
    expected = [*["identical"] * 3, "mismatch", "crash", "identical", *["unverified"] * 3]
    assert list(statuses(outcome).values()) == expected
    assert [each.details["cell"] for each in outcome.summaries] == ["T4x2", f"T4x2@{new}"]


def test_what_only_the_second_ttnn_cannot_fit_is_said():
    outcome = sweep_grid(SHAPE, "T3x2,T5x2", ttnn=[pretend_card("old"), pretend_card(base="too big", T3x2="too big")])
    assert [(each.status, "It fits on ttnn" in each.reason) for each in outcome.results[3:]] == [
        ("crash", True),
        ("infeasible", True),
        ("infeasible", False),
    ]


@pytest.mark.slow
def test_two_interpreters_that_load_one_ttnn_by_accident_verify_nothing(monkeypatch):
    pretend_card()
    monkeypatch.setenv("PRETEND_TTNN", str(Path("card.json").absolute()))
    monkeypatch.setenv("PYTHONPATH", str(PRETEND))
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    programs = (write_program(name, f'exec {sys.executable} "$@"') for name in ("old", "new"))
    outcome = sweep_grid(SHAPE, "T3x2", runtime=tuple(f"python={each}" for each in programs))
    assert list(statuses(outcome).values()) == ["identical", "identical", "unverified", "unverified"]
    assert "PYTHONPATH made both" in outcome.results[3].reason


def test_a_cells_parts_are_fields_and_are_recovered_for_a_run_that_was_stored_without_them():
    other = pretend_card("a@b")
    results = sweep_grid(SHAPE, "T3x2", runtime=[pretend_card(), other]).results
    grid = {"candidate": "T3x2", "orientation": "transposed", "cores_x": "3", "cores_y": "2"}
    assert [each.cell_parts for each in results[::3]] == [{"candidate": "base"}, grid | {"runtime": other}]
    assert all(FAMILY.parts_of_stored(each.cell, each.facts) == each.cell_parts for each in results)


@pytest.mark.slow
def test_the_command_ends_with_a_config_to_paste():
    arguments = ["grid", "--shape", SHAPE, "--candidates", "base,T4x2,R4x3", "--runtime", pretend_card()]
    done = cli(*arguments)
    document = strict_json(cli(*arguments[:-2], "--ttnn", arguments[-1], "--json").stdout)
    assert done.returncode == document["exit_code"] == 1
    assert done.stdout.endswith(document["results"][1]["details"]["config"] + "\n")
    row = next(line.split() for line in done.stdout.splitlines() if line.split()[:2] == ["T4x2", "identical"])
    assert row[2:] == ["0", "0", "15x32", "4x2", "column", "150,000", "1.5", "0.75", "same"]


NAMES = """
import enum, importlib.util, inspect, json, re, sys, ttnn
where = importlib.util.spec_from_file_location("pretend", sys.argv[1])
where.loader.exec_module(pretend := importlib.util.module_from_spec(where))
def missing(ours, real, path):
    names = ours.__members__ if isinstance(ours, enum.EnumMeta) else vars(ours)
    for name in (name for name in names if name[0] != "_"):
        mine, theirs = getattr(ours, name), getattr(real, name, None)
        yield f"{path}.{name}", theirs is not None
        if inspect.isclass(mine):
            yield from missing(mine, theirs, f"{path}.{name}")
        elif inspect.isfunction(mine):
            signature = inspect.isfunction(theirs) and inspect.signature(theirs)
            described = f"{theirs.__doc__} {theirs.__init__.__doc__} {signature}"
            for keyword in inspect.getfullargspec(mine).kwonlyargs:
                yield f"{path}.{name}({keyword})", bool(re.search(rf"\\b{keyword}\\b", described))
print("\\n" + json.dumps(dict(missing(pretend, ttnn, "ttnn"))))
"""


@pytest.mark.slow
def test_the_real_module_has_every_name_and_keyword_of_the_pretend_one(monkeypatch):
    pretend_card()
    monkeypatch.setenv("PRETEND_TTNN", "card.json")
    command = [*real_ttnn(), "-c", NAMES, PRETEND / "ttnn.py"]
    lines = subprocess.check_output(command, text=True).splitlines()
    found = json.loads(next(line for line in lines if line.startswith('{"')))
    assert found["ttnn.execute_trace(blocking)"] and found["ttnn.MeshDevice.clear_program_cache"]
    assert [name for name, exists in found.items() if not exists] == []

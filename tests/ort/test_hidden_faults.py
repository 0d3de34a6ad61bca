"""Publicly reported faults that one call on a tame input does not show, found from the model alone."""

import json
import subprocess
from pathlib import Path

import pytest

from bitwatch import compare_ort

from support import CASES, RECENT, findings, known_case, one_cell, python_with

pytestmark = pytest.mark.slow
HIDDEN = CASES.with_name("ort-hidden")
REPORTS = ("edge_case", "nondeterministic", "overwritten", "leak", "memory")
# A race needs cores to itself, and saturation needs a processor without VNNI.
ALWAYS_SHOWN = sorted({folder.name for folder in HIDDEN.iterdir()} - {"scatter_threads", "u8s8_saturate"})
HAS_VNNI = not Path("/proc/cpuinfo").exists() or "vnni" in Path("/proc/cpuinfo").read_text()


def hidden(name):
    expected = json.loads((HIDDEN / name / "expected.json").read_text())
    saved = ",saved=ort" if expected["kind"] == "saved_ort" else ""
    return HIDDEN / name / "model.onnx", expected["baseline"] + saved, expected["candidate"] + saved, expected


def reports(result):
    return [finding.message for finding in result.findings if finding.kind in REPORTS]


@pytest.mark.parametrize("name", ALWAYS_SHOWN)
def test_each_is_found_with_its_nodes_and_its_good_release_is_not(name):
    model, good, bad, expected = hidden(name)
    found, itself = compare_ort(model, good, [bad, good], timing=False, explain=True).results
    assert (itself.status, reports(itself)) == ("identical", [])
    if expected["kind"] == "leak":
        assert (found.status, found.exit_code) == ("identical", 0)
        assert "The baseline's does not" in findings(found, "leak")
        return
    assert found.status.fails == expected["ordinary"], found.reason
    if not expected["ordinary"]:
        assert f"at {expected['nodes'][0]} (" in findings(found, "edge_case")
    places = expected["nodes"] if expected["kind"] == "several" else [expected["nodes"]]
    assert [place["nodes"] for place in found.cause["places"]] == places
    assert (found.cause["nodes"], found.cause["reproducer_confirmed"]) == (places[0], True)


def test_a_kernel_that_saturates_in_every_release_fails_against_the_reference():
    model, *sides, expected = hidden("u8s8_saturate")
    result = one_cell(model, *sides, explain=True)
    assert result.status.fails != HAS_VNNI, result.reason
    if not HAS_VNNI:
        assert (result.cause["nodes"], result.cause["looks_wrong"]) == (expected["nodes"], "candidate")
    assert one_cell(model, "1.24.4", RECENT).status == "identical"


@pytest.mark.full
def test_a_race_is_found_and_only_one_thread_cures_it():
    model, *sides, expected = hidden("scatter_threads")
    result = one_cell(model, *sides, explain=True)
    assert result.status == "mismatch" and findings(result, "nondeterministic")
    cause = result.cause
    assert (cause["nodes"], cause["optimizers"], cause["nondeterministic"]) == (expected["nodes"], [], True)
    assert cause["workaround"] == "options.intra_op_num_threads = 1"
    script = Path(cause["reproducer"], "reproduce.py")
    assert subprocess.run([python_with(RECENT), "-I", script, "candidate"], capture_output=True).returncode == 1

    racing, alone = compare_ort(model, f"{RECENT},threads=1", [RECENT, f"{RECENT},threads=1"], timing=False).results
    assert (racing.status, alone.status, reports(alone)) == ("mismatch", "identical", [])


@pytest.mark.parametrize(
    ("name", "edge_case"),
    [("pad_maxpool", None), ("div_then_ceil", "whole numbers"), ("fp16_cast_overflow", "values times 1,000"),
     ("int_div_zero", "zeros")],
)  # fmt: skip
def test_faults_that_were_reported_with_an_input_are_found_without_it(name, edge_case):
    model, _, expected = known_case(name)
    result = one_cell(model, expected["baseline"], expected["candidate"])
    assert result.status.fails == (edge_case is None)
    if edge_case:
        assert {each["name"]: each["nodes"] for each in result.details["edge_cases"]}[edge_case] == expected["nodes"]


@pytest.mark.full
@pytest.mark.parametrize(
    "name", sorted({each.name for each in CASES.iterdir()} - {"slow_max_fp16", "resize_tie_webgpu"})
)
def test_every_fault_that_came_with_an_input_is_named_without_it(name):
    model, _, expected = known_case(name)
    assert (
        one_cell(model, expected["baseline"], expected["candidate"], explain=True).cause["nodes"] == expected["nodes"]
    )

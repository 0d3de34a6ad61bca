"""Models as phones and browsers load them: in ORT format, or optimised beforehand."""

import subprocess
from pathlib import Path

import pytest
from zoo.models import MODELS

from bitwatch import UserError, compare_ort

from support import BAD, CASES, GOOD, RECENT, known_case, one_cell, python_with

pytestmark = pytest.mark.slow
HIDDEN = CASES.with_name("ort-hidden")
CONVERT = """import sys, onnxruntime as ort
options = ort.SessionOptions()
options.optimized_model_filepath = sys.argv[2]
options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
ort.InferenceSession(sys.argv[1], options)"""


def converted(model, release=RECENT, path="model.ort"):
    subprocess.run([python_with(release), "-I", "-c", CONVERT, model, path], check=True)
    return Path(path)


@pytest.mark.parametrize("form", ["ort", "optimized"])
def test_a_saved_model_passes_and_keeps_the_fault_of_the_optimiser_that_saved_it(form):
    assert one_cell(MODELS["tiny-bert-int8"].path, RECENT, f"{RECENT},saved={form}").status.agrees
    model, inputs, expected = known_case("pad_maxpool")
    result = one_cell(model, GOOD, f"{BAD},saved={form}", inputs=inputs, explain=True)
    assert (result.cause["nodes"], result.cause["optimizers"]) == (expected["nodes"], expected["optimizers"])
    assert (result.facts["candidate_setup"], result.cause["reproducer_confirmed"]) == (f"cpu,saved={form}", True)


def test_a_fault_in_saving_shows_only_with_saved():
    sides = ["1.25.1", "1.25.1,saved=ort"]
    plain, saved = compare_ort(
        HIDDEN / "ort_format_strings" / "model.onnx", "1.26.0", sides, timing=False, explain=True
    ).results
    assert (plain.status, saved.status, saved.cause["only_when_saved"]) == ("identical", "crash", True)


@pytest.mark.parametrize("name", ["tiny-bert-float32", "tiny-llama-int8"])
def test_an_ort_file_gets_the_same_cases_as_its_source_and_passes_an_upgrade(name):
    source = MODELS[name].path
    result = one_cell(converted(source, "1.20.1"), "1.20.1", RECENT)
    assert result.status.agrees and result.measures["cases"] > 10, result.reason
    assert result.details["feeds"][0] == one_cell(source, variants=0).details["feeds"][0]


def test_the_nodes_of_an_ort_file_are_named():
    model, inputs, expected = known_case("avgpool_end_pad")
    path = converted(model, expected["baseline"])
    cause = one_cell(path, expected["baseline"], expected["candidate"], inputs=inputs, explain=True).cause
    assert cause["nodes"] == expected["nodes"]


def test_an_ort_file_is_held_against_its_source_subgraphs_and_all():
    model = HIDDEN / "if_rare_branch" / "model.onnx"
    Path("app").mkdir()
    sides = [f"{RECENT},model={converted(model, BAD, 'bad.ort')}", f"{RECENT},model=app"]
    converted(model, RECENT, "app/model.ort")
    assert [each.status for each in compare_ort(model, RECENT, sides, timing=False).results] == [
        "mismatch",
        "identical",
    ]


def test_a_damaged_ort_file_is_refused_with_the_cause():
    data = converted(CASES / "pad_maxpool" / "model.onnx").read_bytes()
    with pytest.raises(UserError, match="in ORT format already"):
        one_cell("model.ort", candidate=f"{RECENT},saved=ort")
    for size in (9, 64, len(data) // 2):
        Path("model.ort").write_bytes(data[:size])
        with pytest.raises(UserError, match="cut short or damaged"):
            one_cell("model.ort")

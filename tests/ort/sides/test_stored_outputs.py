"""The side outputs=PATH."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from safetensors.numpy import save_file

from bitwatch import UserError, compare_ort, diagnose, run_suite
from bitwatch.flows.fleet.bundle import open_suite, pack
from bitwatch.flows.jobs import run_here
from bitwatch.flows.suite import load_suite
from bitwatch.tracking.store.client import Store

from support import BAD, RECENT, cli, findings, known_case, one_cell, save_model, strict_json, table, write_suite

TWO = "g (float[n, 2] x) => (float[n, 2] y, float[n, 2] z) { y = Neg(x) z = Mul(x, x) }"
X = [np.float32([[1.5, 2], [3, number]]) for number in range(12)]


def made_of(x):
    return {"y": -x, "z": x * x}


def save(path, *arrays, **named):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    np.savez(path, *arrays, **named)


def save_pb(path, array, name=""):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    onnx.save_tensor(onnx.numpy_helper.from_array(array, name), path)


def against(path, inputs="x.npz", **settings):
    return one_cell("model.onnx", f"outputs={path}", inputs=inputs, **settings)


@pytest.fixture(autouse=True)
def model():
    save_model(TWO)
    save("x.npz", x=X[0])
    for number in (1, 2, 10):
        save(f"cases/{number}.npz", x=X[number])


def test_every_way_to_save_one_case():
    save("named.npz", z=X[0] ** 2, y=-X[0])
    save("runs/a,lr=0.1/in_order.npz", -X[0], X[0] ** 2)
    save_file({"x": X[0], **made_of(X[0])}, "with_inputs.safetensors")
    Path("each").mkdir()
    for name, array in made_of(X[0]).items():
        np.save(f"each/{name}.npy", array)
    Path("each/._y.npy").write_text("what macOS leaves")
    paths = "named.npz", "runs/a,lr=0.1/in_order.npz", "with_inputs.safetensors", "each"
    results = compare_ort("model.onnx", RECENT, [f"outputs={path}" for path in paths], inputs="x.npz").results
    assert [result.status for result in results] == ["identical"] * 4
    assert not any(result.timings for result in results)


def test_the_command_names_the_one_wrong_case():
    for number in (1, 2, 10):
        save(f"phone/{number:03}_out.npz", **made_of(X[number] * (1.001 if number == 2 else 1)))
    done = cli("ort", "model.onnx", "--baseline", "outputs=phone", "--candidate", RECENT, "--inputs", "cases", "--json")
    [result] = strict_json(done.stdout)["results"]
    assert (done.returncode, result["measures"]) == (1, {"cases": 3, "cases_failed": 1})
    assert result["details"]["cases"][0]["name"] == "2.npz"


def test_files_with_other_names_are_paired_in_order():
    for name, number in zip("abc", (1, 2, 10), strict=True):
        save(f"paper/{name}.npz", **made_of(X[number]))
    result = against("paper", "cases")
    assert result.status == "identical"
    assert "paired in order" in findings(result, "outputs")


@pytest.mark.slow
def test_the_model_zoos_folders_are_inputs_and_outputs_on_a_worker_too(tmp_path):
    save_model(TWO.replace("y", "output_1").replace("z", "output_2"))  # as Keras names them
    for number in range(2):
        save_pb(f"zoo/test_data_set_{number}/input_0.pb", X[number])
        for at, array in enumerate(made_of(X[number]).values()):
            save_pb(f"zoo/test_data_set_{number}/output_{at}.pb", array)
    with pytest.raises(UserError, match=r'input_0.pb holds the input "x" too, and it differs'):
        against("zoo/test_data_set_1", "zoo/test_data_set_0")
    write_suite(table("zoo", "ort", model="model.onnx", baseline="outputs=zoo", candidates=[RECENT], inputs="zoo"))
    source = pack(load_suite(Path("suite.toml")), Store())
    shutil.rmtree("zoo")
    [job] = open_suite(source, ("zoo", tmp_path / "worker")).jobs()
    [result] = run_here(job, lambda _: None).results
    assert (result.status, result.measures["cases"]) == ("identical", 2)


@pytest.mark.parametrize(
    ("saved", "inputs", "message"),
    [
        ({"out": made_of(X[0])}, None, "cannot be set against generated inputs"),
        ({"1": made_of(X[1]), "2": made_of(X[2])}, "cases", "outputs for 2 cases, and the inputs have 3"),
        ({"1": made_of(X[1]), "2": made_of(X[2])}, "x.npz", "several cases, for one input"),
        ({n: made_of(X[n]) for n in (1, 2, 3)}, "cases", r"none for 10.npz. So they are the outputs of other inputs"),
        ({"out": {"y": -X[0]}}, "x.npz", "lacks z. Save every output"),
        ({"out": {"x": X[0]}}, "x.npz", "lacks y, z"),
        ({"out": {"y": -X[0], "Z": X[0]}}, "x.npz", 'no output "Z". Did you mean "z"'),
        ({"out": {"arr_0": -X[0]}}, "x.npz", "holds 1 tensors for one case"),
        ({"out": made_of(X[1]), "in": {"x": X[1]}}, "x.npz", 'holds the input "x" too, and it differs'),
        ({"out": made_of(X[0][:1])}, "x.npz", r"shape \[1, 2\], and for these inputs the model gives \[2, 2\]"),
        ({}, "x.npz", "no such file"),
    ],
)
def test_outputs_for_other_inputs_are_refused(saved, inputs, message):
    for name, arrays in saved.items():
        save(f"stored/{name}.npz", **arrays)
    with pytest.raises(UserError, match=message):
        against("stored", inputs)


def test_a_shape_that_the_model_does_not_declare_is_a_mismatch():
    save_model("g (float[n, 2] x) => (int64[2, m] y) { y = NonZero(x) }")
    save("found.npz", y=np.zeros((2, 1), np.int64))
    result = against("found.npz")
    assert result.status == "mismatch"
    assert "may hold the outputs of other inputs" in findings(result, "outputs")


def test_another_precision_gets_the_coarser_tolerance_and_is_never_identical():
    save("x.npz", x=(x := np.float32([[1.234, 2.345]])))
    for name, dtype, scale in (("half", np.float16, 1), ("double", np.float64, 1), ("wrong", np.float16, 1.1)):
        save(f"{name}.npz", **{key: (scale * array).astype(dtype) for key, array in made_of(x).items()})
    sides = ["outputs=half.npz", "outputs=double.npz", "outputs=wrong.npz"]
    results = compare_ort("model.onnx", RECENT, sides, inputs="x.npz").results
    assert [result.status for result in results] == ["close", "close", "mismatch"]
    assert "y (float32 and float16, as float16)" in findings(results[0], "outputs")
    assert against("double.npz", tolerance="exact").status == "mismatch"


def test_a_model_that_computes_in_half_precision_gets_its_tolerance():
    graph = "g (float[n] x) => (float[n] y) { h = Cast <to = 10> (x) s = Mul(h, w) y = Cast <to = 1> (s) }"
    save_model(graph, initializers={"w": np.float16(1.2347)})
    save("x.npz", x=(x := np.linspace(1, 2, 50, dtype=np.float32)))
    save("right.npz", y=x * 1.2347)
    save("wrong.npz", y=x * 1.26)
    sides = ["outputs=right.npz", "outputs=wrong.npz"]
    results = compare_ort("model.onnx", RECENT, sides, inputs="x.npz").results
    assert [result.status for result in results] == ["close", "mismatch"]
    assert "computes in half precision" in findings(results[0], "outputs")
    assert "Set a limit such as atol" in findings(results[1], "quantised")


def test_each_part_has_its_file_and_no_op_is_blamed_for_stored_outputs():
    Path("parts").mkdir()
    for part, scale in (("encoder", 1), ("decoder", 2)):
        save_model(TWO, f"parts/{part}.onnx")
        save(f"in/{part}.npz", x=X[0])
        save(f"out/{part}.npz", **made_of(scale * X[0]))
    [summary] = compare_ort("parts", RECENT, ["outputs=out"], inputs="in").summaries
    assert summary.message == "With outputs=out: decoder differs; encoder agrees."


def test_a_decoders_cache_may_be_left_out_and_a_sequence_needs_no_length():
    save_model(
        'g (float[n, 2] x) => (seq(float[n, 2]) y, float[n, 2] "present.0.key") '
        '{ y = SequenceConstruct(x, x) "present.0.key" = Neg(x) }'
    )
    save("both.npz", **{"y[0]": X[0], "y[1]": X[0]})
    save("short.npz", **{"y[0]": X[0]})
    results = compare_ort("model.onnx", RECENT, ["outputs=both.npz", "outputs=short.npz"], inputs="x.npz").results
    assert [result.status for result in results] == ["identical", "mismatch"]
    assert "not compared: present.0.key" in findings(results[0], "outputs")


def test_a_limit_on_speed_is_never_passed_unchecked():
    save("y.npz", **made_of(X[0]))
    with pytest.raises(UserError, match=r"max_slowdown cannot be checked: the baseline, outputs=y.npz, is not timed"):
        against("y.npz", max_slowdown=1.5, timing=True)
    result = one_cell("model.onnx", RECENT, "outputs=y.npz", inputs="x.npz", max_slowdown=1.5, timing=True)
    assert (result.status, result.exit_code) == ("identical", 3)


@pytest.mark.slow
def test_in_a_suite_wrong_outputs_spoil_only_their_cell_and_doctor_says_so():
    save("y.npz", **made_of(X[0]))
    save("short.npz", **made_of(X[0][:1]))
    sides = ["outputs=short.npz", "outputs=missing.npz", {"outputs": "y.npz"}]
    text = table("p", "ort", model="model.onnx", baseline=RECENT, candidates=sides, inputs="x.npz")
    write_suite(text.replace('{"outputs":', "{outputs ="))
    assert [result.status for result in run_suite("suite.toml").results] == ["unverified", "unverified", "identical"]
    checks = {check.subject: check.ok for check in diagnose("suite.toml")}
    assert (checks["p / outputs=missing.npz"], checks["p / outputs=y.npz"]) == (False, True)


@pytest.mark.slow
def test_the_search_for_a_cause_finds_an_optimiser_pass_or_rules_them_out():
    model, inputs, _ = known_case("pad_maxpool")
    evaluator = ReferenceEvaluator(str(model))
    save("right.npz", *evaluator.run(None, dict(np.load(inputs))))
    cause = one_cell(model, "outputs=right.npz", BAD, inputs=inputs, explain=True).cause
    assert "with its optimiser off" in cause["summary"][0]
    assert cause["optimizers"] == ["Pad_Fusion"]

    save("wrong.npz", **made_of(X[1]))
    summary = " ".join(against("wrong.npz", explain=True).cause["summary"])
    assert "optimiser off, so that is not the cause. No nodes can be named" in summary

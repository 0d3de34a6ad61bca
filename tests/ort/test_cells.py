"""What a cell's status is, in each way that a run can go."""

import hashlib
import os
import subprocess
import sys
import uuid
from pathlib import Path
from signal import SIG_DFL, SIGINT
from signal import signal as set_handler

import numpy as np
import onnx
import pytest

from bitwatch import UserError, compare_ort
from bitwatch.probes.runtimes.environments import find_python
from bitwatch.probes.runtimes.packages import run_uv

from support import (
    BAD,
    CASES,
    COMMAND,
    ENDLESS,
    GOOD,
    RECENT,
    cli,
    findings,
    needs_proc,
    one_cell,
    processes_with,
    python_with,
    save_model,
    strict_json,
    wait_for,
    write_program,
)

PAD = CASES / "pad_maxpool" / "model.onnx"
PAD_INPUTS = CASES / "pad_maxpool" / "inputs.npz"


def test_the_command_prints_one_document_with_the_facts():
    done = cli("ort", PAD, "--baseline", GOOD, "--candidate", BAD, "--inputs", PAD_INPUTS, "--no-timing", "--json")
    [result] = strict_json(done.stdout)["results"]
    assert (done.returncode, result["cell"], result["status"], result["timings"]) == (1, BAD, "mismatch", {})
    assert {key: result["comparisons"][0][key] for key in ("name", "dtype", "elements", "differing")} == {
        "name": "t08",
        "dtype": "float32",
        "elements": 432,
        "differing": 20,
    }
    assert result["facts"]["model_sha256"] == hashlib.sha256(PAD.read_bytes()).hexdigest()
    assert "Pad" in result["details"]["placement"]["baseline"]["CPUExecutionProvider"]
    assert "Pad" not in result["details"]["op_time_ms"]["candidate"]
    assert "comparing outputs" in done.stderr
    assert not Path("home").exists()


def test_levels_settings_and_names():
    unfused = {"version": BAD, "name": "no rules", "session": {"intra_op_num_threads": 1}}
    unfused["session"]["optimization"] = {"disable_specified_optimizers": "Pad_Fusion"}
    results = compare_ort(PAD, GOOD, [f"{BAD},opt=off", f"{BAD},opt=basic", unfused], inputs=PAD_INPUTS, timing=False)
    assert [(result.cell, result.status) for result in results.results] == [
        (f"{BAD},opt=off", "identical"),
        (f"{BAD},opt=basic", "mismatch"),
        ("no rules", "identical"),
    ]


@pytest.mark.slow
def test_latest_is_resolved_and_keeps_its_name():
    result = one_cell(PAD, candidate="latest")
    assert result.cell == "latest"
    assert tuple(map(int, result.facts["candidate_version"].split("."))) >= (1, 32, 0)


@pytest.mark.slow
def test_every_output_is_compared_with_its_own_tolerance():
    text = "g (float[4] x) => (float[4] a, float[4] b) <float k = {%s}> { a = Neg(x) b = Mul(x, k) }"
    save_model(text % 2), save_model(text % 2.01, "other.onnx")
    other = f"{RECENT},model=other.onnx"
    assert [each.status for each in one_cell("model.onnx", candidate=other).comparisons[:2]] == [
        "identical",
        "mismatch",
    ]
    assert one_cell("model.onnx", candidate=other, output_tolerance={"b": {"rtol": 0.01}}).status == "close"
    assert one_cell("model.onnx", candidate=other, output_tolerance={"a": {"rtol": 0.01}}).status == "mismatch"


def test_an_output_that_a_re_export_dropped():
    save_model("g (float[4] x) => (float[4] a, float[4] b) { a = Neg(x) b = Abs(x) }")
    save_model("g (float[4] x) => (float[4] a) { a = Neg(x) }", "other.onnx")
    assert "b: the candidate lacks it" in one_cell("model.onnx", candidate=f"{RECENT},model=other.onnx").reason


def test_outputs_that_are_no_plain_tensors():
    text = """g (float[2,2] x, string[2] s) => (seq(float[1,2]) rows, string[2] t, seq(map(int64, float[])) scores) {
        y = %s(x) rows = SplitToSequence(y) t = Identity(s)
        scores = ai.onnx.ml.ZipMap <classlabels_int64s = [4, 7]> (y) }"""
    save_model(text % "Identity"), save_model(text % "Neg", "other.onnx")
    result = one_cell("model.onnx", GOOD, f"{RECENT},model=other.onnx")
    assert {each.name for each in result.comparisons if each.status == "mismatch"} == {
        "rows[0]",
        "rows[1]",
        "scores[0].values",
        "scores[1].values",
    }
    assert {"t", "rows[length]", "scores[1].keys"} < {each.name for each in result.comparisons}


def test_bfloat16_and_float8_cross_as_their_bits():
    text = "g (bfloat16[8] x) => (bfloat16[8] y, float8e4m3fn[8] z, float[8] f) { f = Cast <to = 1> (x) n = %s(f) "
    text += "y = Cast <to = 16> (n) z = Cast <to = 17> (n) }"
    save_model(text % "Identity", opset=19, ir=9), save_model(text % "Neg", "other.onnx", opset=19, ir=9)
    result = one_cell("model.onnx", candidate=f"{RECENT},model=other.onnx", ranges={"x": [1, 2]}, variants=0)
    assert [(each.dtype, each.bits_flipped) for each in result.comparisons] == [
        ("bfloat16", 8),
        ("float8_e4m3fn", 8),
        ("float32", 0),
    ]
    assert all(1 <= each.baseline_mean_abs <= 2 for each in result.comparisons)
    assert one_cell("model.onnx", candidate=GOOD).status == "unverified"


def test_random_ops_draw_alike():
    save_model("g (float[64] x) => (float[64] y) { y = RandomNormalLike(x) }")
    assert one_cell("model.onnx").status == "identical"


def test_zeros_or_nans_on_both_sides_get_a_finding():
    save_model("g (float[4] x) => (float[4] zero, float[4] nan) { zero = Sub(x, x) nan = Div(zero, zero) }")
    result = one_cell("model.onnx")
    assert result.status == "identical"
    assert "both sides: zero" in findings(result, "all_zero")
    assert "both sides: nan" in findings(result, "all_nan")


@pytest.mark.parametrize(
    ("baseline", "candidate", "status"),
    [
        ("1.24.4", "1.24.4", "crash"),
        ("1.24.4", RECENT, "unverified"),
        ("1.24.4,provider=NoSuchExecutionProvider", "1.24.4", "crash"),
    ],
)
def test_a_dead_candidate_comes_first_and_a_dead_baseline_checks_nothing(baseline, candidate, status):
    case = CASES / "int_div_zero"
    result = one_cell(case / "model.onnx", baseline, candidate, inputs=case / "inputs.npz", timing=True)
    assert (result.status, result.comparisons, result.timings) == (status, [], {})
    assert result.details["failure"]["signal"] == "SIGFPE"
    assert "Floating" in result.details["failure"]["stderr_tail"]


@pytest.mark.slow
def test_a_hang_is_a_crash():
    save_model("g (float[2] x) => (float[2] y) { y = Identity(x) }"), save_model(ENDLESS, "endless.onnx")
    result = one_cell("model.onnx", candidate=f"{RECENT},model=endless.onnx", timeout=5)
    assert result.status == "crash"
    assert "timed out after 5 s" in result.reason


@pytest.mark.slow
@needs_proc
@pytest.mark.parametrize("signal", [9, 15, 2])
def test_no_session_outlives_the_command(signal):
    save_model(ENDLESS)
    mark = uuid.uuid4().hex
    command = [*COMMAND, "ort", "model.onnx", "--baseline", RECENT, "--candidate", RECENT]
    variables = os.environ | {"MARK": mark, "TMPDIR": str(Path.cwd())}
    # A shell's background jobs inherit an ignored SIGINT.
    with subprocess.Popen(command, env=variables, preexec_fn=lambda: set_handler(SIGINT, SIG_DFL)) as run:
        wait_for(lambda: any("serve_session" in line for line in processes_with(f"MARK={mark}").values()))
        run.send_signal(signal)
    assert run.returncode not in (0, 1)
    wait_for(lambda: not processes_with(f"MARK={mark}"), 10)
    assert signal == 9 or not list(Path.cwd().glob("bitwatch-*"))


@pytest.mark.slow
def test_pythonpath_cannot_put_one_release_on_both_sides(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(next(python_with(GOOD).parent.parent.glob("lib/*/site-packages"))))
    assert one_cell(PAD, GOOD, BAD, inputs=PAD_INPUTS).status == "mismatch"
    own = one_cell(PAD, f"python={python_with(GOOD)}", f"python={python_with(BAD)}", inputs=PAD_INPUTS)
    assert own.status == "unverified"
    assert "PYTHONPATH" in own.reason
    assert one_cell(PAD, "installed", "installed,opt=off").status == "identical"


@pytest.mark.slow
def test_the_users_own_build():
    own = write_program("my python, ü", f'echo starting; "{python_with(BAD)}" "$@"')
    for side in (f"python={own}", f"installed,python=./{own.name}", f"{BAD},python={own}"):
        result = one_cell(PAD, GOOD, side, inputs=PAD_INPUTS)
        assert (result.status, result.facts["candidate_version"]) == ("mismatch", BAD)
    result = one_cell(PAD, GOOD, f"{GOOD},python={own}")
    assert result.status == "unverified"
    assert f"holds {BAD}" in result.reason
    with pytest.raises(UserError, match="is not a program"):
        one_cell(PAD, candidate="python=./absent")


def test_an_interpreter_without_onnxruntime():
    bare = write_program("bare", f'exec "{sys.executable}" -S -I "$@"')
    result = one_cell(PAD, candidate=f"python={bare}")
    assert result.status == "unverified"
    assert "No module named" in result.reason


@pytest.mark.slow
def test_the_child_runs_on_python_3_8(tmp_path):
    if not (old := find_python("3.8")):
        pytest.skip("no Python 3.8 here")
    run_uv(["venv", f"--python={old}", str(tmp_path / "old")])
    run_uv(["pip", "install", f"--python={tmp_path / 'old'}", "onnxruntime==1.15.1"])
    result = one_cell(PAD, GOOD, "python=old", timing=True)
    assert (result.status, result.facts["candidate_version"]) == ("identical", "1.15.1")
    assert result.timings


@pytest.mark.parametrize(("opset", "ir", "first"), [(23, 10, "1.23"), (17, 11, "1.23")])
def test_a_release_that_is_too_old(opset, ir, first):
    save_model("g (float[2] x) => (float[2] y) { y = Neg(x) }", opset=opset, ir=ir)
    result = one_cell("model.onnx", candidate=GOOD)
    assert result.status == "unverified"
    assert f"too old for this model's opset {opset}" in result.reason
    assert f"Use release {first} or later" in result.reason


@pytest.mark.slow
def test_a_release_that_does_not_exist():
    done = cli("ort", PAD, "--baseline", GOOD, "--candidate", "1.20.7")
    assert done.returncode == 2
    assert "1.20.7 does not exist" in done.stderr
    assert "1.20.1 or 1.21.0" in done.stderr


def test_node_names_that_break_the_profiles_json():
    model = onnx.load(PAD)
    model.graph.node[4].name = 'a "quoted\\ name\n'
    onnx.save(model, "model.onnx")
    assert one_cell("model.onnx", GOOD).details["placement"]["baseline"]["CPUExecutionProvider"]["MaxPool"] == 1


@pytest.mark.slow
def test_timing_reports_every_figure_and_applies_the_limit():
    np.savez("in.npz", x=np.ones((256, 256), np.float32))
    save_model("g (float[256,256] x) => (float[256,256] y) { y = Neg(x) }")
    # No machine can bring a model within a thousandth of its own time, so this does not depend on speed.
    result = one_cell("model.onnx", inputs="in.npz", timing=True, max_slowdown=0.001)
    assert (result.status, result.too_slow, result.exit_code) == ("identical", True, 1)
    assert "max_slowdown" in findings(result, "slowdown")
    figures = result.timings
    assert 0 < figures["latency_ms"] <= figures["latency_p90_ms"]
    assert figures["latency_ratio_low"] <= figures["latency_ratio"] <= figures["latency_ratio_high"]
    assert min(figures["load_ms"], figures["peak_memory_mb"], figures["baseline_latency_ms"]) > 0
    assert len(result.details["timing"]["pairs"]) == 5


@pytest.mark.parametrize(("role", "status"), [("candidate", "crash"), ("baseline", "unverified")])
def test_a_side_that_dies_only_while_it_is_timed(role, status):
    once = write_program("once", f'mkdir "{Path.cwd()}/ran" || kill -SEGV $$; exec "{python_with(RECENT)}" "$@"')
    result = one_cell(PAD, **{role: f"python={once}"}, timing=True)
    assert (result.status, result.details["failure"]["signal"], result.timings) == (status, "SIGSEGV", {})


def test_the_reason_says_that_the_outputs_which_are_not_close_are_identical():
    for name, factor in (("old", 1), ("new", 1.000001)):
        head = f"g (float[4] x) => (float[4] y, float[4] z) <float f = {{{factor}}}>"
        save_model(f"{head} {{ y = Mul(x, f) z = Neg(x) }}", f"{name}.onnx")
    result = one_cell("old.onnx", candidate=f"{RECENT},model=new.onnx", variants=0)
    assert result.reason.endswith("(1 of 2 outputs are close, and the rest identical).")

"""Ways in which a cell could pass without having been checked, each beside its healthy twin."""

import itertools
import json
import re

import numpy as np
import pytest

import bitwatch
from bitwatch.probes.result import Waiver
from bitwatch.probes.runtimes import timing
from bitwatch.probes.runtimes.speed import Pair, Samples

from support import BAD, CASES, GOOD, RECENT, cli, findings, one_cell, save_model

PAD = CASES / "pad_maxpool"
NAN = "zero = Sub(x, x) nan = Div(zero, zero)"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("graph", "status"),
    [
        (f"g (float[4] x) => (float[4] nan) {{ {NAN} }}", "unverified"),
        ("g (float[4] x) => (float[4] inf) { zero = Sub(x, x) inf = Div(x, zero) }", "unverified"),
        ("g (float[0, 4] x) => (float[0, 4] y) { y = Relu(x) }", "unverified"),
        (f"g (float[4] x, float[0] e) => (float[0] y, float[4] nan) {{ y = Relu(e) {NAN} }}", "unverified"),
        (f"g (float[4] x) => (float[4] nan, float[4] cache) {{ {NAN} cache = Neg(x) }}", "unverified"),
        (f"g (float[4] x) => (seq(float) y) {{ {NAN} y = SequenceConstruct(nan, nan) }}", "unverified"),
        ("g (float[4] x) => (seq(float) y) { y = SequenceEmpty() }", "unverified"),
        (f"g (float[4] x) => (int64[1] size, float[4] nan) {{ size = Shape(x) {NAN} }}", "unverified"),
        ("g (float[64] x) => (float[64] y) { y = Log(x) }", "identical"),
        ("g (float[4] x, float[0] e) => (float[0] boxes, float[4] y) { boxes = Relu(e) y = Neg(x) }", "identical"),
        (f"g (float[4] x) => (float[4] y, float[4] nan) {{ {NAN} y = Neg(x) }}", "identical"),
    ],
    ids=[
        *("NaN", "infinite", "empty", "empty and NaN", "NaN logits", "a sequence of NaN", "an empty sequence"),
        *("NaN after a shape", "half NaN", "no boxes", "an unused NaN"),
    ],
)
def test_agreement_on_no_number_is_unverified(graph, status):
    result = one_cell(save_model(graph))
    assert (result.status, "proves nothing" in result.reason) == (status, status == "unverified")


def test_a_question_about_bits_alone_keeps_its_answer():
    np.save("nan.npy", nan := np.full(4, np.nan))
    assert bitwatch.compare_tensors(nan, nan).status == "identical"
    assert bitwatch.diff_files("nan.npy", "nan.npy").exit_code == 0


def export(path, inputs="float[n, 4] x, int64[4] ids", outputs="float[n, 4] a, float[n, 4] b"):
    return save_model(f"g ({inputs}) => ({outputs}) {{ f = Cast <to = 1> (ids) a = Add(x, f) b = Neg(x) }}", path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"outputs": "float[n, 4] b, float[n, 4] a"}, "outputs are in another order"),
        ({"inputs": "int64[4] ids, float[n, 4] x"}, "inputs are in another order"),
        ({"inputs": "float[n, 4] x, int32[4] ids"}, "ids from int64 to int32"),
        ({"inputs": "float[1, 4] x, int64[4] ids"}, "is now x (float32 [1, 4])"),
        ({"inputs": "float[batch, 4] x, int64[4] ids"}, ""),
    ],
)
def test_a_changed_interface_is_named(change, words):
    result = one_cell(export("old.onnx"), candidate=f"{RECENT},model={export('new.onnx', **change)}", dims={"n": 1})
    said = findings(result, "interface")
    assert (result.status, words in said, bool(said)) == ("identical", True, bool(words))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ratios", "code", "words"),
    [([1.0, 2.0], 3, "inconclusive"), ([2.0], 1, "over max_slowdown"), ([1.0], 0, None)],
)
def test_a_limit_on_speed_passes_only_when_it_was_checked(monkeypatch, ratios, code, words):
    def process(ms):
        return Samples(1, 1, [[ms]])

    pairs = [Pair(process(1), process(ratio)) for ratio in itertools.islice(itertools.cycle(ratios), 8)]
    monkeypatch.setattr(timing, "time_pairs", lambda *_: pairs)
    outcome = bitwatch.compare_ort(PAD / "model.onnx", RECENT, [RECENT], max_slowdown=1.5)
    assert (outcome.results[0].status, outcome.exit_code, bool(outcome)) == ("identical", code, code == 0)
    if words:
        with pytest.raises(AssertionError, match=words):
            outcome.check()


@pytest.mark.slow
def test_an_accepted_mismatch_does_not_excuse_a_timing_that_failed(monkeypatch):
    def fail(*_):
        raise bitwatch.Unavailable("the lock cannot be opened.")

    monkeypatch.setattr(timing, "time_pairs", fail)
    result = one_cell(PAD / "model.onnx", GOOD, BAD, inputs=PAD / "inputs.npz", timing=True, max_slowdown=1.5)
    result.waived = [Waiver(alert="a", kind="mismatch", how="accepted", by=None, why=None)]
    assert (result.status, result.exit_code) == ("mismatch", 3)


def test_an_outcome_can_be_asserted():
    healthy, broken = (
        bitwatch.compare_ort(PAD / "model.onnx", GOOD, [side], inputs=PAD / "inputs.npz", timing=False)
        for side in (RECENT, BAD)
    )
    assert healthy
    assert healthy.check() is None
    assert not broken
    with pytest.raises(AssertionError, match=f"{BAD}: mismatch.*elements differ"):
        broken.check()
    with pytest.raises(AssertionError, match="Nothing was checked"):
        bitwatch.Outcome(results=[]).check()


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["ort", "m.onnx", "--baseline", GOOD, "--candidate", BAD, "--tokenizer", "a", "--tokenizer=b"], "--tokenizer"),
        (["ort", "m.onnx", "--baseline", GOOD, "--baseline", BAD, "--candidate", BAD], "--baseline"),
        (["ort", "m.onnx", "--baseline", GOOD, "--candidate", BAD, "--dim", "n=1", "--dim", "n=9"], "--dim"),
        (["diff", "a.npy", "b.npy", "--atol", "0", "--atol", "9"], "--atol"),
        (["pte", "diff", "a.pte", "b.pte", "--seed", "1", "--seed", "2"], "--seed"),
        (["replay", "capture", "--fmad", "--no-fmad"], "--fmad"),
        (["weights", "a.npz", "b.npz", "--rename", "x=y", "--rename", "x=z"], "--rename"),
        (["alerts", "accept", "a1", "--reason", "this", "--why", "that"], "--reason"),
    ],
)
def test_an_option_given_twice_is_refused(arguments, named):
    done = cli(*arguments, "--json")
    assert (done.returncode, json.loads(done.stdout)["exit_code"]) == (2, 2)
    assert re.search(f"{named} .*Keep one", done.stderr)


def test_an_option_repeated_with_one_value_is_no_mistake():
    np.save("a.npy", np.ones(3))
    assert cli("diff", "a.npy", "a.npy", "--atol", "1", "--atol", "1", "--json", "--json").returncode == 0


def test_a_keyword_cannot_replace_an_argument():
    with pytest.raises(bitwatch.UserError, match="kernels is given twice"):
        bitwatch.replay_capture("capture", "saxpy", kernels=["scale"])


@pytest.mark.parametrize("side", ["installed,python=", "python= ", {"version": "installed", "python": ""}])
def test_an_empty_interpreter_is_not_taken_for_our_own(side):
    with pytest.raises(bitwatch.UserError, match="python"):
        one_cell(PAD / "model.onnx", candidate=side)

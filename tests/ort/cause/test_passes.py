"""Naming the optimiser passes at fault."""

import subprocess
from pathlib import Path

import numpy as np
import pytest

from bitwatch.probes.ort.cause import workarounds
from bitwatch.probes.ort.cause.workarounds import RULES, TRANSFORMERS, logged_passes

from support import BAD, CASES, GOOD, RECENT, cause_of, python_with, save_model

pytestmark = pytest.mark.slow

# Faults of every release from 1.16 to 1.32, in passes that no case in tests/data has.
FAULTS = {
    "DivMulFusion": (
        """g (int32[8] x) => (int32[8] y) <int32 one = {1}, int32 two = {2}> {
        a = Add(x, two) zero = Div(one, a) b = Mul(a, a) c = Mul(zero, b) y = Add(c, x) }""",
        ["zero", "c"],
    ),
    "DoubleQDQPairsRemover": (
        """g (float[64] x) => (float[64] y)
        <float fine = {0.1}, uint8 low = {0}, float coarse = {0.5}, uint8 mid = {128}> {
        a = Sin(x) q = QuantizeLinear(a, coarse, mid) d = DequantizeLinear(q, coarse, mid)
        r = QuantizeLinear(d, fine, low) e = DequantizeLinear(r, fine, low) y = Cos(e) }""",
        ["q", "d", "r", "e"],
    ),
    "GatherToSliceFusion": (
        """g (float[6,4] x) => (float[3,4] y) <int64 one = {1}, int64 three = {3}> {
        a = Sin(x) top = ReduceMax<keepdims=0>(a) zero = Cast<to=7>(top) start = Sub(zero, three)
        range = Range(start, zero, one) rows = Gather(a, range) y = Cos(rows) }""",
        ["range", "rows"],
    ),
}


@pytest.mark.parametrize("release", [RECENT, "1.16.3"], ids=["logged", "before passes were logged"])
@pytest.mark.parametrize("name", FAULTS)
def test_passes_beyond_the_sample_cases(name, release):
    text, nodes = FAULTS[name]
    cause = cause_of(save_model(text), f"{release},opt=off", release)
    assert (cause["optimizers"], cause["nodes"], cause["cures_whole_model"]) == ([name], nodes, True)


def test_under_a_tight_tolerance_the_rounding_that_remains_hides_no_cure():
    weights = {"w": np.random.default_rng(0).standard_normal((300, 128), "f4")}
    text = "g (float[300,300] x) => (float[300,128] y) { t = Transpose<perm=[0,1]>(x) y = Gemm(t, w) }"
    cause = cause_of(
        save_model(text, initializers=weights), "1.24.1,provider=openvino,opt=off", "1.24.1", tolerance="exact"
    )
    assert (cause["optimizers"], cause["looks_wrong"]) == (["GemmTransposeFusion"], "candidate")


def test_the_workaround_is_a_line_of_python_that_works():
    case = CASES / "pad_maxpool"
    model = Path('it\'s a "model".onnx')
    model.write_bytes((case / "model.onnx").read_bytes())
    line = cause_of(model, inputs=case / "inputs.npz")["workaround"]
    plain = f"session = onnxruntime.InferenceSession({str(model)!r})"

    def output(release, line):
        code = f"import numpy, onnxruntime\n{line}\ninputs = dict(numpy.load('{case}/inputs.npz'))\n"
        code += "print(session.run(None, inputs)[0].tolist())"
        return subprocess.check_output([python_with(release), "-c", code])

    assert output(BAD, line) == output(GOOD, plain) != output(BAD, plain)


def test_a_rule_that_is_missing_from_the_list_is_named_by_its_transformer(monkeypatch):
    [container, _] = RULES
    monkeypatch.setitem(workarounds.RULES, container, [rule for rule in RULES[container] if rule != "Pad_Fusion"])
    assert cause_of(CASES / "pad_maxpool" / "model.onnx")["optimizers"] == [container]


def test_a_transformer_that_no_list_or_log_names_gets_a_lower_level(monkeypatch):
    monkeypatch.setattr("bitwatch.probes.ort.cause.workarounds.TRANSFORMERS", [])
    cause = cause_of(save_model(FAULTS["GatherToSliceFusion"][0]), "1.16.3,opt=off", "1.16.3")
    assert (cause["optimizers"], cause["workaround"].rpartition(".")[2]) == ([], "ORT_ENABLE_BASIC")


CONV, NORM = "c = Conv(a, w)", "BatchNormalization(c, v, v, v, v)"
QUANTISED = "q = QuantizeLinear(c, scale, zero) b = DequantizeLinear(q, scale, zero)"
FLAT = "r = Reshape(a, flat)"
PATTERNS = {
    "EliminateIdentity": "b = Identity(a)",
    "EliminateSlice": "b = Slice(a, first, last)",
    "UnsqueezeElimination": "u = Unsqueeze<axes=[0]>(v) b = Add(a, u)",
    "EliminateDropout": "b = Dropout(a)",
    "ExpandElimination": "b = Expand(a, same)",
    "CastElimination": "b = Cast<to=1>(a)",
    "CastChainElimination": "c = Cast<to=11>(a) b = Cast<to=1>(c)",
    "PreShapeNodeElimination": "c = Cast<to=11>(a) s = Shape(c) b = Reshape(a, s)",
    "NoopElimination": "b = Mul(a, one)",
    "DivMulFusion": "c = Div(one, a) b = Mul(c, x)",
    "FuseReluClip": "c = Relu(a) b = Clip(c, scale, one)",
    "GemmSumFusion": f"{FLAT} c = Gemm(r, m) b = Sum(c, r)",
    "GemmTransposeFusion": f"{FLAT} c = Transpose<perm=[1,0]>(r) b = Gemm(c, r)",
    "NotWhereFusion": "c = Greater(a, x) n = Not(c) b = Where(n, a, x)",
    "ConvAddFusion": f"{CONV} b = Add(c, column)",
    "ConvMulFusion": f"{CONV} b = Mul(c, column)",
    "ConvBNFusion": f"{CONV} b = {NORM}",
    "Pad_Fusion": "p = Pad(a, pads) b = Conv(p, w)",
    "MatMul_BatchNormalization_Fusion": f"{FLAT} c = MatMul(r, m) b = {NORM}",
    "ClipQuantRewrite": f"c = Clip(a, low, high) {QUANTISED}",
    "ReluQuantRewrite": f"c = Relu(a) {QUANTISED}",
    "LabelEncoderFusion": """i = Cast<to=7>(a)
        j = ai.onnx.ml.LabelEncoder<keys_int64s=[0], values_int64s=[1], default_int64=2>(i)
        k = ai.onnx.ml.LabelEncoder<keys_int64s=[1], values_int64s=[3], default_int64=4>(j) b = Cast<to=1>(k)""",
}
WEIGHTS = {
    "w": np.ones((2, 2, 1, 1), "f4"),
    "column": np.full((2, 1, 1), 2, "f4"),
    "m": np.ones((2, 2), "f4"),
    "v": np.ones(2, "f4"),
    **{name: np.float32(value) for name, value in {"one": 1, "scale": 0.1, "low": -99, "high": 99}.items()},
    "zero": np.uint8(0),
    **{name: np.array(value) for name, value in {"first": [0], "last": [2**63 - 1], "flat": [4, 2]}.items()},
    **{name: np.array(value) for name, value in {"same": [1, 2, 2, 2], "pads": [0, 0, 1, 1] * 2}.items()},
}
LOAD = """
import sys, onnxruntime
options = onnxruntime.SessionOptions()
options.log_severity_level = 1
options.add_session_config_entry("optimization.enable_cast_chain_elimination", "1")
for disabled in (sys.argv[1:], sys.argv[2:]):
    onnxruntime.InferenceSession("model.onnx", options, disabled_optimizers=disabled)
    print("END OF LOAD", file=sys.stderr, flush=True)
"""


@pytest.mark.parametrize("rule", RULES["Level1_RuleBasedTransformer"])
def test_each_rule_is_spelt_as_onnx_runtime_spells_it(rule):
    """A wrong name is ignored in silence, so each must be seen to switch its rule off."""
    text = f"g (float[1,2,2,2] x) => (float[] y) {{ a = Sin(x) {PATTERNS[rule]} y = Cos(b) }}"
    save_model(text, opset=11 if rule == "UnsqueezeElimination" else 21, ir=10, initializers=WEIGHTS)
    others = {*(name for rules in RULES.values() for name in rules), *TRANSFORMERS} - {rule, *RULES}
    log = subprocess.run([python_with(RECENT), "-c", LOAD, rule, *others], capture_output=True, text=True).stderr
    fired = [
        any(changed for name, changed in logged_passes(load) if name in RULES) for load in log.split("END OF LOAD")
    ]
    assert fired == [False, True, False], log[-1000:]

"""The conv's keys, its weights from files, and the float reference."""

import re
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from safetensors.numpy import save_file

from bitwatch import UserError, sweep_grid
from bitwatch.flows.jobs import job_context
from bitwatch.probes.grid.conv import ACTIVATIONS, reference_sums
from bitwatch.probes.grid.family import FAMILY, conv_of
from bitwatch.probes.grid.spec import GridSpec
from bitwatch.probes.keys import parse

from grid_support import statuses, swept
from support import cli, save_model


def conv(shape="2,9,8,6", **keys):
    [job] = FAMILY.jobs(parse(GridSpec, {"name": "n", "family": "grid", "shape": shape, **keys}), Path.cwd())
    with job_context() as context:
        return conv_of(job, context)


def values(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(ml_dtypes.bfloat16).astype("f4")


def onnx_conv(attributes="", weight=(4, 6, 3, 2), bias=", b", **saving):
    text = f"g (float[n,c,h,v] x) => (float[n,o,p,q] y) {{ [first] y = Conv {attributes} (x, w{bias}) }}"
    return save_model(text, initializers={"w": values(*weight), "b": values(weight[0])}, **saving)


def test_the_defaults():
    made = conv()
    assert made.geometry.output_shape == [2, 9, 8, 6] and made.weight.shape == (6, 6, 3, 3)
    assert made.input.min() == 0 and 0.4 < (made.input > 0).mean() < 0.6
    assert made.sha256(0) == conv().sha256(0) != conv(seed=1).sha256(0)
    assert np.array_equal(made.input, conv(out_channels=9).input)


@pytest.mark.parametrize(
    ("attributes", "weight", "bias"),
    [
        ("", (4, 6, 3, 2), ", b"),
        ("<pads = [1, 0, 2, 3], strides = [2, 3]>", (4, 6, 3, 2), ""),
        ("<group = 3, dilations = [2, 3], pads = [1, 1, 1, 1]>", (9, 2, 3, 3), ", b"),
        ("<group = 6>", (6, 1, 1, 1), ', ""'),
        ('<auto_pad = "SAME_UPPER">', (4, 6, 2, 4), ", b"),
        ('<auto_pad = "SAME_LOWER">', (4, 6, 2, 4), ", b"),
    ],
)
def test_a_conv_of_an_onnx_model_gives_what_onnx_says(attributes, weight, bias):
    model = onnx_conv(attributes, weight, bias, save_as_external_data=True, size_threshold=0)
    made = conv(weights=str(model))
    [expected] = ReferenceEvaluator(onnx.load(model)).run(None, {"x": made.input.transpose(0, 3, 1, 2)})
    np.testing.assert_allclose(reference_sums(made), expected.transpose(0, 2, 3, 1), atol=1e-4)


def test_same_padding_with_a_stride():
    model = onnx_conv('<auto_pad = "SAME_UPPER", strides = [2, 2]>', (4, 6, 3, 3))
    assert conv(weights=str(model)).geometry.padding == [1, 1, 0, 1]


def test_activations():
    x = reference_sums(conv()).astype(float)
    sigmoid = 1 / (1 + np.exp(-x))
    expected = {"relu": x.clip(0), "relu6": x.clip(0, 6), "sigmoid": sigmoid, "silu": x * sigmoid, "tanh": np.tanh(x)}
    for name, wanted in (expected | {"gelu": x / (1 + np.exp(-1.702 * x))}).items():
        np.testing.assert_allclose(ACTIVATIONS[name](x), wanted, atol=0.021 if name == "gelu" else 1e-5)


def test_a_conv_is_found_by_any_of_its_names():
    for name in ("first", "y", "w"):
        assert np.array_equal(conv(weights=str(onnx_conv()), conv=name).weight, values(4, 6, 3, 2))
    tensors = {
        "a.weight": values(4, 6, 3, 3),
        "a.bias": values(4),
        "b.weight": values(6, 1, 5, 5),
        "n.weight": values(6),
    }
    save_file({name: each.astype(ml_dtypes.bfloat16) for name, each in tensors.items()}, "net.safetensors")
    for name in ("a", "a.weight"):
        made = conv(weights="net.safetensors", conv=name, stride=2)
        assert np.array_equal(made.bias, values(4)) and made.geometry.output_shape == [2, 5, 4, 4]
    depthwise = conv(weights="net.safetensors", conv="b")
    assert (depthwise.bias, depthwise.geometry.groups, depthwise.geometry.kernel) == (None, 6, [5, 5])
    with pytest.raises(UserError, match=r"2 convs to choose from.*: a, b"):
        conv(weights="net.safetensors")


def test_stored_weights_reach_the_device_unless_they_can_only_give_zeros(pretend_clock):
    for sign, status in ((1, "identical"), (-1, "unverified")):
        save_file({"weight": sign * np.abs(values(8, 64, 3, 3))}, "net.safetensors")
        outcome = swept("T3x2", weights=Path("net.safetensors"))
        assert statuses(outcome) == {"base": status, "T3x2": status}
    assert "all zeros" in outcome.results[1].reason


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"shape": "6,16,44"}, "N,H,W,C"),
        ({"shape": [1, 0, 4, 4]}, "from 1"),
        ({"shape": [1, 2.5, 4, 4]}, "whole numbers"),
        ({"shape": "4096,4096,4096,64"}, "over the limit"),
        ({"padding": 100_000}, "over the limit"),
        ({"candidates": "base,t12x8"}, '"t12x8" is not a candidate'),
        ({"candidates": "T0x8"}, "1 to 64"),
        ({"candidates": "h0"}, "1 to 4,096"),
        ({"candidates": ","}, "at least 1"),
        ({"kernel": 13}, "more than the padded input"),
        ({"groups": 4}, "must divide"),
        ({"act_block_h": 48}, "multiple of 32"),
        ({"activation": "rellu"}, 'Did you mean "relu"'),
        ({"plan": "p100"}, "p150"),
        ({"ttnn": "new"}, "not a version"),
        ({"ttnn": "python=nowhere"}, "not a program"),
        ({"runtime": ""}, "exactly one value"),
        ({"weights": ""}, "it is empty"),
        ({"conv": "first"}, "Add weights"),
        ({"weights": "absent.onnx"}, "absent.onnx"),
        ({"weights": "model.onnx", "conv": "frist"}, 'Did you mean "first"'),
        ({"weights": "model.onnx", "shape": "1,8,8,12"}, "has weights of [4, 6, 3, 2]"),
        ({"weights": "model.onnx", "kernel": 3}, "call for [4, 6, 3, 3]"),
        ({"weights": "odd.safetensors", "conv": "whole"}, "which is int8"),
        ({"weights": "odd.safetensors", "conv": "broken"}, "NaN"),
        ({"weights": "computed.onnx"}, "computes and does not store"),
        ({"weights": "line.onnx"}, "no 2-D conv"),
    ],
)
def test_bad_input_is_refused_before_any_device_is_needed(keys, said):
    save_file({"whole": np.ones((6, 6, 1, 1), "i1"), "broken": np.full((6, 6, 1, 1), np.nan)}, "odd.safetensors")
    save_model("g (float[1,6,8,8] x) => (float[n] y) { w = Neg(x) y = Conv(x, w) }", "computed.onnx")
    onnx_conv(weight=(4, 6, 3), path="line.onnx")
    onnx_conv()
    with pytest.raises(UserError, match=re.escape(said)):
        sweep_grid(**{"shape": "2,9,8,6"} | keys)


def test_the_command_exits_2_for_it():
    done = cli("grid", "--shape", "1,8,8,32", "--candidates", "base,T12")
    assert done.returncode == 2 and '"T12" is not a candidate' in done.stderr

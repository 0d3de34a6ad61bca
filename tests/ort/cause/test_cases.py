"""Which input case a search starts from, what it may be made of, and what a workaround must cure."""

import numpy as np
import pytest
from rounding_support import UNFUSED, inputs, replacing, stack

from support import BAD, cause_of, save_model

pytestmark = pytest.mark.slow
PADS = "<int64[8] pads = {0,0,1,1,0,0,1,1}>"
POOL = "pad = Pad(low, pads) pool = MaxPool<kernel_shape=[3,3]>(pad)"
IMAGE = "float[1,2,8,8]"


def test_the_search_starts_from_the_worst_case():
    model = save_model(f"g ({IMAGE} x) => ({IMAGE} y) {PADS} {{ low = Neg(x) {POOL} y = Exp(pool) }}")
    cases = [{"x": np.full((1, 2, 8, 8), value, "f4")} for value in (-1, 0.01, 3, 0.1)]
    cause = cause_of(model, inputs=cases)
    assert (cause["nodes"], cause["cures_whole_model"]) == (["pad", "pool"], True)
    assert np.load(f"{cause['reproducer']}/inputs.npz")["low"].min() == -3


def test_no_workaround_is_given_that_leaves_another_case_failing():
    text = f"g ({IMAGE} x) => ({IMAGE} y) {PADS} {{ low = Neg(x) {POOL} y = %s(pool) }}"
    save_model(text % "Exp")
    save_model(
        text.replace("y = %s(pool)", "top = Constant<value_float=1.0>() a = Min(pool, top) y = Exp(a)"), "new.onnx"
    )
    cases = [{"x": np.full((1, 2, 8, 8), value, "f4")} for value in (3, -1.01)]
    cause = cause_of("model.onnx", candidate=f"{BAD},model=new.onnx", inputs=cases)
    assert (cause["optimizers"], cause["cures_whole_model"], cause["workaround"]) == (["Pad_Fusion"], False, None)


def test_a_workaround_counts_where_it_leaves_only_rounding():
    planted = """image = Unsqueeze(h2, axis) pad = Pad(image, pads) pool = MaxPool<kernel_shape=[1,3]>(pad)
        flat = Squeeze(pool, axis) h3 = Add(flat, product2)"""
    constants = "axis = Constant<value_ints=[1]>() pads = Constant<value_ints=[0,0,0,1,0,0,0,1]>()"
    model = stack("blocks", change=replacing("h3 = Add(h2, product2)", f"{constants} {planted}"))
    cause = cause_of(model, UNFUSED, inputs=inputs())
    assert (cause["nodes"], cause["optimizers"], cause["only_place"]) == (["pad", "pool"], ["Pad_Fusion"], True)
    assert "Pad_Fusion" in cause["workaround"] and cause["reproducer_confirmed"]


@pytest.mark.parametrize(
    ("port", "node", "old", "new"),
    [
        ("seq(float[3]) x", "ConcatFromSequence<axis=0, new_axis=1>(x)", "axis=0", "axis=1"),
        ("map(string, float) x", 'ai.onnx.ml.DictVectorizer<string_vocabulary=["p", "q"]>(x)', '"p", "q"', '"q", "p"'),
    ],
    ids=["sequence", "map"],
)
def test_a_container_reaches_the_reproducer(port, node, old, new):
    text = f"g ({port}, float[1] z) => (float[r, c] y) {{ a = {node} b = Mul(a, z) y = Sin(b) }}"
    save_model(text.replace(old, new), "new.onnx")
    cause = cause_of(save_model(text), candidate=f"{BAD},model=new.onnx")
    assert (cause["nodes"], cause["reproducer_confirmed"]) == (["a"], True)

"""Values that all agree and still are no faithful conversion, each beside its healthy twins."""

import re

import ml_dtypes
import numpy as np
import pytest
from weights.checkpoints import compare, faults, fused, renamed, transformer, weights

from support import findings

MODEL = transformer()
QUERY = "layers.1.attn.q_proj.weight"
SQUARES = [name for name, array in MODEL.items() if array.shape == (8, 8)]
LINEAR = [name for name, array in MODEL.items() if array.ndim == 2 and "embed" not in name]
BUFFERS = {"position_ids": np.arange(64)[None], "step": np.array(900), "mask": np.full((4, 4), -np.inf, "f4")}
CONVS = {f"layer{n}.conv.weight": weights(4 * n, 4, 3, 3, seed=n) for n in (1, 2, 3)}
CONVS |= {"stem.weight": weights(4, 3, 7, 7, seed=4), "layer4.conv.weight": weights(4, 4, 1, 1, seed=5)}


def filled(value, keep=()):
    return {n: a if n in keep or not a.ndim else np.full_like(a, value) for n, a in MODEL.items()}


def turned(tensors, *names, axes=None):
    return tensors | {name: tensors[name].transpose(axes) for name in names}


def respelt(tensors, pattern, replacement):
    return {re.sub(pattern, replacement, name): array for name, array in tensors.items()}


def cast(tensors, dtype="f2"):
    return {name: array.astype(dtype) if array.dtype.kind == "f" else array for name, array in tensors.items()}


BLANK = {
    "only NaN": {"w": np.full((4, 6), np.nan, "f4")},
    "beside buffers": filled(np.nan) | BUFFERS,
    "infinite": filled(np.inf) | BUFFERS,
    "only masks": {"w": BUFFERS["mask"]},
    "beside frozen embeddings": filled(np.nan, keep=["embed_tokens.weight"]),
    "beside a table of integers": {"w": np.full(6, np.nan, "f4"), "ids": np.arange(50)[::-1]},
    "empty beside buffers": {"w": np.zeros(0, "f4"), "b": np.zeros((0, 3), "f4")} | BUFFERS,
}


@pytest.mark.parametrize("how", BLANK)
def test_checkpoints_that_hold_no_numbers_are_unverified(how):
    for candidate in (BLANK[how], cast(BLANK[how]), renamed(BLANK[how], "prefix")):
        result = compare(BLANK[how], candidate)
        assert (result.status, result.exit_code) == ("unverified", 3)
        assert "proves nothing" in result.reason


def test_one_tensor_of_nan_among_sound_ones_is_told():
    model = MODEL | {QUERY: np.full((8, 8), np.nan, "f4")}
    for candidate in (model, fused(model)):
        result = compare(model, candidate)
        assert result.status == "identical"
        assert QUERY in findings(result, "not_finite")


@pytest.mark.parametrize(
    "tensors",
    [
        {"w": MODEL[QUERY], "empty": np.zeros(0, "f4"), "other_mask": np.full(3, -np.inf, "f4")} | BUFFERS,
        {"w": (MODEL[QUERY] * 40).astype("i1"), "roi": np.zeros(0, "f4")} | BUFFERS,
        {"causal": np.triu(BUFFERS["mask"], 1)},
        {"step": np.array(900)},
    ],
    ids=["masks", "quantized", "causal", "integers"],
)
def test_masks_and_integers_are_healthy(tensors):
    result = compare(tensors, tensors)
    assert (result.status, result.findings) == ("identical", [])


TINY = weights(40, 40, seed=0) * np.float32(1e-10)


@pytest.mark.parametrize(
    ("before", "dtype"),
    [
        (TINY, "f2"),
        (TINY * 100, "f2"),
        (np.append(TINY, np.float32(1)), "f2"),
        (np.append(TINY[0], np.zeros(500, "f4")), "f2"),
        (TINY[0, :2], "f2"),
        (TINY * 1e6, ml_dtypes.float8_e4m3fn),
        (TINY.astype("f8") * 1e-50, "f4"),
    ],
    ids=["all", "nearly all", "all but one", "sparse", "small", "float8", "float64"],
)
def test_a_tensor_that_underflows_is_changed(before, dtype):
    for name in ("tiny", "other"):
        result = compare({"w": MODEL[QUERY], "tiny": before}, {"w": MODEL[QUERY], name: before.astype(dtype)})
        assert faults(result) == {("changed", "tiny")}
        assert "underflow to zero when cast" in findings(result, "changed")


def test_a_scalar_a_part_or_a_tied_copy_that_underflows():
    assert faults(compare({"eps": TINY[0, 0]}, cast({"eps": TINY[0, 0]}))) == {("changed", "eps")}
    model = MODEL | {QUERY: TINY[:8, :8]}
    assert faults(compare(model, cast(fused(model)))) == {("changed", QUERY)}
    once = {"wte.weight": TINY}
    assert faults(compare(once, once | cast({"lm_head.weight": TINY}))) == {("changed", "lm_head.weight")}


def test_dead_channels_zeros_and_a_type_with_the_range_are_no_underflow():
    dead = np.concatenate([TINY[:36], weights(4, 40, seed=1)])
    tensors = {"dead": dead, "zeros": np.zeros(9, "f4")}
    assert compare(tensors, cast(tensors)).status == "close"
    assert compare({"w": TINY}, cast({"w": TINY}, ml_dtypes.bfloat16)).status == "close"


@pytest.mark.parametrize("layers", [1, 2, 3])
@pytest.mark.parametrize("others", [False, True], ids=["alone", "all but one"])
def test_one_square_matrix_that_is_transposed_unlike_its_like(layers, others):
    model, name = transformer(layers), "layers.0.attn.q_proj.weight"
    candidate = turned(model, *(each for each in LINEAR if each in model and (each == name) != others))
    for changed in (candidate, cast(candidate), renamed(candidate, "prefix")):
        assert faults(compare(model, changed)) == {("misoriented", name)}
    assert compare(model, candidate, transposed=name).status == "identical"


@pytest.mark.parametrize("scheme", ["unchanged", "keras", "foreign"])
def test_other_layers_show_it_under_any_names_and_inside_a_fusion(scheme):
    for candidate in (turned(MODEL, QUERY), fused(turned(MODEL, QUERY))):
        result = compare(MODEL, renamed(candidate, scheme))
        assert faults(result) == {("misoriented", QUERY)}
        assert "transposed by axes [1, 0], while its like, such as layers.0" in findings(result, "misoriented")


@pytest.mark.parametrize("names", [("fc.weight", "head.weight"), ("fc1.weight", "fc2.weight"), ("a", "b")])
@pytest.mark.parametrize("rows", [4, 6])
def test_one_other_matrix_is_enough_to_show_it(names, rows):
    model = dict(zip(names, (weights(4, 4, seed=0), weights(rows, 4, seed=1)), strict=True))
    assert faults(compare(model, turned(model, names[0]))) == {("misoriented", names[0])}


@pytest.mark.parametrize("name", ["layer2.conv.weight", "stem.weight", "wide.weight"])
def test_one_conv_whose_height_and_width_change_places(name):
    model = CONVS | {"wide.weight": weights(4, 2, 1, 5, seed=9)}
    candidate = turned(model, name, axes=(0, 1, 3, 2))
    assert faults(compare(model, candidate)) == {("misoriented", name)}
    if name != "wide.weight":
        assert faults(compare(model, turned(candidate, *model, axes=(2, 3, 1, 0)))) == {("misoriented", name)}


def test_all_of_a_kind_may_be_transposed():
    symmetric = {QUERY: MODEL[QUERY] + MODEL[QUERY].T}
    model = MODEL | symmetric | {"wpe.weight": weights(8, 8, seed=200), "projection": weights(8, 8, seed=201)}
    for names in (LINEAR, SQUARES, [name for name in SQUARES if "o_proj" in name], ["layers.1.mlp.w1.weight"]):
        assert compare(model, turned(model, *names)).status == "identical"
    for axes in ((2, 3, 1, 0), (0, 2, 3, 1), (0, 1, 3, 2)):
        assert compare(CONVS, turned(CONVS, *CONVS, axes=axes)).status == "identical"


def test_an_export_transposes_only_the_weights_that_it_renames():
    model = MODEL | {"pooler.weight": weights(8, 8, seed=200)}
    exported = {f"onnx::MatMul_{n}": model[name].T for n, name in enumerate(LINEAR) if name != QUERY}
    candidate = {name: array for name, array in model.items() if name not in LINEAR or name == QUERY} | exported
    assert compare(model, candidate).status == "identical"


@pytest.mark.parametrize("scheme", ["unchanged", "prefix"])
@pytest.mark.parametrize("layers", [1, 2, 3])
@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("layers.0.attn.q_proj.weight", "layers.0.attn.q_proj.wieght"),
        ("layers.0.attn.q_proj.weight", "layers.0.attn.q_proj.weights"),
        ("layers.0.attn.q_proj.weight", "layers.0.attn.q_proj_weight"),
        ("layers.0.attn.q_proj.weight", "layers.10.attn.q_proj.weight"),
        ("layers.0.attn.q_proj.", "layers.0.atn.q_proj."),
        ("layers.0.ffn_norm.bias", "layers.0.ffn_norm.bais"),
        ("embed_tokens.weight", "embed_token.weight"),
        ("output.weight", "Output.weight"),
    ],
)
def test_one_misspelt_name(right, wrong, layers, scheme):
    model = transformer(layers)
    result = compare(model, renamed(respelt(model, re.escape(right), wrong), scheme))
    assert faults(result) == {("misnamed", name) for name in model if name.startswith(right)}
    assert wrong in findings(result, "misnamed")


def test_a_name_that_is_unlike_those_in_other_layers():
    assert faults(compare(MODEL, respelt(MODEL, QUERY, "layers.1.attn.query.weight"))) == {("misnamed", QUERY)}
    slipped = respelt(renamed(MODEL, "keras"), "block_2/attn/query/kernel", "block_2/attn/qeury/kernel")
    assert faults(compare(MODEL, slipped)) == {("misnamed", QUERY)}


@pytest.mark.parametrize("layers", [1, 3])
@pytest.mark.parametrize(
    "change",
    [("_proj", "proj"), ("bias", "biases"), ("^layers", "layer"), ("^output", "lm_head"), ("ffn_norm", "post_ln")],
    ids=str,
)
def test_names_may_change_by_a_rule_or_into_other_names(change, layers):
    model = transformer(layers)
    assert compare(model, respelt(model, *change)).status == "identical"


def test_a_small_change_of_name_may_be_stated():
    candidate = respelt(MODEL, QUERY, f"{QUERY}s")
    assert compare(MODEL, candidate, rename={QUERY: f"{QUERY}s"}).status == "identical"
    assert compare(candidate, MODEL, rename={"*.weights": "*.weight"}).status == "identical"


def test_the_last_item_of_a_sequence_may_get_another_number_or_a_name():
    model = {f"net.{n}.{leaf}": weights(4, seed=10 * n + len(leaf)) for n in (0, 1, 3) for leaf in ("weight", "bias")}
    for name in ("net.2", "head"):
        assert compare(model, respelt(model, "net.3", name)).status == "identical"


@pytest.mark.parametrize(
    ("tensors", "axes"),
    [
        ({"odd.weight": weights(4, 3, 3, 3, seed=1), "fc.weight": weights(2, 4, seed=2)}, (0, 1, 3, 2)),
        ({"odd.weight": weights(8, 8, seed=1), "embed.weight": weights(20, 8, seed=2)}, (1, 0)),
    ],
    ids=["the only conv", "the only layer"],
)
def test_a_tensor_with_no_like_that_alone_is_transposed(tensors, axes):
    turned = tensors | {"odd.weight": np.ascontiguousarray(tensors["odd.weight"].transpose(axes))}
    assert faults(compare(tensors, turned)) == {("misoriented", "odd.weight")}
    assert compare(tensors, turned, transposed="odd.*").status == "identical"


def test_height_and_width_of_unequal_size_that_change_places_in_another_layout():
    convs = {f"conv{n}.weight": weights(4, 6, 1 + 2 * (n > 1), 7, seed=n) for n in (1, 2, 3)}
    hwio = {name: np.ascontiguousarray(array.transpose(2, 3, 1, 0)) for name, array in convs.items()}
    assert compare(convs, hwio).status == "identical"
    hwio["conv2.weight"] = np.ascontiguousarray(hwio["conv2.weight"].swapaxes(0, 1))
    assert faults(compare(convs, hwio)) == {("misoriented", "conv2.weight")}


@pytest.mark.parametrize(
    ("old", "new", "status"),
    [
        ("conv1.", "conv.", "mismatch"),
        ("decoder.", "decoder..", "mismatch"),
        ("classifier.weight", "classifier.weight_typo", "mismatch"),
        ("fc.", "cf.", "mismatch"),
        ("conv1.", "conv2.", "identical"),
        ("decoder.", "lm_head.", "identical"),
    ],
)
def test_one_slip_outside_the_layers(old, new, status):
    names = ["conv1.weight", "decoder.weight", "classifier.weight", "classifier.bias", "fc.weight", "fc.bias"]
    tensors = MODEL | {name: weights(3 + at, seed=900 + at) for at, name in enumerate(names)}
    slipped = {new + name[len(old) :] if name.startswith(old) else name: array for name, array in tensors.items()}
    assert compare(tensors, slipped).status == status

"""Each way of spoiling a conversion fails, under its own name."""

import itertools
import random

import ml_dtypes
import numpy as np
import pytest
from weights.checkpoints import (
    SCHEMES,
    compare,
    faults,
    fused,
    nudged,
    renamed,
    swapped,
    transformer,
    weights,
    without,
)

from support import findings

MODEL, FRESH = transformer(), transformer(trained=False)
Q, K, V = (weights(4, 6, seed=seed) for seed in range(3))
QUERY, KEY = "layers.1.attn.q_proj.weight", "layers.1.attn.k_proj.weight"
GATE = "layers.1.mlp.w1.weight"

SPOILT = {
    "one bit": (MODEL | {QUERY: nudged(MODEL[QUERY], 13)}, {("changed", QUERY)}),
    "first element": (MODEL | {QUERY: nudged(MODEL[QUERY])}, {("changed", QUERY)}),
    "scaled": (MODEL | {QUERY: MODEL[QUERY] * 2}, {("changed", QUERY)}),
    "zeroed": (MODEL | {QUERY: np.zeros_like(MODEL[QUERY])}, {("changed", QUERY)}),
    "transposed and changed": (MODEL | {GATE: nudged(MODEL[GATE]).T}, {("changed", GATE)}),
    "dropped": (without(MODEL, QUERY), {("dropped", QUERY)}),
    "overwritten": (MODEL | {QUERY: MODEL[KEY]}, {("duplicated", QUERY)}),
    "flattened": (MODEL | {GATE: MODEL[GATE].ravel()}, {("reshaped", GATE)}),
    "reshaped, not transposed": (MODEL | {GATE: MODEL[GATE].reshape(8, 12)}, {("reshaped", GATE)}),
    "one more axis": (MODEL | {GATE: MODEL[GATE][None]}, {("reshaped", GATE)}),
    "cropped": (MODEL | {GATE: MODEL[GATE][:10]}, {("reshaped", GATE)}),
    "padded": (MODEL | {GATE: np.pad(MODEL[GATE], ((0, 4), (0, 0)))}, {("reshaped", GATE)}),
    "retyped": (MODEL | {GATE: MODEL[GATE].view("i4")}, {("retyped", GATE)}),
}


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("how", SPOILT)
def test_a_fault_is_named_however_the_tensors_are_renamed(how, scheme):
    candidate, expected = SPOILT[how]
    result = compare(MODEL, renamed(candidate, scheme))
    assert (result.status, faults(result)) == ("mismatch", expected)
    for kind, name in expected:
        assert name in findings(result, kind)
        assert name in result.cause["summary"][0]


def test_a_change_is_measured():
    candidate = renamed(MODEL | {GATE: nudged(nudged(nudged(MODEL[GATE], 5), 5), 9).T}, "keras")
    result = compare(MODEL, candidate)
    [wrong] = (each for each in result.comparisons if each.status == "mismatch")
    assert (wrong.name, wrong.differing, wrong.max_ulp, wrong.candidate_shape) == (GATE, 2, 2, [8, 12])
    assert f"{GATE} (now block_2/mlp/w1/kernel): 2 of 96 elements differ" in findings(result, "changed")
    assert "(2 ULP), after allowing for transposing" in findings(result, "changed")


def test_one_bit_anywhere_in_a_large_tensor_is_seen():
    large = weights(300, 700, seed=0)
    for at, turn, dtype in itertools.product((1, 65_535, 65_536, large.size - 2), (False, True), ("f4", "f2")):
        spoilt = nudged(large.astype(dtype), at)
        result = compare({"a": large}, {"b": spoilt.T if turn else spoilt})
        assert (faults(result), result.comparisons[0].differing) == ({("changed", "a")}, 1)


def test_signed_zeros_and_nans_are_compared_by_their_bits():
    assert compare({"w": np.array([np.nan, 1])}, {"w": np.array([np.nan, 1])}).status == "identical"
    assert faults(compare({"w": np.array([0.0, 1])}, {"w": np.array([-0.0, 1])})) == {("changed", "w")}


@pytest.mark.slow
@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(
    "names",
    [
        (QUERY, KEY),
        (QUERY, "layers.2.attn.q_proj.weight"),
        (QUERY, "layers.0.attn.v_proj.weight"),
        (QUERY, KEY, "layers.1.attn.v_proj.weight"),
        (GATE, "layers.1.mlp.w3.weight"),
        (GATE, "layers.1.mlp.w2.weight"),
        ("layers.0.ffn_norm.weight", "layers.0.ffn_norm.bias"),
    ],
    ids=["roles", "layers", "both", "three", "numbered roles", "shapes", "leaves"],
)
def test_swaps_are_named_however_the_tensors_are_renamed(names, scheme):
    assert faults(compare(MODEL, renamed(swapped(MODEL, *names), scheme))) == {("swapped", name) for name in names}


@pytest.mark.slow
@pytest.mark.parametrize("scheme", SCHEMES)
def test_no_swap_within_the_layers_passes(scheme):
    generator = random.Random(scheme)
    for _ in range(12):
        model = transformer(generator.choice((2, 3)))
        model |= {name: FRESH[name] for name in model if generator.random() < 0.3 and model[name].ndim == 1}
        one = generator.choice([name for name in model if model[name].ndim and "layers" in name])
        peers = [name for name in model if model[name].shape == model[one].shape and (model[name] != model[one]).any()]
        candidate = swapped(model, one, other := generator.choice(peers))
        result = compare(model, renamed(fused(candidate) if generator.random() < 0.5 else candidate, scheme))
        assert "swapped" in result.details["counts"], (one, other)


@pytest.mark.parametrize("scheme", ["prefix", "keras", "hub"])
def test_the_same_swap_in_every_layer_is_seen_by_its_words(scheme):
    candidate = MODEL
    for layer in range(3):
        candidate = swapped(candidate, f"layers.{layer}.attn.q_proj.weight", f"layers.{layer}.attn.k_proj.weight")
    assert compare(MODEL, renamed(candidate, scheme)).details["counts"]["swapped"] == 6


def test_the_same_swap_in_every_layer_under_foreign_names_is_at_least_flagged():
    candidate = MODEL
    for layer, leaf in itertools.product(range(3), ("weight", "bias")):
        candidate = swapped(candidate, f"layers.{layer}.attn.q_proj.{leaf}", f"layers.{layer}.attn.k_proj.{leaf}")
    candidate = renamed(candidate, "foreign")
    assert [QUERY, "h.2.elm.gain"] in compare(MODEL, candidate).details["unconfirmed"]
    assert compare(MODEL, candidate, rename={"layers.0.attn.q_proj.weight": "h.0.ash.gain"}).status == "mismatch"


@pytest.mark.parametrize("scheme", SCHEMES)
def test_whole_layers_that_change_places(scheme):
    names = {name: name.replace("layers.0", "layers.2") for name in MODEL if "layers.0" in name}
    candidate = MODEL | {a: MODEL[b] for pair in names.items() for a, b in itertools.permutations(pair)}
    expected = {("swapped", name) for pair in names.items() for name in pair if MODEL[name].ndim}
    assert faults(compare(MODEL, renamed(candidate, scheme))) == expected


@pytest.mark.parametrize("order", [sorted, list], ids=["alphabetical", "natural"])
def test_a_swap_among_serial_numbers_that_are_otherwise_in_order(order):
    def numbered(tensors):
        return {f"t{number}": tensors[name] for number, name in enumerate(order(tensors))}

    np.savez("a.npz", **(model := transformer(11)))
    assert compare("a.npz", numbered(model)).status == "identical"
    assert faults(compare("a.npz", numbered(swapped(model, QUERY, KEY)))) == {("swapped", QUERY), ("swapped", KEY)}


def test_a_swap_that_is_also_transposed_and_cast():
    candidate = {name: array.T.astype("f2") for name, array in swapped(MODEL, QUERY, KEY).items()}
    assert faults(compare(MODEL, renamed(candidate, "keras"))) == {("swapped", QUERY), ("swapped", KEY)}


def test_a_name_that_now_holds_another_tensor():
    result = compare({"first": Q, "dense": K}, {"first": K, "spare": Q})
    assert result.status == "mismatch"
    assert "first holds the values of dense" in findings(result, "swapped")


@pytest.mark.parametrize("whole", ["qkv", "in_proj"])
def test_parts_that_are_fused_in_the_wrong_order(whole):
    result = compare(MODEL, fused(MODEL, whole, order="kqv"))
    assert result.details["counts"]["swapped"] == 12
    assert f"are in layers.0.attn.{whole}.bias[0:8], and belong in layers.0.attn.{whole}.bias[8:16]" in findings(
        result, "swapped"
    )
    assert compare(fused(MODEL, whole, order="kqv"), MODEL).details["counts"]["swapped"] == 12
    assert compare(MODEL, fused(MODEL, "kqv", order="kqv")).status == "identical"


def test_experts_that_are_stacked_in_alphabetical_order():
    experts = {f"experts.{number}.weight": weights(3, 4, seed=number) for number in range(11)}
    result = compare(experts, {"experts.weight": np.stack([experts[name] for name in sorted(experts)])})
    assert faults(result) == {("swapped", f"experts.{number}.weight") for number in range(2, 11)}


@pytest.mark.parametrize("role", "qkv")
def test_a_fault_in_one_part_names_that_part(role):
    name = f"layers.1.attn.{role}_proj.weight"
    assert faults(compare(MODEL, fused(MODEL | {name: nudged(MODEL[name], 9)}))) == {("changed", name)}
    assert faults(compare(MODEL, fused(MODEL | {name: MODEL[name.replace("1", "0")]}))) == {("duplicated", name)}
    start = 8 * "qkv".index(role)
    lost = f"layers.1.attn.qkv.weight[{start}:{start + 8}]"
    assert faults(compare(fused(MODEL), without(MODEL, name))) == {("dropped", lost)}


def test_a_part_that_is_zeroed_or_overwritten_where_no_other_layer_shows_its_place():
    whole = {"qkv": np.concatenate([Q, K, V])}
    assert faults(compare({"q": Q, "k": K, "v": V}, {"qkv": np.concatenate([Q, 0 * K + 0, V])})) == {("changed", "k")}
    assert faults(compare(whole, {"q": Q, "k": Q, "v": V})) == {("duplicated", "qkv[4:8]")}


def test_a_part_cannot_be_used_twice():
    assert compare({"q": Q, "k": K}, {"all": np.concatenate([Q, K, K])}).status == "mismatch"
    assert compare({"q": Q, "k": K}, {"all": np.concatenate([Q, K]), "k": K}).status == "mismatch"


@pytest.mark.parametrize("scheme", ["unchanged", "prefix", "keras"])
@pytest.mark.parametrize("name", ["layers.1.attn.k_proj.bias", "layers.1.ffn_norm.num_batches_tracked"])
def test_one_of_many_equal_tensors_cannot_go_missing_or_appear(name, scheme):
    fewer = without(FRESH, name)
    assert faults(compare(FRESH, renamed(fewer, scheme))) == {("dropped", name)}
    assert faults(compare(fewer, renamed(FRESH, scheme))) == {("added", SCHEMES[scheme](name))}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_tensor_that_is_zeroed_among_zeros(scheme):
    name = "layers.1.attn.k_proj.bias"
    result = compare(FRESH | {name: MODEL[name]}, renamed(FRESH, scheme))
    assert faults(result) == {("changed", name)}
    assert "now all zeros" in findings(result, "changed")


def test_zeros_do_not_stand_in_for_other_zeros_that_were_lost():
    zeros = np.zeros(4, "f4")
    assert faults(compare({"a.bias": Q[:, 0], "b.bias": zeros}, {"a.bias": zeros})) == {
        ("changed", "a.bias"),
        ("dropped", "b.bias"),
    }
    assert compare({"a.bias": zeros, "b.bias": zeros}, {"c.weight": np.zeros((2, 4), "f4")}).status == "mismatch"


@pytest.mark.parametrize("scheme", ["unchanged", "prefix", "partial prefix", "keras"])
def test_ones_and_zeros_that_change_places(scheme):
    names = "layers.1.ffn_norm.weight", "layers.1.ffn_norm.bias"
    assert faults(compare(FRESH, renamed(swapped(FRESH, *names), scheme))) == {("swapped", name) for name in names}


@pytest.mark.parametrize(
    ("name", "original"), [("copy", QUERY), ("embed_copy.weight", "embed_tokens.weight"), ("head.weight", QUERY)]
)
def test_a_second_copy_is_a_duplicate(name, original):
    result = compare(MODEL, MODEL | {name: MODEL[original]})
    assert faults(result) == {("duplicated", name)}
    assert f"is a second copy of {original}" in findings(result, "duplicated")


def test_a_head_of_its_own_cannot_become_tied():
    assert faults(compare(MODEL, MODEL | {"output.weight": MODEL["embed_tokens.weight"]})) == {
        ("duplicated", "output.weight")
    }
    assert faults(compare(MODEL, without(MODEL, "output.weight"))) == {("dropped", "output.weight")}


def test_a_name_that_is_tied_to_another_tensor_than_before():
    result = compare({"a": Q, "aa": Q, "c": K}, {"x": Q, "y": K, "z": K}, tied=["*"])
    assert result.status == "mismatch"


def test_an_unrelated_tensor_is_no_change_of_the_one_that_was_lost():
    result = compare(MODEL, without(MODEL, QUERY) | {"adapter.weight": weights(8, 8, seed=500)})
    assert faults(result) == {("dropped", QUERY), ("added", "adapter.weight")}


@pytest.mark.parametrize(
    ("before", "after", "words"),
    [
        (np.array([1, 1e5], "f4"), np.array([1, np.inf], "f2"), "1 of 2 elements overflow"),
        (np.array([1, 1e5], "f4"), np.array([1, 65504], "f2"), "in being NaN or infinite"),
        (np.array([1, 500], "f4"), np.array([1, np.nan], ml_dtypes.float8_e4m3fn), "1 of 2 elements overflow"),
        (np.array([1, np.inf], "f4"), np.array([1, np.nan], ml_dtypes.float8_e4m3fn), "1 of 2 elements overflow"),
        (Q, nudged(Q.astype("f2")), "(1 ULP), after allowing for a cast from float32 to float16"),
        (Q, (Q.view("u4") >> 16).astype("u2").view(ml_dtypes.bfloat16), "(1 ULP)"),
        (Q, Q.astype("f2").astype("f4"), "24 of 24 elements differ"),
        (Q.astype("f2"), Q, "24 of 24 elements differ"),
        (Q, Q.astype("i1"), "24 of 24 elements differ"),
        (np.array([1, 2**40]), np.array([1, 0], "i4"), "1 of 2 elements differ"),
        (np.array([1, -1]), np.array([1, 255], "u1"), "1 of 2 elements differ"),
        (np.array([1, 257]), np.array([1, 256], ml_dtypes.bfloat16), "1 of 2 elements differ"),
        (np.array([0, 2], "i4"), np.array([False, True]), "1 of 2 elements differ"),
    ],
)
def test_what_no_faithful_cast_gives_is_a_change(before, after, words):
    result = compare({"w": before}, {"w": after})
    assert faults(result) == {("changed", "w")}
    assert words in findings(result, "changed")


@pytest.mark.parametrize(
    ("before", "dtype"),
    [(Q.astype("f2"), ml_dtypes.bfloat16), (np.arange(5, dtype="i1"), "u1"), (np.zeros(3, "f4"), "i4"), (Q, "f2")],
)
def test_the_same_bytes_as_another_type(before, dtype):
    assert faults(compare({"w": before}, {"w": before.view(dtype)})) == {("retyped", "w")}


def test_each_new_fault_has_a_new_mark():
    spoilt = [MODEL | {QUERY: nudged(MODEL[QUERY], at)} for at in (1, 2)]
    spoilt += [without(MODEL, QUERY), without(MODEL, KEY), MODEL | {"extra": Q}, MODEL | {"extra": K}]
    marks = [mark for candidate in spoilt for mark in compare(MODEL, candidate).marks]
    assert len(set(marks)) == len(marks) == len(spoilt)
    assert compare(MODEL, spoilt[0]).marks == marks[:1]

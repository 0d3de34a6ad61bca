"""What names can and cannot show: arbitrary ones, serial ones, stated ones, and those of constant tensors."""

import itertools
import random
import string

import numpy as np
import pytest
from weights.checkpoints import SCHEMES, compare, faults, fused, renamed, swapped, transformer, weights, without

from support import findings

FRESH = transformer(2, trained=False)
FLAT = {f"w{n}": weights(4, 4, seed=n) for n in range(8)}
Q, K, V = (weights(4, 6, seed=seed) for seed in range(3))
ARBITRARY = {
    "random": lambda number, leaf, rng: "".join(rng.choices(string.ascii_lowercase + string.digits, k=8)),
    "serial": lambda number, leaf, rng: f"t{number}",
    "serial layers": lambda number, leaf, rng: f"layer_{number}",
    "serial with leaves": lambda number, leaf, rng: f"p{number}.{leaf}",
}


def mlp(layers, prefix="layers"):
    shapes = {"weight": (4, 4), "bias": (4,)}
    return {f"{prefix}.{n}.{leaf}": weights(*shape, seed=n) for n in range(layers) for leaf, shape in shapes.items()}


@pytest.mark.slow
@pytest.mark.parametrize("style", ARBITRARY)
@pytest.mark.parametrize("model", [transformer(2), FRESH, mlp(4)], ids=["trained", "fresh", "mlp"])
def test_arbitrary_names_invent_no_swap(model, style):
    for rng in map(random.Random, range(5)):
        names = rng.sample(list(model), len(model))
        candidate = {ARBITRARY[style](n, name.split(".")[-1], rng): model[name] for n, name in enumerate(names)}
        for result in (compare(model, candidate), compare(candidate, model)):
            assert (result.status, faults(result)) == ("identical", set())
            assert result.details["unconfirmed"]


def test_serial_numbers_count_only_where_they_are_mostly_in_order():
    def numbered(order):
        return {f"t{n}": FLAT[f"w{old}"] for n, old in enumerate(order)}

    for order in ("76543210", "30617254"):
        result = compare(FLAT, numbered(order))
        assert (result.status, len(result.details["unconfirmed"])) == ("identical", 8)
    assert faults(compare(FLAT, numbered("01534267"))) == {("swapped", "w2"), ("swapped", "w5")}


@pytest.mark.parametrize("prefix", ["model.layers", "blocks", "h", "zone"])
@pytest.mark.parametrize("layers", [2, 4])
def test_two_layers_that_change_places_under_any_word(layers, prefix):
    candidate = mlp(layers, prefix)
    for leaf in ("weight", "bias"):
        candidate = swapped(candidate, f"{prefix}.0.{leaf}", f"{prefix}.1.{leaf}")
    assert faults(compare(mlp(layers), candidate)) == {("swapped", name) for name in mlp(2)}


@pytest.mark.parametrize("model", [transformer(1), transformer(2), mlp(3)], ids=["one layer", "two layers", "mlp"])
def test_a_swap_among_serial_numbers_in_the_order_of_the_model(model):
    """safetensors sorts its names, so the order in which the model made them is in neither file."""
    numbered = {f"t{n}": array for n, array in enumerate(model.values())}
    assert compare(model, numbered).status == "identical"
    matrices = [name for name, array in numbered.items() if array.ndim == 2]
    pairs = [pair for pair in itertools.combinations(matrices, 2) if len({numbered[n].shape for n in pair}) == 1]
    inner = [pair for pair in pairs if numbered[pair[0]].shape[0] != 20]
    for pair in random.Random(0).sample(inner, min(len(inner), 6)):
        assert compare(model, swapped(numbered, *pair)).details["counts"]["swapped"] == 2, pair


def test_abbreviated_words_show_a_swap():
    baseline = {"no_memory_embedding": Q, "no_memory_positional_encoding": K}
    assert compare(baseline, {"no_mem_embed": Q, "no_mem_pos_enc": K}).status == "identical"
    assert faults(compare(baseline, {"no_mem_embed": K, "no_mem_pos_enc": Q})) == {("swapped", n) for n in baseline}


@pytest.mark.parametrize("names", [("big.0", "big.1"), ("big.part1", "big.part2"), ("big.a", "big.b"), ("p0", "p1")])
@pytest.mark.parametrize("rows", [4, 3])
def test_parts_that_are_counted_must_be_in_order(names, rows):
    whole = {"big.weight": np.concatenate([Q, K])}
    parts = dict(zip(names, np.split(whole["big.weight"], [rows]), strict=True))
    for result in (compare(whole, parts), compare(parts, whole)):
        assert (result.status, result.details["unconfirmed"]) == ("identical", [])
    for result in (compare(whole, swapped(parts, *names)), compare(swapped(parts, *names), whole)):
        assert result.details["counts"] == {"swapped": 2}


def test_parts_whose_names_give_no_order_are_unconfirmed():
    whole, parts = {"big": np.concatenate([Q, K])}, {"left": K, "right": Q}
    assert compare(whole, parts).details["unconfirmed"] == [["big[0:4]", "right"], ["big[4:8]", "left"]]
    assert compare(whole, parts, rename={"big[0]": "right", "big[1]": "left"}).details["unconfirmed"] == []
    assert compare(whole, parts, rename={"big[0]": "left"}).status == "mismatch"


@pytest.mark.parametrize("scheme", ["unchanged", "keras"])
@pytest.mark.parametrize(
    "rule", [("layers.0.attn.q_proj.weight", "nothing"), ("layers.*.attn.q_proj.weight", "nothing.*.weight")]
)
def test_a_rename_that_did_not_happen(rule, scheme):
    model = transformer(1)
    for candidate in (model, fused(model)):
        result = compare(model, renamed(candidate, scheme), rename=dict([rule]))
        assert faults(result) == {("swapped", "layers.0.attn.q_proj.weight")}
        assert "but rename says that they belong in nothing" in findings(result, "swapped")


def test_a_rename_of_a_module_allows_fusing_within_it():
    candidate = {name.replace("layers", "blocks"): array for name, array in fused(FRESH).items()}
    assert compare(FRESH, candidate, rename={"layers.*": "blocks.*"}).status == "identical"
    assert compare(candidate, FRESH, rename={"blocks.*": "layers.*"}).status == "identical"
    assert compare(FRESH, candidate, rename={"layers.*": "stages.*"}).status == "mismatch"


def test_a_tie_does_not_excuse_a_rename_that_did_not_happen():
    result = compare({"wte.weight": Q, "lm_head.weight": Q}, {"wte.weight": Q}, rename={"lm_head.weight": "output"})
    assert faults(result) == {("dropped", "lm_head.weight")}


@pytest.mark.parametrize("scheme", ["unchanged", "prefix", "keras"])
@pytest.mark.parametrize(
    ("lost", "new"),
    [
        ("layers.0.attn.q_proj.bias", "layers.1.mlp.extra.bias"),
        ("layers.0.attn.q_proj.bias", "layers.1.ffn_norm.bias_copy"),
        ("layers.0.attn.q_proj.bias", "layers.2.attn.q_proj.bias"),
        ("layers.0.ffn_norm.weight", "extra.scale"),
    ],
)
def test_a_lost_constant_is_not_made_good_by_another(lost, new, scheme):
    result = compare(FRESH, renamed(without(FRESH, lost) | {new: FRESH[lost]}, scheme))
    assert faults(result) == {("dropped", lost), ("added", SCHEMES[scheme](new))}


def test_a_lost_constant_fails_where_the_names_cannot_tell_which_it_was():
    """Either of a layer's two fresh norms could have become `post_attention_layernorm`."""
    lost = "layers.0.ffn_norm.weight"
    result = compare(FRESH, renamed(without(FRESH, lost) | {"extra.scale": FRESH[lost]}, "hub"))
    assert faults(result) in [
        {("dropped", f"layers.0.{norm}.weight"), ("added", "extra.scale")} for norm in ("attention_norm", "ffn_norm")
    ]


def test_a_fresh_norm_may_be_renamed_alone_but_not_replaced():
    def with_module(name):
        return {old.replace("ffn_norm", name): array for old, array in model.items()}

    model = transformer(1, trained=False)
    assert compare(model, with_module("ln_after")).status == "identical"
    assert {kind for kind, _ in faults(compare(model, with_module("adapter")))} == {"dropped", "added"}


def test_a_constant_among_arbitrary_names_is_unconfirmed():
    zeros = np.zeros(4, "f4")
    result = compare({"a.weight": Q, "a.bias": zeros}, {"fox": Q, "owl": zeros})
    assert (result.status, result.details["unconfirmed"]) == ("identical", [["a.bias", "owl"]])
    assert compare({"a.weight": Q, "a.bias": zeros}, {"a.weight": Q, "owl": zeros}).status == "mismatch"

"""Conversions that keep every value, and what is said of each."""

import hashlib
import itertools

import ml_dtypes
import numpy as np
import pytest
from weights.checkpoints import (
    SCHEMES,
    compare,
    faults,
    fused,
    kinds,
    renamed,
    transformer,
    weights,
    without,
)

from support import findings

Q, K, V = (weights(4, 6, seed=seed) for seed in range(3))


def test_the_same_tensors_need_no_finding():
    result = compare(transformer(), transformer())
    assert (result.status, result.findings, result.marks, result.cause) == ("identical", [], [], {})
    assert sum(each.elements for each in result.comparisons) == sum(each.size for each in transformer().values())


@pytest.mark.slow
@pytest.mark.parametrize("trained", [True, False], ids=["trained", "fresh"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_mixture_of_changes_passes_in_both_directions(scheme, trained):
    for layers, fuse, turn in itertools.product((1, 2), (False, True), (False, True)):
        baseline = transformer(layers, trained)
        candidate = renamed(fused(baseline) if fuse else baseline, scheme)
        candidate = {name: array.T if turn else array for name, array in candidate.items()}
        halved = {name: array.astype("f2") if array.ndim else array for name, array in candidate.items()}
        expected = {"renamed": scheme != "unchanged", "fused": fuse, "transposed": turn, "cast": True}
        forth, back = compare(baseline, halved), compare(candidate, baseline)
        assert (forth.status, back.status) == ("close", "identical"), faults(forth) | faults(back)
        assert kinds(forth) == {kind for kind, present in expected.items() if present}
        assert kinds(forth) <= {finding.kind for finding in forth.findings}
        assert ("split" in kinds(back)) == fuse


@pytest.mark.parametrize("scheme", ["prefix", "partial prefix", "keras"])
def test_equal_tensors_are_paired_as_their_names_say(scheme):
    baseline = transformer(trained=False)
    baseline["layers.0.ffn_norm.weight"] = weights(8, seed=99)
    entries = compare(baseline, renamed(baseline, scheme)).details["tensors"]
    assert {e["baseline"][0]: e["candidate"][0] for e in entries} == {name: SCHEMES[scheme](name) for name in baseline}


@pytest.mark.parametrize("axes", list(itertools.permutations(range(4)))[1:], ids=str)
def test_any_order_of_axes_is_found_and_told(axes):
    kernel = weights(5, 3, 3, 3, seed=0)
    result = compare({"conv": kernel}, {"kernel": kernel.transpose(axes)})
    assert result.status == "identical"
    assert f"by axes {list(axes)}: conv" in findings(result, "transposed")
    assert ("a loader cannot tell" in findings(result, "transposed")) == (axes[0] == 0)


@pytest.mark.parametrize(
    ("whole", "kind", "axis"),
    [
        (np.concatenate([Q, K, V]), "fused", 0),
        (np.concatenate([Q, K, V], axis=1), "fused", 1),
        (np.concatenate([Q, K, V]).T, "fused", 1),
        (np.stack([Q, K, V]), "stacked", 0),
        (np.stack([Q, K, V], axis=2), "stacked", 2),
        (np.stack([Q.T, K.T, V.T], axis=1), "stacked", 1),
    ],
)
def test_joined_on_any_axis(whole, kind, axis):
    parts = {"query": Q, "key": K, "value": V}
    forth, back = compare(parts, {"all": whole}), compare({"all": whole}, parts)
    assert (forth.status, back.status) == ("identical", "identical")
    assert f"all is {kind} along axis {axis} from query, key, value, in that order" in findings(forth, kind)
    assert f"all is split along axis {axis} into query, key, value, in that order" in findings(back, "split")


def test_parts_of_unequal_size_rows_and_scalars():
    wide, rows = weights(9, 6, seed=5), {f"point.{n}.weight": weights(1, 7, seed=n) for n in range(12)}
    scalars = {f"gain.{n}": np.array(n + 0.5, "f4") for n in range(3)}
    candidate = {
        "qkv": np.concatenate([wide, K, V]),
        "points.weight": np.concatenate(list(rows.values())),
        "gains": np.stack(list(scalars.values())),
    }
    result = compare({"q": wide, "k": K, "v": V} | rows | scalars, candidate)
    assert (result.status, result.details["counts"]) == ("identical", {"stacked": 2, "fused": 1})


def test_a_part_may_keep_the_name_of_its_whole():
    whole, parts = {"w": np.concatenate([Q, K])}, {"w": Q, "w_rest": K}
    assert (kinds(compare(whole, parts)), kinds(compare(parts, whole))) == ({"split"}, {"fused"})


def test_experts_that_are_fused_and_then_stacked():
    experts = {
        f"experts.{n}.{role}": weights(4, 6, seed=2 * n + len(role)) + len(role)
        for n in range(3)
        for role in ("gate", "up")
    }
    whole = np.stack([np.concatenate([experts[f"experts.{n}.gate"], experts[f"experts.{n}.up"]]) for n in range(3)])
    assert "along axis 0 and then axis 1" in findings(compare(experts, {"experts.gate_up": whole}), "stacked")
    assert {kind for kind, _ in faults(compare(experts, {"experts.gate_up": whole[::-1]}))} == {"swapped"}
    assert {kind for kind, _ in faults(compare(experts, {"experts.up_gate": whole}))} == {"swapped"}


def test_layers_that_are_stacked_for_a_scan():
    baseline = transformer(2, trained=False)
    candidate = {name: array for name, array in baseline.items() if "layers" not in name}
    for name in (name for name in baseline if "layers.0" in name):
        candidate[name.replace(".0", "")] = np.stack([baseline[name], baseline[name.replace(".0", ".1")]])
    result = compare(baseline, candidate)
    assert (result.status, kinds(result)) == ("identical", {"stacked"})


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (["net.0", "net.2", "net.4"], ["net.0", "net.1", "net.2"]),
        (["net.0", "net.1", "net.2"], ["net.1", "net.2", "net.3"]),
        (["mlp.layers.0", "mlp.layers.1", "mlp.layers.2"], ["mlp.proj_in", "mlp.layers.0", "mlp.proj_out"]),
        (["layer1.0", "layer1.1", "layer2.0"], ["blocks.0", "blocks.1", "blocks.2"]),
    ],
)
def test_layers_that_are_numbered_afresh_are_no_swap(old, new):
    def model(names):
        leaves = {"weight": (4, 4), "bias": (4,)}
        return {
            f"{name}.{leaf}": weights(*shape, seed=n) for n, name in enumerate(names) for leaf, shape in leaves.items()
        }

    result = compare(model(old), model(new))
    assert (result.status, kinds(result)) == ("identical", {"renamed"})


@pytest.mark.parametrize("seed", range(6))
def test_serial_numbers_in_no_order_pass_with_a_warning(seed):
    baseline = transformer(1 + seed % 3, trained=seed < 3)
    numbers = np.random.default_rng(seed).permutation(len(baseline))
    result = compare(
        baseline, {f"onnx::MatMul_{n}": array for n, array in zip(numbers, baseline.values(), strict=True)}
    )
    assert result.status == "identical"
    assert "a swap could go unseen" in findings(result, "unconfirmed")
    assert "layers.0.attn.q_proj.weight" in dict(result.details["unconfirmed"])


@pytest.mark.parametrize("layers", [1, 2, 3])
def test_an_exporter_may_take_each_layer_in_an_order_of_its_own(layers):
    baseline = {name: array for name, array in transformer(layers).items() if array.ndim == 2}
    traced = sorted(baseline, key=lambda name: name.replace("q_proj", "a").replace("o_proj", "x").replace("w2", "w4"))
    assert (
        compare(baseline, {f"onnx::MatMul_{n}": baseline[name].T for n, name in enumerate(traced)}).status
        == "identical"
    )


@pytest.mark.parametrize("digits", [8, 32])
def test_names_that_are_hashes_say_nothing(digits):
    baseline = transformer(12)
    hashed = {hashlib.sha256(name.encode()).hexdigest()[:digits]: array for name, array in baseline.items()}
    assert (compare(baseline, hashed).status, compare(hashed, baseline).status) == ("identical", "identical")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("f4", "f2"),
        ("f4", ml_dtypes.bfloat16),
        ("f4", ml_dtypes.float8_e4m3fn),
        ("f8", "f4"),
        ("f8", "f2"),
        ("f2", "f4"),
        ("f2", ml_dtypes.bfloat16),
        (ml_dtypes.bfloat16, "f2"),
        (ml_dtypes.float8_e5m2, ml_dtypes.bfloat16),
    ],
)
def test_a_cast_is_close_and_measured(old, new):
    before = np.append(weights(500, seed=0), [np.nan, 0, -0.0]).astype(old)
    after = before.astype("f8").astype(new)
    for name in ("w", "other"):
        result = compare({"w": before}, {name: after})
        [comparison] = result.comparisons
        errors = np.abs(after.astype("f8") - before.astype("f8"))[:500]
        assert (result.status, comparison.differing) == ("close", np.count_nonzero(errors))
        assert comparison.max_abs_error == pytest.approx(errors.max())
        assert f"from {np.dtype(old).name} to {np.dtype(new).name}: w" in findings(result, "cast")


def test_float64_may_be_rounded_at_once_or_through_float32():
    edge = np.array([1 + 2**-11 + 2**-30, 3.0])
    once, twice = edge.astype("f2"), edge.astype("f4").astype("f2")
    assert once[0] != twice[0]
    assert [compare({"a": edge}, {"b": each}).status for each in (once, twice)] == ["close", "close"]


def test_values_that_a_cast_turns_into_zero_are_counted():
    tiny = np.array([1e-9, 1e-10, 0, 1], "f4")
    assert "made 2 of them zero" in findings(compare({"w": tiny}, {"w": tiny.astype("f2")}), "cast")


@pytest.mark.parametrize("dtype", ["i4", "u1", "f2"])
def test_integers_may_take_any_type_that_keeps_them(dtype):
    result = compare({"ids": np.arange(200)}, {"ids": np.arange(200).astype(dtype)})
    assert result.status == "close"
    assert "Every value is kept" in findings(result, "cast")


@pytest.mark.parametrize(
    ("kept", "spare"),
    [
        ("model.embed_tokens.weight", ["lm_head.weight"]),
        ("lm_head.weight", ["transformer.wte.weight"]),
        ("tok_embeddings.weight", ["output.weight"]),
        ("bert.embeddings.word_embeddings.weight", ["cls.predictions.decoder.weight"]),
        ("shared.weight", ["encoder.embed_tokens.weight", "decoder.embed_tokens.weight", "lm_head.weight"]),
    ],
)
def test_tied_weights_may_be_stored_once_or_in_full(kept, spare):
    once = {kept: Q, "other": K}
    for result in (compare(once, once | dict.fromkeys(spare, Q)), compare(once | dict.fromkeys(spare, Q), once)):
        assert (result.status, result.details["counts"]["tied"]) == ("identical", len(spare))
        assert f"{spare[0]} is tied to {kept}" in findings(result, "tied")


def test_a_tied_head_may_be_transposed_and_cast():
    result = compare({"wte.weight": Q}, {"embed": Q.astype("f2"), "onnx::MatMul_7": Q.T.astype("f2")})
    assert (result.status, kinds(result)) == ("close", {"renamed", "cast", "tied"})


def test_ties_that_names_do_not_show_can_be_stated():
    once, twice = {"left": Q}, {"left": Q, "right": Q}
    assert (faults(compare(once, twice)), faults(compare(twice, once))) == (
        {("duplicated", "right")},
        {("dropped", "right")},
    )
    assert [compare(*sides, tied=["right"]).status for sides in ((once, twice), (twice, once))] == ["identical"] * 2
    assert faults(compare(once, {"left": Q, "right": K}, tied=["right"])) == {("added", "right")}


def test_an_order_that_is_meant_can_be_stated():
    up, reversed_up = {"up.0.w": Q, "up.1.w": K}, {"blocks.1.w": Q, "blocks.0.w": K}
    rules = {"up.0.*": "blocks.1.*", "up.1.*": "blocks.0.*"}
    assert (compare(up, reversed_up).status, compare(up, reversed_up, rename=rules).status) == ("mismatch", "identical")
    assert compare(up, {"blocks.0.w": Q, "blocks.1.w": K}, rename=rules).status == "mismatch"

    parts, whole = {"q": Q, "k": K, "v": V}, {"in": np.concatenate([Q, V, K])}
    assert compare(parts, whole).status == "mismatch"
    assert compare(parts, whole, rename={"v": "in[1]", "k": "in[2]"}).status == "identical"
    assert compare(whole, parts, rename={"in[1]": "v", "in[2]": "k"}).status == "identical"


def test_ignored_tensors_are_told_and_so_is_a_pattern_that_matches_nothing():
    baseline = transformer(1)
    candidate = without(baseline, "layers.0.ffn_norm.num_batches_tracked") | {"x[0]": Q}
    result = compare(baseline, candidate, ignore=["*.num_batches_tracked", "x[0]", "optimiser.*"], rename={"a": "b"})
    assert result.status == "identical"
    assert result.details["ignored"]["candidate"] == ["layers.0.attention_norm.num_batches_tracked", "x[0]"]
    assert findings(result, "unused_pattern") == (
        'The ignore pattern "optimiser.*" matches no tensor. The rename pattern "a" matches no tensor.'
    )


@pytest.mark.parametrize(
    ("tensors", "ignore"),
    [({}, []), ({"w": Q}, ["*"]), ({"w": np.zeros((0, 3), "f4")}, [])],
    ids=["none", "all", "empty"],
)
def test_nothing_compared_is_no_pass(tensors, ignore):
    assert compare(tensors, tensors, ignore=ignore).status == "unverified"

"""Which second copies are tied weights, and what a tie must not excuse."""

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from weights.checkpoints import compare, faults, nudged, weights, without

from support import findings

TABLE, OTHER = weights(20, 8, seed=0), weights(20, 8, seed=1)
ONCE = {"embed.weight": TABLE, "fc.weight": weights(8, 8, seed=2)}
TWICE = ONCE | {"lm_head.weight": TABLE}


@pytest.mark.parametrize(
    ("kept", "copy"),
    [
        ("prompt_encoder.no_mask_embed.weight", "mask_decoder.no_mask_embed.weight"),
        ("embeddings.token_type_embeddings.weight", "classifier.weight"),
        ("embeddings.token_type_embeddings.weight", "lm_head.weight"),
        ("embeddings.position_embeddings.weight", "lm_head.weight"),
        ("patch_embed.proj.weight", "head.weight"),
        ("encoder.embed.weight", "pos_embed.weight"),
        ("encoder.weight", "decoder.weight"),
        ("embed.weight", "out_copy"),
        ("embed.weight", "extra_head.weight"),
        ("embed.weight", "head.weight_copy"),
        ("embed.weight", "decoder.embed.weight"),
        ("embed.weight", "attn.o_proj.weight"),
        ("head.weight", "embed.weight"),
    ],
)
def test_only_token_embeddings_and_a_head_are_tied_by_name(kept, copy):
    once = {kept: TABLE, "other": OTHER}
    assert faults(compare(once, once | {copy: TABLE})) == {("duplicated", copy)}
    assert faults(compare(once | {copy: TABLE}, once)) == {("dropped", copy)}


@pytest.mark.parametrize("head", ["head.weight", "classifier.weight"])
def test_a_model_that_has_a_head_gets_no_tied_one(head):
    own = {head: weights(5, 8, seed=3)}
    assert faults(compare(ONCE | own, TWICE | own)) == {("duplicated", "lm_head.weight")}


@pytest.mark.parametrize("dtype", ["f2", ml_dtypes.float8_e5m2])
def test_a_tied_copy_of_another_type_is_measured(dtype):
    result = compare(ONCE, ONCE | {"lm_head.weight": TABLE.astype(dtype)})
    assert (result.status, result.details["counts"]) == ("close", {"same": 2, "tied": 1, "cast": 1})
    [head] = (each for each in result.comparisons if each.name == "lm_head.weight")
    assert head.max_abs_error == pytest.approx(np.abs(TABLE.astype(dtype).astype("f4") - TABLE).max())


@pytest.mark.parametrize("tied", [[], ["lm_head.*"]])
def test_a_tied_copy_that_overflows_is_changed(tied):
    large, half = TABLE.copy(), TABLE.astype("f2")
    large[0, 0], half[0, 0] = 1e6, np.inf
    result = compare({"embed.weight": large}, {"embed.weight": large, "lm_head.weight": half}, tied=tied)
    assert faults(result) == {("changed", "lm_head.weight")}
    assert "1 of 160 elements overflow" in findings(result, "changed")


def test_a_fault_beside_a_tie_is_told_as_what_it_is():
    def ported(embeddings, head):
        return {"tok_embeddings.weight": embeddings, "ff.weight": ONCE["fc.weight"], "output.weight": head}

    assert faults(compare(TWICE, ported(TABLE, nudged(TABLE)))) == {("changed", "lm_head.weight")}
    assert faults(compare(TWICE, ported(nudged(TABLE), TABLE))) == {("changed", "embed.weight")}
    assert faults(compare(ONCE | {"lm_head.weight": OTHER}, ported(TABLE, TABLE))) == {("duplicated", "lm_head.weight")}
    assert faults(compare(TWICE, ONCE | {"embed.weight": nudged(TABLE)})) == {("changed", "embed.weight")}


@pytest.mark.parametrize("fill", [OTHER, np.zeros_like(OTHER)], ids=["trained", "zeros"])
def test_a_tie_in_the_file_hides_no_lost_tensor(fill):
    def sharing(tensors, spare):
        safetensors.numpy.save_file(tensors, "shared.safetensors", {spare: "l.0.weight"})
        return "shared.safetensors"

    model = {"l.0.weight": TABLE, "l.1.weight": fill}
    assert compare(model, sharing(model, "l.2.weight")).details["counts"] == {"same": 2, "tied": 1}
    for spare in ("l.1.weight", "l.2.weight"):
        result = compare(model, sharing(without(model, "l.1.weight"), spare))
        assert [name for _, name in faults(result)] == ["l.1.weight"]

from pathlib import Path

import numpy as np
import pytest

from bitwatch import UserError
from bitwatch.probes.family import Context
from bitwatch.probes.files.location import Location
from bitwatch.probes.keys import parse
from bitwatch.probes.ort.feeds import prepare_feeds
from bitwatch.probes.ort.model import Hints, Source, open_model
from bitwatch.probes.ort.spec import OrtSpec

from support import PARTS, RECENT, cli, findings, one_cell, save_model, strict_json


def generated(inputs, body="", initializers=None, hints=None, other=None, **settings):
    """The feeds as the baseline's child reads them, by name, or with `other`, those of both sides."""
    models = []
    for number, ports in enumerate((inputs, other or inputs)):
        path = save_model(f"g ({ports}) => (float y) {{ {body} }}", f"{number}.onnx", initializers=initializers)
        models.append(open_model(Source(Location(str(path.absolute())), hints or Hints()), Context(Path(), None)))
    keys = {"name": "p", "family": "ort", "model": "", "baseline": "latest", "candidates": ["latest"], "variants": 0}
    spec = parse(OrtSpec, keys | settings)
    feeds = prepare_feeds(*models, None, spec, Path())

    left, right = (dict(zip(feeds.names, map(dict, side), strict=True)) for side in (feeds.baseline, feeds.candidate))
    return (left, right) if other else left


def shapes(feed):
    return {name: array.shape for name, array in feed.items()}


def test_token_ids_stay_inside_their_tables():
    ports = "int64[b,s] input_ids, int64[b,s] token_type_ids, int32[b,s] attention_mask, int64[b,s] position_ids"
    body = (
        "c = Cast <to = 6> (input_ids) q = DequantizeLinear(words) e = Gather(q, c) t = Gather(types, token_type_ids)"
    )
    tables = {"words": np.ones((13, 2), np.int8), "types": np.ones((2, 2), np.float32)}
    feed = generated(ports, body, tables, dims={"b": 2, "s": 300})[None]
    assert set(feed["input_ids"].flat) == set(range(13))
    assert set(feed["token_type_ids"].flat) == {0, 1}
    assert feed["attention_mask"].dtype == np.int32
    assert (feed["attention_mask"] == 1).all()
    assert (feed["position_ids"] == np.arange(300)).all()


def test_codes_with_an_offset_for_each_codebook():
    constants = {"offsets": np.arange(4).reshape(4, 1) * 10, "table": np.ones((40, 2), np.float32)}
    body = "shifted = Add(codes, offsets) e = Gather(table, shifted)"
    feed = generated("int64[b,codebooks,t] codes", body, constants, Hints(num_codebooks=4), dims={"t": 99})[None]
    assert feed["codes"].shape == (1, 4, 99)
    assert set(feed["codes"].flat) == set(range(10))


@pytest.mark.parametrize(("past", "total"), [("past", "total"), ("s", "s"), ("?", "?"), ("p", '"p + 1"')])
def test_a_cache_is_fed_empty_and_filled_whatever_its_axes_are_called(past, total):
    ports = f"int64[b,s] input_ids, int64[b,{total}] attention_mask, int64[b,s] position_ids, "
    feeds = generated(ports + f'float16[b,2,{past},16] "past_key_values.0.key", bool[1] use_cache_branch')
    assert list(feeds) == ["empty cache", "filled cache"]
    empty, filled = feeds.values()
    assert list(shapes(empty).values()) == [(1, 8), (1, 8), (1, 8), (1, 2, 0, 16), (1,)]
    assert list(shapes(filled).values()) == [(1, 1), (1, 9), (1, 1), (1, 2, 8, 16), (1,)]
    assert filled["position_ids"].tolist() == [[8]]
    assert filled["past_key_values.0.key"].any()
    assert (empty["use_cache_branch"][0], filled["use_cache_branch"][0]) == (False, True)


def test_users_set_a_caches_dimensions_but_cannot_shorten_its_mask():
    ports = "float[b,s,4] inputs_embeds, int64[b,total] attention_mask, float[b,heads,past,d] past_key_0"
    hints = Hints(num_kv_heads=3, head_dim=5)
    feeds = generated(ports, hints=hints, dims={"past": 20, "s": 4}, kv_cache="filled")
    assert [list(shapes(feed).values()) for feed in feeds.values()] == [[(1, 4, 4), (1, 24), (1, 3, 20, 5)]]
    with pytest.raises(UserError, match="length of the mask"):
        generated(ports, dims={"total": 8})
    with pytest.raises(UserError, match="length of the mask"):
        generated(ports, shapes={"inputs_embeds": [1, 1, 4], "attention_mask": [1, 1]})
    assert generated(ports, shapes={"attention_mask": [1, 9]}, kv_cache="filled")["filled cache"]["past_key_0"].any()


def test_a_cache_that_only_one_side_takes_stays_empty():
    left, right = generated("int64[b,s] input_ids", other="int64[b,s] input_ids, float[b,2,past,4] past_key_0")
    assert list(left) == list(right) == ["empty cache"]


def test_a_merged_decoder_against_one_with_past_gets_only_a_filled_cache():
    with_past = "int64[b,s] input_ids, float[b,2,past,4] past_key_0"
    left, right = generated(with_past, other=f"{with_past}, bool[1] use_cache_branch")
    assert list(left) == list(right) == ["filled cache"] and right["filled cache"]["use_cache_branch"].all()


def test_a_symbolic_head_size_comes_from_the_projection_after_attention():
    body = "a = com.microsoft.GroupQueryAttention <num_heads = 4, kv_num_heads = 2> (q, k, v, keys) y = MatMul(a, w)"
    feed = generated("float[b,s,64] q, float[b,h,p,d] keys", body, {"w": np.ones((64, 3), np.float32)})["filled cache"]
    assert feed["keys"].shape == (1, 2, 8, 16)


@pytest.mark.parametrize(
    ("ports", "wanted"),
    [
        ("float[batch_size,80,encoder_sequence_length] input_features", [(1, 80, 3000)]),
        ("float[unk_1,unk_2,unk_3,3] image", [(1, 224, 224, 3)]),
        ("float[N,H,W,C] image", [(1, 224, 224, 3)]),
        ("float[N,C,H,W] image", [(1, 3, 224, 224)]),
        ("float[batch,4,height,width] sample, float[steps] timestep", [(1, 4, 32, 32), (1,)]),
        ("float[a_1,80,a_2] audio_signal, int64[length_dynamic_axes_1] length", [(1, 80, 8), (1,)]),
    ],
)
def test_the_shapes_that_exporters_leave_open(ports, wanted):
    assert list(shapes(generated(ports)[None]).values()) == wanted


def test_an_encoders_mask_and_cache_do_not_grow():
    ports = "int64[b,d] input_ids, int64[b,e] encoder_attention_mask, float[b,e,4] encoder_hidden_states, "
    ports += 'float[b,2,p,4] "past_key_values.0.decoder.key", float[b,2,e,4] "past_key_values.0.encoder.key"'
    empty = generated(ports, dims={"e": 5})["empty cache"]
    assert list(shapes(empty).values()) == [(1, 8), (1, 5), (1, 5, 4), (1, 2, 0, 4), (1, 2, 5, 4)]


def test_sizes_come_from_weights_and_from_what_the_input_is():
    ports = (
        "float[n,c,h,w] image, float[b,t,k] x, float[b,samples] input_values, float[b,t2,3] past_values, bool[?] flags"
    )
    weights = {"kernel": np.ones((4, 5, 3, 3), np.float32), "w": np.ones((12, 2), np.float32)}
    feed = generated(ports, "a = Conv(image, kernel) m = MatMul(x, w)", weights, Hints(sample_rate=24000))[None]
    assert list(shapes(feed).values()) == [(1, 5, 32, 32), (1, 8, 12), (1, 24000), (1, 8, 3), (8,)]


def test_seeds_ranges_and_shapes():
    ports = "float[n] x, int8[n] k, uint8[?,?] pixels"
    settings = {"ranges": {"x": [2, 3], "k": [-1, 1]}, "shapes": {"x": [500], "pixels": [40, 50]}}
    feed, again, other = (generated(ports, seed=seed, **settings)[None] for seed in (0, 0, 1))
    assert 2 <= feed["x"].min() < feed["x"].max() <= 3
    assert (feed["k"].shape, set(feed["k"])) == ((500,), {-1, 0, 1})
    assert (feed["pixels"].min(), feed["pixels"].max()) == (0, 255)
    assert (feed["x"] == again["x"]).all()
    assert (feed["x"] != other["x"]).any()


def test_another_export_gets_the_same_values():
    left, right = generated("float[b,n] x, int64[2] ids", other="float16[3,n] x, int32[2] ids, int64[3] position_ids")
    assert left[None]["x"].shape == (3, 8)
    assert (left[None]["x"] == right[None]["x"]).all()
    assert (list(left[None]), list(right[None])) == (["x", "ids"], ["x", "ids", "position_ids"])


@pytest.mark.parametrize(
    ("ports", "settings", "cause"),
    [
        ("float[] x", {}, "gives no shape"),
        ("float[n,n] x", {"dims": {"n": 10**6}}, "over the limit"),
        ("float[2,n] x", {"shapes": {"x": [3, 3]}}, "does not fit"),
        ("uint8[2] x", {"ranges": {"x": [0, 300]}}, "does not fit"),
        ("float16[2] x", {"ranges": {"x": [1e6, 1e7]}}, "cannot hold"),
        ("seq(seq(float[2])) x", {}, "sequence of sequence, which cannot be fed"),
        ("seq(float[2]) x", {"other": "float[2] x"}, "types that agree"),
        ("float[n,m] x", {"dims": {"n": list(range(9)), "m": list(range(8))}}, "72 cases, over the limit"),
        ("float[2] x", {"other": "float[3] x"}, "cannot get the same inputs"),
        ("float[2] x", {"other": "float[2] input"}, "same input names"),
    ],
)
def test_inputs_that_cannot_be_generated(ports, settings, cause):
    with pytest.raises(UserError, match=cause):
        generated(ports, **settings)


def test_real_attention_accepts_both_caches():
    done = cli("ort", PARTS / "llm_decoder.onnx", "--baseline", RECENT, "--candidate", RECENT, "--dim", "past=5",
               "--range", "inputs_embeds=-0.5,0.5", "--variants", 0, "--no-timing", "--json")  # fmt: skip
    [result] = strict_json(done.stdout)["results"]
    assert result["status"] == "identical"
    keys = {each["feed"]: each["shape"] for each in result["comparisons"] if each["name"] == "present.0.key"}
    assert keys == {"empty cache": [1, 2, 8, 32], "filled cache": [1, 2, 6, 32]}


def test_a_fault_with_only_one_cache_is_found():
    text = """g (float[1,s,2] x, float[1,1,past,2] past_key) => (float[1,s,2] y) {
        t = ReduceSum <keepdims = 0> (past_key) y = %s(x, t) }"""
    save_model(text % "Add"), save_model(text % "Sub", "other.onnx")
    result = one_cell("model.onnx", candidate=f"{RECENT},model=other.onnx")
    assert [(each.feed, each.status) for each in result.comparisons[:2]] == [
        ("empty cache", "identical"),
        ("filled cache", "mismatch"),
    ]
    assert result.status == "mismatch"


def test_one_cache_that_cannot_run_is_no_pass():
    save_model(
        """g (float[1,s] x, float[1,1,p,2] past_key) => (float[2] y) <int64 i = {0}> {
        y = Gather <axis = 2> (past_key, i) }"""
    )
    result = one_cell("model.onnx")
    assert result.status == "unverified"
    assert "With the empty cache" in result.reason and 'set kv_cache (--kv-cache) to "filled"' in result.reason
    assert one_cell("model.onnx", kv_cache="filled").status == "identical"


@pytest.fixture
def two_inputs():
    return save_model(
        "g (float[n,3] image, int64[n] ids) => (float[n,3] y, int64[n] z) { y = Neg(image) z = Neg(ids) }"
    )


def test_a_file_as_people_save_it(two_inputs):
    image = np.arange(6).reshape(2, 3)
    np.savez("clean.npz", image=image.astype(np.float32), ids=np.array([4, 5]))
    np.savez_compressed("real é.npz", ids=np.array([4, 5], np.int32), image=np.asfortranarray(image.astype(">f8")))
    clean, real = one_cell(two_inputs, inputs="clean.npz"), one_cell(two_inputs, inputs="real é.npz")
    assert clean.facts["inputs_sha256"] == real.facts["inputs_sha256"]
    assert [each.baseline_mean_abs for each in real.comparisons] == [2.5, 4.5]
    assert "converted from float64" in findings(real, "inputs")


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"images": np.ones((2, 3)), "ids": [1, 2]}, 'no input "images". Did you mean "image"'),
        ({"image": np.ones((2, 3))}, "lacks ids"),
        ({"image": np.ones((2, 4)), "ids": [1, 2]}, r"shape \[2, 4\], but the model takes image \(float32 \[n, 3\]\)"),
        ({"image": np.ones(3), "ids": [1]}, r"shape \[3\]"),
        ({"image": np.ones((1, 3)), "ids": [1.5]}, "cannot hold"),
        ({"image": np.ones((1, 3)), "ids": np.array([2**63], np.uint64)}, "cannot hold"),
        ({"image": np.full((1, 3), 1e99), "ids": [1]}, "cannot hold"),
    ],
)
def test_a_file_that_does_not_suit_the_model(two_inputs, arrays, cause):
    np.savez("in.npz", **arrays)
    with pytest.raises(UserError, match=f"in.npz.*{cause}"):
        one_cell(two_inputs, inputs="in.npz")


@pytest.mark.parametrize(
    "settings",
    [{"dims": {"m": 1}}, {"ranges": {"imag": [0, 1]}}, {"shapes": {"y": [1]}}, {"output_tolerance": {"w": "exact"}}],
)
def test_a_setting_that_names_nothing(two_inputs, settings):
    with pytest.raises(UserError, match="has no"):
        one_cell(two_inputs, **settings)


def test_settings_that_would_do_nothing(two_inputs):
    with pytest.raises(UserError, match="is a KV cache"):
        one_cell(two_inputs, kv_cache="filled")
    with pytest.raises(UserError, match="ignores provider_options"):
        one_cell(two_inputs, candidate={"version": RECENT, "provider_options": {"use_tf32": 0}})

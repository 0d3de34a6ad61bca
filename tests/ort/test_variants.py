"""The cases that bitwatch adds to the first: what they hold, and what they find in a re-export."""

from pathlib import Path

import numpy as np
import pytest

from bitwatch import UserError, run_suite
from bitwatch.probes.family import Context
from bitwatch.probes.files.location import Location
from bitwatch.probes.keys import parse
from bitwatch.probes.ort.feeds import prepare_feeds
from bitwatch.probes.ort.model import Source, open_model
from bitwatch.probes.ort.spec import OrtSpec
from bitwatch.probes.ort.variants import choice

from support import CASES, RECENT, cli, findings, one_cell, save_model, table, write_suite

slow = pytest.mark.slow
OTHER = f"{RECENT},model=other.onnx"
TOKENS = "int64[batch,seq] input_ids, int64[batch,seq] attention_mask"


def planned(inputs, body="", initializers=None, **settings):
    """The feeds, and their ordinary and edge cases by name."""
    path = save_model(f"g ({inputs}) => (float y) {{ {body} }}", initializers=initializers)
    model = open_model(Source(Location(str(path.absolute()))), Context(Path(), None))
    keys = {"name": "p", "family": "ort", "model": "", "baseline": "latest", "candidates": ["latest"]}
    feeds = prepare_feeds(model, model, None, parse(OrtSpec, keys | settings), Path())
    cases = [{feeds.names[at]: dict(feeds.baseline[at]) for at in feeds.added if feeds.added[at] == kind}
             for kind in ("ordinary", "edge")]  # fmt: skip
    return feeds, *cases


def failing(result):
    return {row["name"] for row in result.details["cases"] if row["status"] in ("mismatch", "crash")}


def test_tokens_come_in_batches_lengths_and_paddings():
    _, cases, _ = planned(TOKENS, "e = Gather(table, input_ids)", {"table": np.ones((50, 2), "f4")})
    shapes = {case["input_ids"].shape for case in cases.values()}
    assert shapes >= {(3, 8), (1, 1), (1, 3), (1, 67), (1, 259), (3, 19)}
    assert len({row.tobytes() for row in cases["batch 3"]["input_ids"]}) == 3
    assert cases["right padding"]["attention_mask"].tolist() == [[1] * 6 + [0] * 2]
    assert cases["left padding"]["attention_mask"].tolist() == [[0] * 4 + [1] * 15]
    assert cases["padded batch"]["attention_mask"].sum(axis=1).tolist() == [19, 15, 10]
    ids = np.concatenate([case["input_ids"].ravel() for case in cases.values()])
    assert (ids.min(), ids.max()) == (0, 49)


def test_variants_leave_the_first_case_and_the_hash_of_the_inputs_as_they_were():
    (alone, *_), (varied, ordinary, edges) = planned(TOKENS, variants=0), planned(TOKENS)
    assert (len(alone.names), alone.sha256, alone.baseline[0].entries()) == (
        1,
        varied.sha256,
        varied.baseline[0].entries(),
    )
    assert ordinary and edges and alone.key != varied.key
    assert planned(TOKENS)[0].key == varied.key != planned(TOKENS, seed=1)[0].key


def test_what_the_user_or_the_weights_fix_is_not_varied():
    weights = {"w": np.ones((6, 2), "f4")}
    _, cases, edges = planned("float[b,s,d] x", "y = MatMul(x, w)", weights, dims={"s": 5}, ranges={"x": [2, 3]})
    assert {case["x"].shape[1:] for case in cases.values()} == {(5, 6)}
    assert all(((case["x"] >= 2) & (case["x"] <= 3)).all() for case in (*cases.values(), *edges.values()))
    assert planned("float[b,s] x", dims={"s": [4, 9]})[1:] == ({}, {})


def test_a_picture_keeps_its_channels_and_stays_near_its_size():
    _, cases, _ = planned("float[n,c,h,w] pixels")
    squares = {(3, side, side) for side in (1, 3, 113, 224, 227)}
    assert {case["pixels"].shape[1:] for case in cases.values()} == {*squares, (3, 113, 115)}


def test_no_text_outgrows_the_table_of_positions_and_each_window_is_passed():
    _, cases, _ = planned(TOKENS, initializers={"position_embeddings": np.ones((40, 2), "f4")})
    assert max(case["input_ids"].shape[1] for case in cases.values()) == 40
    assert "length 609" in planned("float[b,s,4] x", "y = Attend <sliding_window = 600> (x)")[1]


def test_a_decoder_gets_caches_of_other_lengths_with_masks_to_match():
    _, cases, _ = planned(f"{TOKENS}, float[batch,2,past,4] past_key")
    assert {(case["past_key"].shape[2], case["input_ids"].shape[1]) for case in cases.values()} >= {(67, 1), (8, 3)}
    for case in cases.values():
        assert case["attention_mask"].shape[1] == case["past_key"].shape[2] + case["input_ids"].shape[1]


@pytest.mark.parametrize("rows", [4, 300])
def test_indices_of_a_scatter_cover_its_table_and_stay_inside_it(rows):
    body = 't = Tile(places, twice) y = ScatterND <reduction = "add"> (table, t, x)'
    constants = {"table": np.zeros((rows, 2), "f4"), "twice": np.int64([2, 1])}
    feeds, cases, _ = planned("int64[999,1] places, float[1998,2] x", body, constants)
    assert feeds.baseline[0]["places"].max() < rows
    assert {(case["places"].min(), case["places"].max()) for case in cases.values()} <= {(0, rows - 1), (1, rows - 1)}


def test_a_scatter_that_overwrites_never_gets_one_place_twice():
    feeds, cases, _ = planned(
        "int64[20,1] places, float[20] x", "y = ScatterND(t, places, x)", {"t": np.zeros(30, "f4")}
    )
    assert {len(set(case["places"].flat)) for case in (feeds.baseline[0], *cases.values())} == {20}


def test_an_integer_that_sets_a_size_stays_small_and_a_plain_one_does_not():
    _, cases, edges = planned("int64[2] size, int64[64] x", "n = Abs(size) z = ConstantOfShape(n)")
    assert max(abs(case["size"]).max() for case in (*cases.values(), *edges.values())) <= 7
    assert cases["integers over their range"]["x"].min() < -50
    assert {np.iinfo("i8").min, np.iinfo("i8").max} <= set(edges["extreme integers"]["x"].tolist())


def test_huge_values_stay_finite_in_half_precision():
    _, _, edges = planned("float16[b,64] x")
    assert np.isfinite(edges["values times 1,000,000"]["x"]).all()
    assert np.isnan(edges["NaN in a batch"]["x"]).any(axis=1).tolist()[-1] is False


def branching(condition, constant="float c = {40}"):
    name, value = constant.split(maxsplit=1)[1].split(" = ")
    own = f"{name} = Constant <value = {constant.split()[0]} {value}> ()"
    arms = "then_branch = a () => (float t) { t = Neg(c) }, else_branch = b () => (float e) { e = Abs(c) }"
    return f"{own} {condition} y = If(go) <{arms}>"


@pytest.mark.parametrize(
    ("inputs", "body", "taken"),
    [
        ("float[9] x", branching("m = ReduceMean(x) go = Greater(m, c)"), lambda case: case["x"].mean() > 40),
        ("int64[1] x", branching("go = Equal(x, c)", "int64 c = {42}"), lambda case: case["x"] == 42),
        (
            "float[1,s] x",
            branching("n = Size(x) go = Equal(n, c)", "int64 c = {30}"),
            lambda case: case["x"].size == 30,
        ),
        ("bool go", branching(""), lambda case: case["go"]),
    ],
)
def test_both_branches_of_an_if_are_reached(inputs, body, taken):
    feeds, cases, _ = planned(inputs, body)
    assert {bool(taken(case)) for case in (feeds.baseline[0], *cases.values())} == {True, False}
    assert feeds.findings == []


def test_a_branch_that_no_case_reaches_is_named():
    [finding] = planned("float[9] x", branching("m = ReduceSum(x) go = IsNaN(m)"))[0].findings
    assert "reach the then-branch of y" in finding.message


def test_a_key_sets_the_number_and_a_large_model_gets_fewer(monkeypatch):
    assert [len(planned(TOKENS, variants=count)[1]) for count in (2, 40)] == [2, 40]
    monkeypatch.setattr(choice, "FEWER", ((10, 4),))
    feeds, cases, _ = planned(TOKENS)
    assert list(cases) == ["batch 3", "length 67", "right padding", "length 1"]
    assert "The model is large" in feeds.findings[0].message and "4 of" in feeds.findings[0].message


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"variants": -1}, "greater than or equal to 0"),
        ({"variants": 1001}, "1000"),
        ({"edge_cases": "warn"}, "report"),
        ({"edge_cases": "fail", "generate": 2}, "no effect with generate"),
        ({"variants": 3, "baseline": "outputs=y.npz"}, "no stored outputs"),
    ],
)
def test_keys_that_cannot_work_are_refused(keys, message):
    with pytest.raises(UserError, match=message):
        one_cell("model.onnx", **keys)


def attention(path="model.onnx", mask="int64", batch="batch", masked=True, takes_mask=True, window=None, leak=False):
    """One head of self-attention, exported well or with one of the usual mistakes."""
    keep = "m = Cast <to = 1> (attention_mask) k = Unsqueeze(m, one)" if masked else "k = Identity(unit)"
    band = "w = Trilu <upper = 1> (ones, back) near = Mul(k, w)" if window else "near = Identity(k)"
    last = "mean = ReduceMean <axes = [0]> (a) y = Add(a, mean)" if leak else "y = Add(a, a)"
    ports = f"float[{batch},seq,4] x" + (f", {mask}[{batch},seq] attention_mask" if takes_mask else "")
    constants = f"int64[1] one = {{1}}, float unit = {{1}}, float big = {{1e4}}, int64 back = {{{1 - (window or 0)}}}"
    body = f"""t = Transpose <perm = [0,2,1]> (x) s = MatMul(x, t) size = Shape(s) ones = Expand(unit, size)
        {keep} {band} off = Sub(near, unit) bias = Mul(off, big) scores = Add(s, bias) p = Softmax(scores)
        a = MatMul(p, x) {last}"""
    return save_model(f"g ({ports}) => (float[{batch},seq,4] y) <{constants}> {{ {body} }}", path)


@slow
@pytest.mark.parametrize(
    ("mask", "mistake", "found_by"),
    [
        ("int64", {"masked": False}, "right padding"),
        ("float", {"masked": False}, "right padding"),
        ("int64", {"masked": False, "takes_mask": False}, "right padding"),
        ("float", {"masked": False, "takes_mask": False}, "right padding"),
        ("int64", {"batch": 1}, "batch 3"),
        ("int64", {"leak": True}, "batch 3"),
        ("int64", {"window": 32}, "length 67"),
    ],
)
def test_a_re_export_that_the_first_case_cannot_fault_fails(mask, mistake, found_by):
    model = attention(mask=mask), attention("other.onnx", mask, **mistake)
    result = one_cell(model[0], candidate=OTHER)
    assert result.exit_code == 1 and found_by in failing(result) and "inputs" not in failing(result)


@slow
def test_a_sound_re_export_passes_and_so_does_a_frozen_one_whose_size_is_set():
    attention(), attention("other.onnx", window=1000)
    result = one_cell("model.onnx", candidate=OTHER)
    assert (result.status, findings(result, "edge_case")) == ("identical", "") and result.measures["cases"] > 10
    attention("other.onnx", batch=1)
    assert "set those sizes with dims" in findings(one_cell("model.onnx", candidate=OTHER), "interface")
    assert one_cell("model.onnx", candidate=OTHER, dims={"batch": 1}).status == "identical"


@slow
@pytest.mark.parametrize(("change", "status"), [("Mul(x, m)", "identical"), ("Mul(x, counted)", "mismatch")])
def test_exports_may_differ_in_the_rows_of_left_padding_but_not_beside_them(change, status):
    """`m` is 0 only in left padding. `counted` takes all padding to be on the right."""
    text = """g (float[1,s] x, float[1,s] attention_mask) => (float[1,s] y) <int64 one = {1}, float unit = {1}> {
        n = CumSum(attention_mask, one) m = Min(n, unit) size = Shape(x) ones = Expand(unit, size)
        at = CumSum(ones, one) total = ReduceSum(attention_mask) early = LessOrEqual(at, total)
        e = Cast <to = 1> (early) gap = Sub(attention_mask, e) counted = Sub(unit, gap) y = %s }"""
    save_model(text % "Identity(x)"), save_model(text % change, "other.onnx")
    result = one_cell("model.onnx", candidate=OTHER)
    assert (result.status, failing(result)) == (status, {"left padding"} if status == "mismatch" else set())
    assert ("left padding" in findings(result, "edge_case")) == (status == "identical")


@slow
def test_the_users_own_inputs_get_variants_only_if_asked():
    attention(), attention("other.onnx", leak=True)
    own = {"x": np.random.default_rng(0).random((1, 6, 4), "f4")}
    assert one_cell("model.onnx", candidate=OTHER, inputs=own).measures == {"cases": 1, "cases_failed": 0}
    assert "batch 3" in failing(one_cell("model.onnx", candidate=OTHER, inputs=own, variants=5))


@slow
def test_a_case_that_the_baseline_refuses_or_dies_of_is_dropped_and_counted():
    save_model("g (float[b,4] x) => (float[4] y) <int64[1] four = {4}> { y = Reshape(x, four) }")
    result = one_cell("model.onnx")
    assert (result.status, result.measures["cases_dropped"]) == ("identical", 3)
    assert result.details["dropped_cases"] == ["batch 3", "batch 67", "batch 259"]
    assert "The baseline raised an error" in findings(result, "variants")

    # Three rows make the divisor 0, which kills this release.
    save_model("""g (int32[b,1] x) => (int32[b,1] y) <int32 three = {3}> {
        n = Size(x) rows = Cast <to = 6> (n) d = Sub(rows, three) y = Div(x, d) }""")
    result = one_cell("model.onnx", "1.24.4", RECENT)
    assert (result.status, result.details["dropped_cases"]) == ("identical", ["batch 3"])
    assert "batch 259" in {row["name"] for row in result.details["cases"]}


@slow
def test_a_lone_output_that_lands_near_zero_is_no_false_alarm_and_a_wrong_one_is_no_pass():
    text = "g (float[16] x) => (float[1] y) <float k = {%s}> { r = Relu(x) n = ReduceSum(r) y = Add(n, k) }"
    save_model(text % "1e-7")
    for offset, status in (("3e-7", "close"), ("3e-4", "mismatch")):
        save_model(text % offset, "other.onnx")
        statuses = {row["name"]: row["status"] for row in one_cell("model.onnx", candidate=OTHER).details["cases"]}
        assert statuses["negative values"] == status


@slow
def test_an_edge_case_is_a_finding_a_failure_or_nothing_as_the_user_chooses():
    def run(*options):
        model = CASES.with_name("ort-hidden") / "minmax_nan" / "model.onnx"
        return cli("ort", model, "--baseline", "1.19.2", "--candidate", "1.18.1", "--no-timing", *options)

    reported, failed, ignored = run(), run("--edge-cases", "fail", "--explain"), run("--edge-cases", "off")
    assert [each.returncode for each in (reported, failed, ignored)] == [0, 1, 0]
    assert "edge_case: The sides differ at n03 (Min) on unusual input: NaN" in reported.stdout
    assert "It shows in 1 of 7 nodes: n03 (Min)" in failed.stdout and "edge_case" not in ignored.stdout


@slow
def test_an_edge_case_that_asks_for_all_memory_costs_nothing():
    save_model("""g (float[1] x) => (float y) <float one = {1}> {
        a = Abs(x) b = Mul(a, a) n = Add(b, one) size = Cast <to = 7> (n) all = Expand(one, size)
        y = ReduceSum <keepdims = 0> (all) }""")
    result = one_cell("model.onnx")
    assert (result.status, findings(result, "edge_case"), findings(result, "memory")) == ("identical", "", "")


@slow
def test_random_ops_draw_alike_on_both_sides_of_every_case():
    save_model("""g (float[b,4] x) => (float[4] y) <int64[1] four = {4}> {
        r = RandomNormalLike(x) s = Add(x, r) y = Reshape(s, four) }""")
    result = one_cell("model.onnx")
    assert (result.status, findings(result, "nondeterministic"), findings(result, "edge_case")) == ("identical", "", "")


@slow
def test_accepted_outputs_cover_the_variants_so_that_a_frozen_batch_fails():
    write_suite(table("export", "ort", model="model.onnx", baseline="accepted", candidates=[RECENT]))
    statuses = []
    for mistake in ({}, {}, {"masked": False}, {"batch": 1}, {}):
        attention(**mistake)
        statuses.append(run_suite("suite.toml").results[0].status)
    assert statuses == ["unverified", "identical", "mismatch", "crash", "identical"]


@slow
def test_a_series_that_the_release_before_variants_stored_has_the_same_inputs_and_outputs():
    """These hashes are what commit 00be1ab gives, and what `outputs_changed` goes by."""
    ports = "float[b,s,4] x, int64[b,s] attention_mask"
    result = one_cell(
        save_model(f"g ({ports}) => (float[b,s,4] y, int64[b,s] z) {{ y = Neg(x) z = Neg(attention_mask) }}")
    )
    assert result.facts["inputs_sha256"] == "c49757174585fef8b30aecaf0aeee73a151720020be1d70ee87e09daaf124fb6"
    assert set(result.fingerprints.values()) == {"2a55e35cb4332b693733251b955de19af5626730d4fb25cb88623ee7d298c5ca"}
    assert "batch 3" in result.added_cases

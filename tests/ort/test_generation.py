"""Language models on real releases: what they write, and the verdict on it."""

import json
import subprocess

import numpy as np
import onnx
import pytest
from generation_support import LONG, NAN, NEWEST_SCALED, OLDEST_WIPED, SCALED, SHORT, ZOO, copy_of, generate, tampered
from zoo.faults import plant, wrong_scale, wrong_window
from zoo.models import MODELS

import bitwatch
from bitwatch.probes.cases.text import open_tokenizer
from bitwatch.probes.ort.generation import cell, judging
from bitwatch.probes.ort.generation.session import GenerationSession
from bitwatch.probes.runtimes import timing

from support import GOOD, RECENT, findings, python_with, strict_json

pytestmark = pytest.mark.slow

# It feeds the whole text again for each token, so it shares neither a cache nor any code with the loop under test.
WITHOUT_A_CACHE = """
import json, sys
import numpy as np, onnxruntime as ort
zoo, prompt, count = sys.argv[1], json.loads(sys.argv[2]), 12
def llama(name):
    session = ort.InferenceSession(f"{zoo}/tiny-llama-{name}/model.onnx")
    caches = {each.name: each.shape for each in session.get_inputs() if "past" in each.name}
    empty = {name: np.zeros((1, shape[1], 0, shape[3]), np.float32) for name, shape in caches.items()}
    def logits(new):
        ids = np.array([prompt + new])
        given = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": np.arange(ids.size)[None]}
        return session.run(["logits"], given | empty)[0][0, -1].astype(float)
    return logits
def t5():
    encoder, decoder = (ort.InferenceSession(f"{zoo}/tiny-t5-float32/{way}coder_model.onnx") for way in ("en", "de"))
    ids = np.array([prompt])
    [hidden] = encoder.run(None, {"input_ids": ids, "attention_mask": np.ones_like(ids)})
    given = {"encoder_hidden_states": hidden, "encoder_attention_mask": np.ones_like(ids)}
    return lambda new: decoder.run(["logits"], given | {"input_ids": np.array([[0, *new]])})[0][0, -1]
def greedy(logits):
    new = []
    while len(new) < count:
        new.append(int(logits(new).argmax()))
    return new
sound, faulty = llama("float32"), llama("faulty")
tokens = greedy(sound)
p, q = (np.exp([side(tokens[:at]) for at in range(count)]) for side in (sound, faulty))
p, q = p / p.sum(1, keepdims=True), q / q.sum(1, keepdims=True)
kl, same = (p * np.log(p / q)).sum(1), p.argmax(1) == q.argmax(1)
print(json.dumps({"sound": tokens, "faulty": greedy(faulty), "t5": greedy(t5()), "kl": list(kl), "top1": same.mean()}))
"""


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    folder = tmp_path_factory.mktemp("zoo")
    for name in ("tiny-llama-float32", "tiny-t5-float32"):
        (folder / name).symlink_to(ZOO / name)

    def enough_to_change_the_text(graph):
        return [wrong_scale(graph) for _ in range(4)]

    path, _ = plant(enough_to_change_the_text, MODELS["tiny-llama-float32"], folder / "tiny-llama-faulty")
    command = [python_with(RECENT), "-c", WITHOUT_A_CACHE, folder, json.dumps(LONG)]
    return json.loads(subprocess.run(command, check=True, capture_output=True).stdout) | {"model": path}


def without_tokenizer(name, **config):
    """Its texts are then its ids."""
    folder = copy_of(name, **config)
    (folder / "tokenizer.json").unlink()
    return folder


def ids_in(text):
    return [int(each) for each in text.split()]


def test_texts_and_measures_are_those_of_a_loop_with_no_cache(expected):
    result = generate("tiny-llama-float32", candidate=f"{RECENT},model={expected['model']}", ids=[LONG])
    [pair], decode = result.details["texts"], open_tokenizer(ZOO / "tiny-llama-float32" / "tokenizer.json").decode
    assert [pair[key] for key in ("prompt", "baseline", "candidate")] == [
        decode(ids) for ids in (LONG, expected["sound"], expected["faulty"])
    ]
    assert pair["parts_at"] == np.not_equal(expected["sound"], expected["faulty"]).argmax() > 0
    kl = expected["kl"]
    assert result.measures == pytest.approx(
        {"kl_mean": np.mean(kl), "kl_p99": np.quantile(kl, 0.99), "kl_max": max(kl), "top1_agreement": expected["top1"]}
        | {"texts_changed": 1, "cases": 1, "cases_failed": 1},
        rel=1e-2,
    )
    assert (result.status, result.details["dataset"]["cases"]) == ("mismatch", 1)


@pytest.mark.parametrize("has_past", [True, False])
def test_an_encoder_decoder_writes_what_its_first_decoder_would(expected, has_past):
    folder = without_tokenizer("tiny-t5-float32")
    if not has_past:
        (folder / "decoder_with_past_model.onnx").unlink()
    result = generate(folder, ids=[LONG])
    assert (result.status, result.cell) == ("identical", RECENT)
    assert ids_in(result.details["texts"][0]["candidate"]) == expected["t5"]


def test_a_text_stops_at_its_end_token_and_the_cache_is_read_all_the_same(expected):
    folder = without_tokenizer("tiny-llama-float32", eos_token_id=[383, expected["sound"][0]])
    candidate = tampered("tiny-llama-float32", "logits", len(LONG) + 1, SCALED)
    result = generate(folder, candidate=candidate, ids=[LONG], tokenizer=None)
    assert (result.status, result.measures["kl_max"], result.measures["texts_changed"]) == ("mismatch", 0, 0)
    assert "first differ at step 2" in result.reason


def test_forced_tokens_come_before_the_text_and_are_no_part_of_it(expected):
    folder = without_tokenizer("tiny-t5-float32", forced_decoder_ids=[[1, None], [2, expected["t5"][1]]])
    result = generate(folder, ids=[LONG], generate=10)
    assert ids_in(result.details["texts"][0]["baseline"]) == expected["t5"][2:]


@pytest.mark.parametrize(
    ("name", "cases"),
    [("tiny-genai-int4", 4), ("tiny-t5-merged-int8", 4), ("tiny-whisper-float32", 1), ("tiny-whisper-merged-int8", 1)],
)
def test_healthy_upgrades_pass_with_no_inputs(name, cases):
    result = generate(name, GOOD)
    assert (result.status, result.measures["cases"], len(result.details["texts"])) == ("close", cases, cases)
    assert "dataset" not in result.details or result.details["dataset"] is None


def test_magnified_rounding_passes_unless_the_user_set_a_tolerance():
    result = generate("tiny-llama-float16", GOOD, generate=24)
    assert (result.status, result.measures["cases_failed"]) == ("close", 0)
    assert "only by rounding" in findings(result, "rounding")
    strict = generate("tiny-llama-float16", GOOD, generate=24, tolerance={"atol": 1e-5})
    assert (strict.status, findings(strict, "rounding")) == ("mismatch", "")


def test_a_wrong_scale_in_a_merged_decoder_fails_with_its_layer():
    path, layer = plant(wrong_scale, MODELS["tiny-t5-merged-int8"])
    result = generate("tiny-t5-merged-int8", GOOD, f"{RECENT},model={path}", ids=[SHORT])
    assert (result.status, layer.rstrip("/") in result.reason) == ("mismatch", True), result.reason


def test_a_wrong_window_fails_only_the_prompts_that_outgrow_it():
    path, layer = plant(wrong_window, MODELS["tiny-genai-int4"])
    prompts = [SHORT, LONG[:7], LONG[:8]]
    result = generate("tiny-genai-int4", GOOD, f"{RECENT},model={path}", ids=prompts, explain=True)
    assert [row["status"] for row in result.details["cases"]] == ["mismatch", "mismatch", "close"]
    assert f"{layer}attn/GroupQueryAttention" in result.cause["nodes"]


@pytest.mark.parametrize(
    ("output", "change"), [("logits", SCALED), ("present.1.value", NEWEST_SCALED), ("present.0.key", OLDEST_WIPED)]
)
def test_a_fault_at_one_step_of_one_prompt_is_not_taken_for_rounding(output, change):
    candidate = tampered("tiny-llama-float16", output, len(SHORT) + 5, change)
    result = generate("tiny-llama-float16", GOOD, candidate, ids=[LONG, SHORT])
    assert (result.status, result.measures["cases_failed"]) == ("mismatch", 1)
    assert "step 6 fails too" in result.reason and f'where "{output}" differs' in result.reason


def test_a_fault_that_a_fresh_process_does_not_repeat_stands(monkeypatch):
    """As from a kernel that keeps something between calls. Here, only the candidate's loop gets the faulty file."""
    faulty = tampered("tiny-llama-int8", "present.0.value", len(SHORT) + 5, NEWEST_SCALED).split("=")[1].split(",")[0]
    ask = GenerationSession.ask

    def with_other_file(self, doing, action, /, **arguments):
        swapped = {"model": faulty} if action == "load" and self.role == "candidate" else {}
        return ask(self, doing, action, **arguments | swapped)

    monkeypatch.setattr(GenerationSession, "ask", with_other_file)
    result = generate("tiny-llama-int8", ids=[SHORT], explain=True)
    assert (result.status, "does not repeat its step 6" in result.reason) == ("mismatch", True)
    assert result.cause["summary"] == [cell.NO_SINGLE_CALL]


@pytest.mark.parametrize("limits", [{}, {"max_kl": 100, "min_top1": 0}], ids=["default", "limits"])
def test_nan_logits_never_pass(limits):
    broken = tampered("tiny-llama-int8", "logits", len(SHORT) + 5, NAN)
    one_side = generate("tiny-llama-int8", candidate=broken, ids=[SHORT, LONG], **limits)
    both = generate("tiny-llama-int8", broken, broken, ids=[SHORT, LONG], **limits)
    assert (one_side.status, both.status) == ("mismatch", "unverified")
    assert strict_json(one_side.model_dump_json())["measures"]["top1_agreement"] < 1


def test_an_error_at_a_late_step_is_a_crash_whose_node_is_found():
    out_of_range = "flag = Cast <to = 7> (now) at = Mul(flag, length) y = Gather(x, at)"
    candidate = tampered("tiny-llama-float32", "logits", len(SHORT) + 5, out_of_range)
    result = generate("tiny-llama-float32", candidate=candidate, ids=[LONG, SHORT], explain=True)
    assert [row["status"] for row in result.details["cases"]] == ["crash", "identical"]
    assert "step 6: The candidate raised an error" in result.reason
    assert "/tampered/y" in result.cause["nodes"]


def test_limits_hold_a_quantised_model_against_its_float_one():
    def check(**limits):
        return generate("tiny-llama-float32", candidate=f"{RECENT},model={ZOO / 'tiny-genai-int4'}", **limits)

    free = check()
    assert (free.status, "max_kl" in findings(free, "quantised")) == ("mismatch", True)
    kl, top1 = free.measures["kl_mean"], free.measures["top1_agreement"]
    passed = check(max_kl=1.01 * kl, min_top1=top1)
    assert (passed.status, passed.measures["texts_changed"] > 0, passed.exit_code) == ("close", True, 0)
    for limits, words in (({"max_kl": 0.99 * kl}, "over max_kl"), ({"min_top1": top1 + 0.01}, "under min_top1")):
        failed = check(**limits)
        assert (failed.status, words in failed.reason, failed.measures["cases_failed"] > 0) == ("mismatch", True, True)


def test_many_sound_prompts_hide_no_broken_one_from_the_limits(monkeypatch):
    monkeypatch.setattr(judging, "PROMPTS_AT_ONCE", 7)
    candidate = tampered("tiny-llama-float32", "logits", len(SHORT), "y = Neg(x)")
    result = generate("tiny-llama-float32", candidate=candidate, ids=[LONG] * 29 + [SHORT], generate=2, max_kl=0.5)
    assert result.measures["kl_mean"] < 0.5
    assert (result.status, result.measures["cases"], result.measures["cases_failed"]) == ("mismatch", 30, 1)


def test_a_loose_min_top1_hides_no_prompt_that_misses_every_token():
    path = copy_of("tiny-llama-float32") / "model.onnx"
    model = onnx.load(path)
    next(node for node in model.graph.node if "logits" in node.output).output[0] = "own"
    text = """g () => () { at = Constant<value_ints=[1]>() shape = Shape(attention_mask) total = Gather(shape, at)
        most = Constant<value_ints=[15]>() short = Less(total, most) other = Neg(own)
        logits = Where(short, other, own) }"""
    model.graph.node.extend(onnx.parser.parse_graph(text).node)
    onnx.save(model, path)
    result = generate(
        "tiny-llama-float32", candidate=f"{RECENT},model={path}", ids=[LONG] * 9 + [SHORT], generate=8, min_top1=0.85
    )
    assert result.measures["top1_agreement"] > 0.85
    assert (result.status, result.measures["cases_failed"]) == ("mismatch", 1)


def test_limits_cover_the_step_that_reads_the_cache_after_a_text_of_one_token():
    candidate = tampered("tiny-llama-float32", "logits", len(SHORT) + 1, "y = Neg(x)")
    result = generate("tiny-llama-float32", candidate=candidate, ids=[SHORT], generate=1, max_kl=0.01)
    assert result.status == "mismatch"
    assert "an export that ignores it would pass" in findings(result, "inputs")


def test_the_baseline_generates_once_a_job(monkeypatch):
    roles, run = [], cell.run_generator
    monkeypatch.setattr(cell, "run_generator", lambda side, *rest: roles.append(side.setup.role) or run(side, *rest))
    outcome = bitwatch.compare_ort(ZOO / "tiny-llama-float32", GOOD, [GOOD, RECENT], generate=2, timing=False)
    assert [result.status for result in outcome.results] == ["identical", "close"]
    assert roles == ["baseline", "candidate", "candidate"]


def test_a_slow_first_token_alone_breaks_max_slowdown(monkeypatch):
    monkeypatch.setattr(timing, "PAIR_SECONDS", 0)
    monkeypatch.setattr(timing, "WARM_UP_SECONDS", 0)
    monkeypatch.setattr(timing, "MOST_CALLS_A_ROUND", 3)
    busy = """flag = Cast <to = 7> (now) scale = Mul(flag, length) large = Mul(scale, length) size = Add(large, one)
        pair = Abs(column) shape = Mul(pair, size) square = ConstantOfShape(shape) product = MatMul(square, square)
        sum = ReduceSum <keepdims = 0> (product) y = Add(x, sum)"""
    candidate = tampered("tiny-llama-float32", "logits", len(LONG) * 2, busy)
    result = generate("tiny-llama-float32", candidate=candidate, ids=[LONG * 2], timing=True, max_slowdown=5)
    figures = result.timings
    assert (result.status, result.too_slow, result.exit_code) == ("identical", True, 1)
    assert figures["ttft_ms"] > 5 * figures["baseline_ttft_ms"]
    assert 5 * figures["tokens_per_s"] > figures["baseline_tokens_per_s"]
    assert "time to first token" in findings(result, "slowdown")
    assert "/tampered/product" in findings(result, "slower_ops")

"""What generation makes of its prompts and files, and the arithmetic of its scores. No runtime starts."""

import json
import math
from pathlib import Path

import numpy as np
import onnx
import pytest
from generation_support import LONG, ZOO, copy_of

from bitwatch import UserError
from bitwatch.probes.family import Context, Job
from bitwatch.probes.keys import parse
from bitwatch.probes.ort.generation.plan import GenerationPlanner
from bitwatch.probes.ort.generation.scores import errors_along, is_near_tie, score
from bitwatch.probes.ort.spec import OrtSpec

from support import RECENT

LLAMA, T5 = ZOO / "tiny-llama-float32", ZOO / "tiny-t5-float32"
TURN = "{{ bos_token }}{% for each in messages %}<{{ each.role }}>{{ each.content }}{% endfor %}"


def planned(model, **keys):
    keys = {"name": "p", "family": "ort", "model": str(model), "baseline": RECENT, "candidates": [RECENT]} | keys
    job = Job(parse(OrtSpec, {"generate": 8} | keys), "cpu", (RECENT,), Path.cwd())
    [(_, plan)] = GenerationPlanner(job, Context(Path.cwd(), None, strict=True)).plan()
    return plan


def written(text, name="prompts.txt"):
    Path(name).write_text(text)
    return name


def saved(**arrays):
    np.savez("case.npz", **arrays)
    return "case.npz"


def without(folder, *names):
    for name in names:
        (folder / name).unlink()
    return folder


def edited(change):
    path = copy_of(LLAMA.name) / "model.onnx"
    model = onnx.load(path)
    change(model.graph)
    onnx.save(model, path)
    return path


def fix_cache(graph):
    graph.input[-1].type.tensor_type.shape.dim[2].dim_value = 64


def add_input(graph):
    graph.input.append(onnx.helper.make_tensor_value_info("steering", onnx.TensorProto.FLOAT, [1, 8]))


def with_file(name, text, model=LLAMA):
    folder = copy_of(model.name)
    (folder / name).write_text(text)
    return folder


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (lambda: (ZOO / "tiny-bert-float32", {}), "is for decoders.*If it is an encoder, remove generate"),
        (lambda: (ZOO / "tiny-resnet-float32", {}), "is for decoders"),
        (lambda: (T5 / "encoder_model.onnx", {}), "is for decoders"),
        (lambda: (T5 / "decoder_model.onnx", {}), "from an encoder. Name the folder"),
        (lambda: (T5 / "decoder_with_past_model.onnx", {}), "from an encoder. Name the folder"),
        (lambda: (without(copy_of(T5.name), "decoder_model.onnx"), {}), "cannot tell which"),
        (lambda: (without(copy_of(T5.name), "config.json", "generation_config.json"), {}), "first token is not known"),
        (lambda: (LLAMA, {"inputs": saved(input_ids=[LONG]), "generate": 237}), "20 tokens.*the 256.*Lower.* to 236"),
        (lambda: (ZOO / "tiny-genai-int4", {"generate": 256}), "longer than the 256"),
        (lambda: (ZOO / "tiny-whisper-float32", {"generate": 5000}), "the decoder's start.*Lower generate"),
        (lambda: (without(copy_of(LLAMA.name), "tokenizer.json"), {"inputs": written("Hi")}), "no tokenizer.json"),
        (lambda: (LLAMA, {"generate": None, "max_kl": 0}), "max_kl is for generated tokens"),
        (lambda: (LLAMA, {"generate": None, "min_top1": 0.9}), "min_top1 is for generated tokens"),
        (lambda: (LLAMA, {"generate": None, "chat_template": True}), "chat_template is for generated tokens"),
        (lambda: (LLAMA, {"kv_cache": "filled"}), "kv_cache has no effect"),
        (lambda: (LLAMA, {"baseline": "accepted"}), "ONNX Runtime on both sides"),
        (lambda: (LLAMA, {"baseline": f"{RECENT},model={T5}"}), "only one side's model has an encoder"),
        (lambda: (LLAMA, {"chat_template": True}), "no chat_template.jinja"),
        (lambda: (with_file("chat_template.jinja", "{% if"), {"chat_template": True}), "chat template in .* fails"),
        (lambda: (with_file("chat_template.jinja", "{{ ''.__class__.__mro__ }}"), {"chat_template": True}), "unsafe"),
        (lambda: (with_file("generation_config.json", "{"), {}), "generation_config.json is not valid JSON"),
        (lambda: (copy_of(LLAMA.name, eos_token_id="</s>"), {}), '"eos_token_id".*must be a token id'),
        (lambda: (copy_of(T5.name, forced_decoder_ids=[3]), {}), "must list"),
        (lambda: (LLAMA, {"inputs": saved(input_ids=[[1, 384]])}), "token id 384"),
        (lambda: (LLAMA, {"inputs": saved(tokens=[[1]], other=[1])}), 'no "input_ids"'),
        (lambda: (LLAMA, {"inputs": saved(input_ids=[[1]], attention_mask=[[0]])}), "has no token"),
        (lambda: (LLAMA, {"inputs": saved(input_ids=[[1]], **{"past_key_values.0.key": np.ones(4)})}), "has a filled"),
        (lambda: (LLAMA, {"dims": {"batch_size": 2}}), "one prompt at a time"),
        (lambda: (LLAMA, {"dims": {"past_sequence_length": 2}}), "only shape a generated prompt"),
        (lambda: (edited(fix_cache), {}), "lengths that can grow"),
        (lambda: (edited(add_input), {}), "no value for the input steering"),
    ],
)
def test_bad_input_gets_its_cause_and_remedy(arguments, words):
    model, keys = arguments()
    with pytest.raises(UserError, match=words):
        planned(model, **keys)


def test_a_prompt_may_just_fit_and_built_in_ones_that_do_not_are_left_out():
    assert planned(LLAMA, inputs=saved(input_ids=[LONG]), generate=236).prompts.first_tokens(0) == LONG
    assert [len(planned(LLAMA, generate=count).prompts.names) for count in (8, 210)] == [4, 3]


def test_each_row_of_a_batch_is_a_prompt_without_its_padding():
    case = saved(input_ids=[[0, 0, 5], [6, 7, 8]], attention_mask=[[0, 0, 1], [1, 1, 1]], position_ids=[[0] * 3] * 2)
    prompts = planned(LLAMA, inputs=case).prompts
    assert (prompts.names, prompts.first_tokens(0), prompts.first_tokens(1)) == (["row 1", "row 2"], [5], [6, 7, 8])
    sounds = saved(input_features=np.zeros((3, 80, 100), np.float32))
    assert len(planned(ZOO / "tiny-whisper-float32", inputs=sounds).prompts.names) == 3


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("chat_template.jinja", TURN),
        ("tokenizer_config.json", json.dumps({"chat_template": TURN})),
        ("tokenizer_config.json", json.dumps({"chat_template": [{"name": "default", "template": TURN}]})),
    ],
)
def test_a_chat_template_is_used_only_when_asked_for_and_a_prompt_stays_text(name, text):
    model, inputs = with_file(name, text), written("Hi {{ 7 * 7 }}")
    for asked, start in ((False, ""), (True, "<user>")):
        prompts = planned(model, inputs=inputs, chat_template=asked).prompts
        assert (prompts.text(0), prompts.decoded(prompts.first_tokens(0))) == (
            "Hi {{ 7 * 7 }}",
            start + "Hi {{ 7 * 7 }}",
        )


def test_whispers_task_follows_its_start_token():
    config = {"is_multilingual": True, "task_to_id": {"transcribe": 9}, "no_timestamps_token_id": 11}
    prompts = planned(copy_of("tiny-whisper-float32", **config)).prompts
    assert (prompts.start, prompts.forced, prompts.ends) == ([1], [None, 9, 11], [2])
    assert planned(ZOO / "tiny-genai-int4").prompts.ends == [2]


def test_a_merged_decoder_is_preferred_and_the_others_are_listed():
    folder = copy_of(T5.name)
    (folder / "decoder_model_merged.onnx").symlink_to(ZOO / "tiny-t5-merged-int8" / "decoder_model_merged.onnx")
    model = planned(folder).models[0]
    assert list(model.parts) == ["encoder_model", "decoder_model_merged"]
    assert model.unused == ["decoder_model", "decoder_with_past_model"]


def test_another_count_of_tokens_is_other_inputs():
    assert len({planned(LLAMA, generate=count).inputs_sha256 for count in (4, 4, 5)}) == 2


def test_scores():
    ruled_out = -np.inf
    baseline = np.array([[0, math.log(3), ruled_out], [1e4, 0, 0], [1, 2, 3], [1, 2, 3], [1, 2, 3]])
    candidate = np.array([[7 + math.log(3), 7, ruled_out], [0, 1e4, 0], [6, 7, 8], [1, np.nan, 3], [ruled_out, 2, 3]])
    scores = score(baseline, candidate)
    assert scores.kl == pytest.approx([math.log(3) / 2, 1e4, 0, np.nan, np.nan], nan_ok=True, abs=1e-12)
    assert scores.same_top.tolist() == [False, False, True, False, True]
    assert scores.measures["top1_agreement"] == 0.4


def test_a_tie_is_near_only_if_it_is_so_for_both_sides():
    close, far = np.array([5.0, 4.9, 0]), np.array([1.0, 5, 0])
    assert is_near_tie(close, close[[1, 0, 2]])
    assert not is_near_tie(close, far)
    assert not is_near_tie(far, close)


def test_errors_are_relative_to_each_position():
    baseline = np.ones((1, 2, 4, 3), np.float16)
    candidate = baseline * np.float16([1, 1.5, np.nan, 0])[:, None]
    assert errors_along(baseline, candidate, 2).tolist() == [0, 0.5, np.inf, 1]

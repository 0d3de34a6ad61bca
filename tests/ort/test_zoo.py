"""With default settings, no healthy upgrade of the zoo's models fails, and every planted fault fails at its layer."""

import pytest
from zoo import faults
from zoo.inputs import real_inputs
from zoo.models import MODELS, OLD, SHORTER_WINDOW, STORED, releases_for

from bitwatch import compare_ort

from support import RECENT, one_cell

pytestmark = pytest.mark.slow

TINY_FAULTS = [
    ("tiny-bert-int8", faults.wrong_scale),
    ("tiny-bert-float16", faults.ignored_mask),
    ("tiny-bert-float16", faults.slightly_wrong_epsilon),
    ("tiny-bert-qdq", faults.slightly_wrong_epsilon),
    ("tiny-bert-float16", faults.wrong_scale),
    ("tiny-bert-float32", faults.wrong_epsilon),
    ("tiny-genai-int4", faults.shifted_block_scales),
    ("tiny-genai-int4", faults.wrong_gain),
    ("tiny-window-int4", faults.wrong_window),
    ("tiny-whisper-merged-int8", faults.wrong_scale),
    ("tiny-resnet-qdq", faults.wrong_zero_point),
]
REAL_FAULTS = [
    ("minilm-float32", faults.wrong_epsilon),
    ("minilm-float16", faults.wrong_scale),
    ("minilm-int8", faults.ignored_mask),
    ("minilm-qdq", faults.wrong_scale),
    ("minilm-int4-level0", faults.wrong_zero_point),
    ("smollm2-int8", faults.wrong_scale),
    ("smollm2-int4-level4", faults.wrong_epsilon),
    ("smollm2-genai-int4", faults.shifted_block_scales),
    ("smollm2-genai-int4", faults.wrong_window),
    ("whisper-merged-int8", faults.wrong_scale),
    ("whisper-float16", faults.wrong_scale),
    ("resnet-qdq", faults.wrong_zero_point),
    ("resnet-int8", faults.wrong_scale),
]


def assert_all_agree(results, cells):
    assert [f"{result.cell}: {result.reason}" for result in results if not result.status.agrees] == []
    assert len(results) >= cells


def assert_found(fault, model, **inputs):
    """The fault comes with an upgrade, so it must be told from that upgrade's rounding."""
    path, layer = faults.plant(fault, model)
    # A model that rounds coarsely is looked at again by the check itself. Another needs the search for a cause.
    explain = model.precision == "float32"
    baseline, candidate = releases_for(model)[0], f"{RECENT},model={path},name=faulty"
    results = compare_ort(model.path, baseline, [candidate], timing=False, explain=explain, **inputs).results
    failed = [result for result in results if not result.status.agrees]
    assert failed
    for result in failed:
        assert result.status == "mismatch", result.reason
        assert layer in (" ".join(result.cause["nodes"]) if explain else result.reason), result.cause_in_words


@pytest.mark.parametrize("name", sorted(STORED))
def test_a_tiny_model_passes_an_upgrade(name):
    model = MODELS[name]
    inputs = real_inputs(model, count=2, new_tokens=4)
    assert_all_agree(compare_ort(model.path, releases_for(model)[0], [RECENT], timing=False, **inputs).results, 1)


@pytest.mark.parametrize(("name", "fault"), TINY_FAULTS)
def test_generated_inputs_show_a_fault_in_a_tiny_model(name, fault):
    assert_found(fault, MODELS[name])


def test_the_release_that_shortened_sliding_windows_is_no_rounding():
    result = one_cell(MODELS["tiny-window-int4"].path, OLD, SHORTER_WINDOW)
    assert result.status == "mismatch"
    assert "/model/layers.0/attn/GroupQueryAttention" in result.reason


@pytest.mark.full
@pytest.mark.parametrize("name", [name for name, model in MODELS.items() if not model.is_tiny])
def test_a_real_model_passes_three_upgrades(name):
    model = MODELS[name]
    inputs = real_inputs(model, count=8 if model.kind == "encoder" else 2, new_tokens=6)
    assert_all_agree(compare_ort(model.path, *releases_for(model), timing=False, **inputs).results, 3)


@pytest.mark.full
@pytest.mark.parametrize(("name", "fault"), REAL_FAULTS)
def test_real_inputs_show_a_fault_in_a_real_model(name, fault):
    assert_found(fault, MODELS[name], **real_inputs(MODELS[name], count=1, new_tokens=4))

"""The sample captures: PTX from nvcc and Triton, with results that numpy computed."""

import numpy as np
import pytest

from bitwatch import simulate

from replay_results import ptx_of, replayed
from replay_support import CAPTURES, flip, sample
from support import findings

APPROXIMATE = ["triton_attention_sm89", "triton_softmax_sm89"]
EXACT = sorted({each.name for each in CAPTURES.iterdir() if each.is_dir()} - set(APPROXIMATE))


def results_of(capture):
    return [each for each in sorted((capture / "dump").iterdir()) if "-texture-" not in each.name]


def test_there_are_twelve():
    assert len(EXACT) == 10


@pytest.mark.parametrize("name", EXACT)
def test_an_exact_sample_is_identical_with_no_tolerance(name):
    result = replayed(CAPTURES / name)
    assert (result.status, result.cause, findings(result, "tolerance")) == ("identical", {}, "")
    assert sum(each.elements for each in result.comparisons) == result.measures["identical"] > 0


@pytest.mark.parametrize("name", APPROXIMATE)
def test_an_approximate_sample_is_close_and_says_why(name):
    result = replayed(CAPTURES / name)
    assert result.status == "close"
    assert "approximate instructions (ex2.approx" in findings(result, "tolerance")
    assert replayed(CAPTURES / name, tolerance="exact").status == "mismatch"


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.slow) if "matmul" in name else name for name in EXACT]
)
def test_one_flipped_bit_is_caught_anywhere_in_any_image(name):
    capture, random = sample(name), np.random.default_rng(0)
    for file in results_of(capture):
        twins = [each for each in results_of(capture) if each.read_bytes() == file.read_bytes() and "saxpy" in name]
        size = file.stat().st_size
        for byte, bit in ((0, 0), (size - 1, 7), (int(random.integers(size)), int(random.integers(8)))):
            for each in twins or [file]:
                flip(each, byte, bit)
            result = replayed(capture)
            assert result.status == "mismatch", (file.name, byte, bit)
            assert sum(each.differing for each in result.comparisons) == 1
            assert sum(each.bits_flipped for each in result.comparisons) == 1
            assert 0 <= byte - result.cause["offset"] < 8
            for each in twins or [file]:
                flip(each, byte, bit)


@pytest.mark.slow
@pytest.mark.parametrize("name", APPROXIMATE)
def test_a_gross_error_among_approximations_is_traced_to_its_own_store(name):
    capture = sample(name)
    last = simulate(capture).stores[-1]
    offset, size = int(last.offsets[-1]), 2 if "attention" in name else 4
    flip(results_of(capture)[-1], offset + size - 1, 6)
    result = replayed(capture)
    assert (result.status, result.cause["offset"], result.cause["ptx_line"]) == ("mismatch", offset, last.line)
    assert (result.cause["block"], result.cause["thread"]) == (last.blocks[-1].tolist(), last.threads[-1].tolist())
    assert "st.global" in ptx_of(capture).read_text().split("\n")[last.line - 1]
    assert result.cause["source_line"].startswith("tri.py:")
    assert result.cause["vanishes_with"] == []

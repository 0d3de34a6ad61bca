"""What a person reads: the verdict, what it means, and the worst case."""

import numpy as np
import pytest

from bitwatch import Tolerance
from bitwatch.cli.tables import print_outcome
from bitwatch.cli.tensor_lines import names_in_words
from bitwatch.flows.outcome import Outcome
from bitwatch.probes.numerics.verdict import judge_cases
from bitwatch.probes.result import Details, Finding, TextPair

from evaluation_support import evaluated
from page_support import HOSTILE, cell
from support import cli

OUTPUTS = ["logits", *(f"present.{layer}.{kind}" for layer in range(30) for kind in ("key", "value"))]


def printed(capsys, *results, tensors=True):
    print_outcome(Outcome(results=list(results)), tensors)
    return capsys.readouterr().out.splitlines()


@pytest.mark.slow
def test_a_decoder_with_many_cases_fits_one_screen_and_names_every_output_that_fails(capsys):
    """Layers 3 and up fail in 40 cases, most in line 7. The first layer's key fails only in line 8."""
    right = dict.fromkeys(OUTPUTS, np.float32([1, 2]))

    def wrong(line):
        errors = dict.fromkeys(["logits", *OUTPUTS[7:]], 0.9 if line == 7 else 0.1) if line < 40 else {}
        errors |= {"present.0.key": 0.2} if line == 8 else {}
        return right | {name: right[name] + np.float32(error) for name, error in errors.items()}

    names = [f"line {line}" for line in range(50)]
    verdict = judge_cases(names, [right] * 50, [*map(wrong, range(50))], lambda _: Tolerance())
    verdict.cases[0].text = "The worst sentence."
    result = cell(comparisons=verdict.comparisons, measures=verdict.measures, details=Details(cases=verdict.cases))
    result.status, result.reason = verdict.status, verdict.reason
    lines = printed(capsys, result)
    assert len(lines) <= 20 and len(result.comparisons) < 50 * 61
    assert lines[0].startswith("p / c: mismatch.") and "40 of 50 cases" in lines[0]
    assert lines[1:3] == ["  40 of 50 cases fail.", '  worst case, line 7: "The worst sentence."']
    assert (
        "    and 58 more: 52 mismatch (present.{4..29}.key, present.{4..29}.value), 6 identical; --json has all"
        in lines
    )
    assert "  also failing: line 8; line 0; line 1; line 2; line 3; and 34 more" in lines
    assert "  outputs that fail only in other cases: present.0.key" in lines
    assert "40 of 50 cases fail" in lines[-2]


def test_tensors_that_get_no_line_are_named_if_they_fail():
    np.savez("a.npz", **{f"t{n}": [1.0] for n in range(40)})
    np.savez("b.npz", **{f"t{n}": [2.0 if n < 30 else 1.0] for n in range(40)})
    assert (
        "  and 20 more: 10 mismatch (t{20..29}), 10 identical; --json has all\n" in cli("diff", "a.npz", "b.npz").stdout
    )
    assert names_in_words(["a1", "a2", "a4", "a5", "a6", "b", "c01", "c02"]) == "a1, a2, a{4..6}, b, c01, c02"
    assert names_in_words(["out", "out1"]) == "out, out1"


def test_the_meaning_comes_before_the_worst_case_and_texts_stay_text(capsys):
    findings = [Finding(kind="inputs", message="A note."), Finding(kind="rounding", message="Only rounding.")]
    lines = printed(capsys, evaluated(findings=findings))
    assert lines[:11] == [
        "p / c: mismatch. It is mismatch.",
        "  rounding: Only rounding.",
        "  1 of 4 cases fails. 3 of 4 generated texts changed. "
        "Top-1 agreement is 99.9%. KL divergence is 0.0031 on average.",
        "  inputs: A note.",
        f'  worst case, line 4: "{HOSTILE}"',
        "    generated (they part at token 2):",
        r'      baseline:  " is Paris.\nIt"',
        rf'      candidate: " is {HOSTILE}\x1b[2J"',
        '  prompt: "Slight" (they part at token 1)',
        '    baseline:  " one"',
        '    candidate: " two"',
    ]


def test_long_texts_are_shown_where_they_part(capsys):
    pair = TextPair(prompt="p", baseline="word " * 200 + "cat", candidate="word " * 200 + "dog", parts_at=200)
    lines = printed(capsys, cell(details=Details(texts=[pair])), tensors=False)
    assert lines[2:4] == [f'    baseline:  ..."{"word " * 12}cat"', f'    candidate: ..."{"word " * 12}dog"']


def test_with_several_cells_the_first_line_has_the_worst(capsys):
    results = cell(), cell(status="unverified"), cell(too_slow=True), cell()
    assert printed(capsys, *results)[0] == "4 cells: 1 identical, too slow; 1 unverified; 2 identical."

"""Shrinking, time limits, slower ops and the report's text."""

import random
import sys
import time
from pathlib import Path

import onnx
import pytest

from bitwatch import UserError, compare_ort
from bitwatch.probes.ort.cause.reduction import by_removal, by_tail, by_windows, keeping
from bitwatch.probes.ort.op_times import slower_ops
from bitwatch.probes.ort.profile import NodeRun, Profile
from bitwatch.probes.runtimes.child import Child
from bitwatch.probes.runtimes.time_limit import OutOfTime, time_limit

from support import BAD, CASES, GOOD, cause_of, one_cell, python_with, write_program


@pytest.mark.parametrize("seed", range(30))
def test_shrinking_ends_at_exactly_the_items_that_are_needed(seed):
    draw = random.Random(seed)
    items = list(range(draw.randrange(1, 300)))
    needed = set(draw.sample(items, min(len(items), draw.randrange(1, 5))))
    attempt = keeping(needed.issubset)
    assert by_tail(items, attempt) == items[: max(needed) + 1]
    assert by_removal(by_windows(items, attempt), attempt) == sorted(needed)


def test_of_two_items_that_would_each_do_the_later_is_kept():
    assert by_removal(list(range(20)), keeping(lambda items: 3 in items or 11 in items)) == [11]


def test_a_time_limit_ends_a_wait_and_is_no_hang():
    start = time.monotonic()
    with time_limit(0.2), time_limit(500), Child([sys.executable, "-c", "input(); input()"], Path.cwd()) as child:
        with pytest.raises(OutOfTime):
            child.ask({}, timeout=600)
        assert time.monotonic() - start < 60


def test_slower_ops_come_from_warm_calls_and_one_slow_call_does_not_count():
    def profile(*calls):
        nodes = [("n1", "Max"), ("n2", "Add"), ("fused_7", "Cast"), ("n3", "Max")]
        return Profile(
            Path(), [[NodeRun(*node, "cpu", us) for node, us in zip(nodes, call, strict=True)] for call in calls]
        )

    before = profile(*[(100, 500, 10, 50)] * 4)
    after = profile((100, 9000, 10, 50), (900, 9000, 310, 50), (900, 510, 310, 50), (900, 505, 310, 50))
    found = slower_ops(before, after, frozenset({("n1", "Max"), ("n2", "Add"), ("n3", "Max")}))
    assert [(each.op, each.baseline_ms, each.candidate_ms, each.nodes) for each in found] == [
        ("Max", 0.15, 0.95, ["n1"]),
        ("Cast", 0.01, 0.31, []),
    ]


@pytest.mark.slow
def test_names_from_the_model_stay_text_and_no_path_leaves_in_the_reproducer(tmp_path):
    model = onnx.load(CASES / "pad_maxpool" / "model.onnx")
    pad = model.graph.node[3]
    pad.name, pad.doc_string = "```\n# @someone <b>[x](y)", f"{tmp_path}/net.py line 7"
    model.graph.node[2].output[0] = pad.input[0] = "file"
    for tensor in model.graph.initializer:
        tensor.doc_string = pad.doc_string
    onnx.save(model, "model.onnx")
    cause = cause_of(tmp_path / "model.onnx")
    assert (cause["nodes"][0], cause["reproducer_confirmed"]) == (pad.name, True)
    folder = Path(cause["reproducer"])
    assert (
        sorted(file.name for file in folder.iterdir())
        == "case.npz expected.npz inputs.npz model.onnx report.md reproduce.py".split()
    )
    assert not [file for file in folder.iterdir() if str(tmp_path).encode() in file.read_bytes()]
    report = (folder / "report.md").read_text()
    assert not [markup for markup in ("@someone", "<b>", "[x](y)", "\n# @") if markup in report]


def test_a_pass_has_no_cause_and_a_limit_needs_a_search():
    model = CASES / "pad_maxpool" / "model.onnx"
    assert one_cell(model, GOOD, GOOD, explain=True, bisect=True).cause == {}
    for settings in ({"explain_seconds": 5}, {"explain": True, "explain_seconds": 0}):
        with pytest.raises(UserError, match="time limit"):
            compare_ort(model, GOOD, [GOOD], **settings)


@pytest.mark.slow
def test_a_reproducer_that_checked_nothing_is_not_confirmed():
    without_expected = write_program(
        "python",
        f'case "$1" in *reproduce.py) rm "$(dirname "$1")/expected.npz";; esac\nexec {python_with(BAD)} "$@"',
    )
    cause = cause_of(CASES / "pad_maxpool" / "model.onnx", GOOD, f"python={without_expected}")
    assert cause["reproducer_confirmed"] is False

"""Several cases, each judged alone."""

from pathlib import Path

import numpy as np
import pytest

from bitwatch import UserError, run_suite
from bitwatch.tracking.alerts.rules import failure

from stages_support import compare, dump, write
from support import cli, findings, strict_json, table, write_suite

CLIPPED = """
    import os
    print(os.getpid(), file=open("processes", "a"))
    def old(x):
        yield "a", (x := x * 2)
        yield "b", x + 1
    def new(x):
        yield "a", (x := np.minimum(x * 2, 10))
        yield "b", x + 1 + (x < -10)
    def raises(x):
        assert x[0] != 2
        yield from old(x)
    def dies(x):
        yield from old(x) if x[0] != 2 else os.abort()
    def deaf(): yield "a", np.float32([1])
    def halved(x): return x / 2
"""


def cases(*values):
    return [{"x": np.float32([value, 1])} for value in values]


def rows(result):
    return [(row["name"], row["status"]) for row in result.details["cases"]]


def test_a_folder_and_a_file_go_through_one_process_a_side_and_the_worst_case_is_shown():
    write(CLIPPED)
    dump("set", c1=[1, 1], c2=[6, 1], c10=[60, 1])
    np.save("more.npy", np.float32([2, 1]))
    done = cli("stages", "net.py:old", "net.py:new", "--inputs", "set", "--inputs", "more.npy", "--json")
    [result] = strict_json(done.stdout)["results"]
    assert (done.returncode, result["measures"]) == (1, {"stages": 2, "cases": 4, "cases_failed": 2})
    assert [row["name"] for row in result["details"]["cases"]] == [
        *("set, c10.npy", "set, c2.npy", "set, c1.npy", "more.npy")
    ]
    assert result["reason"].startswith("With set, c10.npy: a is the first") and "2 of 4 cases" in result["reason"]
    assert (result["comparisons"][0]["feed"], result["comparisons"][0]["max_abs_error"]) == ("set, c10.npy", 110)
    dataset = result["details"]["dataset"]
    assert (dataset["sources"], dataset["cases"], result["cause"]["stage"]) == (["set", "more.npy"], 4, "a")
    assert len(set(Path("processes").read_text().split())) == 2


def test_cases_that_agree_pass_and_each_counts_in_the_fingerprints():
    write(CLIPPED)
    first, other = (compare(inputs=cases(1, last)) for last in (2, 3))
    assert (first.status, first.reason) == ("identical", "All 2 cases give the same bits on both sides.")
    assert first.fingerprints["baseline"] == first.fingerprints["candidate"] != other.fingerprints["candidate"]
    assert first.facts["inputs_sha256"] != other.facts["inputs_sha256"]
    alone = compare(inputs=cases(6)[0])
    assert (alone.status, alone.measures["cases_failed"], alone.comparisons[0].feed) == ("mismatch", 1, None)


def test_no_state_or_random_draw_outlasts_a_case():
    write("calls = []", "helper.py")
    write("""
        import helper
        def old(x): yield "a", x + np.random.RandomState(0).rand()
        def new(x):
            helper.calls.append(x)
            yield "a", x * len(helper.calls) + np.random.rand()
    """)
    assert compare(inputs=cases(1, 2, 3)).status == "identical"


def test_code_that_cannot_run_twice_in_a_process_gets_another():
    write("""
        import sys
        assert not hasattr(sys, "registered")
        sys.registered = True
        def old(x): yield "a", x
    """)
    assert compare(candidate="net.py:old", inputs=cases(1, 2)).status == "identical"


def test_an_error_is_one_cases_and_a_death_leaves_the_rest_unchecked():
    write(CLIPPED)
    raised, died = (compare(candidate=f"net.py:{name}", inputs=cases(1, 2, 3)) for name in ("raises", "dies"))
    assert rows(raised) == [("inputs[1]", "crash"), ("inputs[0]", "identical"), ("inputs[2]", "identical")]
    assert rows(died) == [("inputs[1]", "crash"), ("inputs[2]", "unverified"), ("inputs[0]", "identical")]
    assert (raised.status, died.status, died.details["failure"]["signal"]) == ("crash", "crash", "SIGABRT")


def test_one_case_that_proves_nothing_is_no_pass():
    write(CLIPPED)
    result = compare(inputs=[*cases(1), {"x": np.float32([np.nan] * 2)}])
    assert (result.status, result.reason[:14], result.fingerprints) == ("unverified", "With inputs[1]", {})


def test_a_prefix_and_isolation_take_each_case():
    write(CLIPPED)
    result = compare(prefix="net.py:halved", inputs=cases(8, 12, 2), isolated=True)
    assert (result.measures["cases_failed"], result.cause["own_error"]) == (1, ["a"])
    assert "The worst: inputs[1]" in findings(result, "cases")


def test_an_accepted_case_does_not_hide_a_smaller_fault_in_another():
    write(CLIPPED)
    known, again, later = (failure(compare(inputs=cases(60, last))) for last in (1, 2, -60))
    assert later.is_worse_than(known) and not again.is_worse_than(known)


def test_a_suite_takes_a_list():
    write(CLIPPED)
    keys = {"baseline": "net.py:old", "candidate": "net.py:new", "inputs": [dump("a", x=[1]), dump("b", x=[6])]}
    [result] = run_suite(write_suite(table("net", "stages", **keys))).results
    assert rows(result) == [("b, x.npy", "mismatch"), ("a, x.npy", "identical")]


@pytest.mark.parametrize(
    ("sides", "inputs", "said"),
    [
        (["dumps", "net.py:old"], cases(1, 2), "baseline is dumps, which are of one case"),
        (["net.py:deaf"] * 2, cases(1, 2), "neither side takes an input"),
        (["net.py:old"] * 2, [*cases(1), {"x": np.array(["a"])}], r"inputs\[1\] holds text"),
        (["net.py:old"] * 2, "lines.txt", "only ort can tokenize"),
    ],
)
def test_cases_that_could_not_be_checked_are_refused(sides, inputs, said):
    write(CLIPPED), dump("dumps", a=[1]), Path("lines.txt").write_text("a line")
    with pytest.raises(UserError, match=said):
        compare(*sides, inputs=inputs)

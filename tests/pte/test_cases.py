"""Several cases, each judged alone, in a real ExecuTorch."""

from pathlib import Path

import numpy as np
import pytest

from bitwatch import UserError, compare_pte
from bitwatch.probes.cases.sets import EvaluationSet
from bitwatch.probes.pte.reader.methods import read_program
from bitwatch.probes.pte.run.cases import Cases
from bitwatch.probes.pte.sides import local_files
from bitwatch.probes.pte.spec import PteSpec

from support import PTE, cli, findings, strict_json

EAGER = Path(__file__).with_name("eager_models.py")
SINES = PTE / "more/port_two_outputs.pte"


def cases(*values, shape=(2, 8)):
    return [{"x": np.full(shape, value, np.float32)} for value in values]


def save(folder, **arrays):
    Path(folder).mkdir()
    for name, array in arrays.items():
        np.save(Path(folder, name), np.float32(array))
    return Path(folder)


def rows(result):
    return [(row["name"], row["status"]) for row in result.details["cases"]]


@pytest.fixture
def run(warm_python):
    def run(old, new, inputs, **keys):
        [result] = compare_pte(
            old, new, run=True, timing=False, runtime=f"python={warm_python}", inputs=inputs, **keys
        ).results
        assert "traceback" not in result.details, result.details["traceback"]
        return result

    return run


@pytest.mark.slow
def test_one_wrong_case_among_many_fails_and_is_named(warm_python):
    save("set", **{f"c{number}": np.full((2, 8), 7 if number == 11 else number / 10) for number in range(20)})
    np.save("more.npy", np.full((2, 8), 5.1))
    options = ["--inputs", "set", "--inputs", "more.npy", "--runtime", f"python={warm_python}", "--no-timing", "--json"]
    done = cli("pte", "diff", f"{EAGER}:clipped", SINES, *options)
    [result] = strict_json(done.stdout)["results"]
    assert (done.returncode, result["measures"]["cases"], result["measures"]["cases_failed"]) == (1, 21, 2)
    assert [row["name"] for row in result["details"]["cases"][:2]] == ["set, c11.npy", "more.npy"]
    assert "(set, c11.npy)" in result["reason"] and result["measures"]["ops"] == 2
    assert (result["details"]["dataset"]["sources"], result["details"]["dataset"]["cases"]) == (["set", "more.npy"], 21)


@pytest.mark.slow
def test_every_method_gets_every_case_and_each_counts_in_the_fingerprints(run):
    program, shape = PTE / "port/multi.pte", (1, 3, 16, 16)
    first, other = (run(program, program, cases(1, last, shape=shape)) for last in (2, 3))
    assert (first.status, first.measures["cases"]) == ("identical", 2)
    assert [each.label for each in first.comparisons] == [
        f"{method}[0] (inputs[{number}])" for number in range(2) for method in ("forward", "second")
    ]
    assert first.fingerprints != other.fingerprints and first.facts["inputs_sha256"] != other.facts["inputs_sha256"]


@pytest.mark.slow
def test_state_does_not_outlast_a_case(run):
    result = run(f"{EAGER}:counter_that_forgets", PTE / "more/port_state0.pte", cases(1, 2))
    wrong = [each.feed for each in result.comparisons if each.status != "identical"]
    assert wrong == ["inputs[0], call 2", "inputs[1], call 2"]


@pytest.mark.slow
def test_a_case_may_be_empty_but_not_all_and_none_may_be_nan(run):
    program, empty = PTE / "port/dyn.pte", cases(0, shape=(0, 8))
    assert run(program, program, empty + cases(1)).status == "identical"
    assert run(program, program, empty * 2).status == "unverified"
    lost = run(f"{EAGER}:two_outputs", SINES, cases(1, np.nan))
    assert (lost.status, rows(lost)[0]) == ("unverified", ("inputs[1]", "unverified"))


@pytest.mark.slow
def test_a_death_leaves_the_rest_unchecked_and_hides_no_mismatch(run):
    result = run(f"{EAGER}:dies_on_nines", PTE / "more/port_two_outputs_swapped.pte", cases(1, 9, 2))
    assert rows(result) == [("inputs[0]", "mismatch"), ("inputs[1]", "unverified"), ("inputs[2]", "unverified")]
    assert (result.status, result.marks) == ("mismatch", ["forward not run"])
    assert "With inputs[1]" in findings(result, "unverified")


def test_a_case_runs_the_methods_that_it_suits_and_the_others_get_generated_inputs():
    programs = {"rows": "more/port_two_outputs", "image": "port/base", "small": "more/port_conv"}
    methods = {name: [read_program(PTE / f"{file}.pte").methods["forward"]] for name, file in programs.items()}
    given = EvaluationSet({"set": save("set", a=np.ones((2, 8)), b=np.ones((1, 3, 16, 16)))})
    found = [(case.name, list(case.feeds)) for case in Cases(given, methods)]
    assert found == [("a.npy", ["rows"]), ("b.npy", ["image"]), ("generated", ["small"])]


def test_a_case_that_suits_no_method_is_refused_before_anything_runs():
    with pytest.raises(UserError, match=r"inputs\[1\] has, in order: x float32 \[3\]"):
        compare_pte(SINES, SINES, run=True, runtime="python=/bin/false", inputs=cases(1) + cases(1, shape=3))


def test_a_worker_gets_every_case():
    save("set", a=[1], b=[2])
    spec = PteSpec(name="a", family="pte", baseline="accepted", candidate=str(SINES), run=True, inputs="set")
    assert [file.name for file in local_files(spec, Path.cwd())["set"]] == ["a.npy", "b.npy"]

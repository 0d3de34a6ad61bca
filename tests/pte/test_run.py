"""Both sides in a real ExecuTorch."""

import functools
import json
import re
import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from bitwatch import compare_pte
from bitwatch.probes.cases.case import Case, read_case
from bitwatch.probes.numerics.verdict import ToleranceKeys
from bitwatch.probes.pte.reader.methods import read_program
from bitwatch.probes.pte.run import feeds
from bitwatch.probes.pte.run.execution import compare_outputs
from bitwatch.probes.runtimes import timing

from support import PTE, cli, findings, python_with_executorch, strict_json, write_program

PAIRS = json.loads((PTE / "expected.json").read_text())
EAGER = Path(__file__).with_name("eager_models.py")
slow = pytest.mark.slow


def run_afresh(old, new, **keys):
    sides = [side if ":" in str(side) or Path(side).suffix else PTE / f"{side}.pte" for side in (old, new)]
    [result] = compare_pte(*sides, **{"run": True, "timing": False, "runtime": "1.5.1"} | keys).results
    assert "traceback" not in result.details, result.details["traceback"]
    return result


@pytest.fixture
def run(warm_python):
    return functools.partial(run_afresh, runtime=f"python={warm_python}")


@slow
@pytest.mark.parametrize("name", [name for name in PAIRS if name[:2] != "vk"])
def test_outputs_of_known_pairs(name, run):
    pair = PAIRS[name]
    data = {
        f"{role}_data": [PTE / each for each in pair[f"{side}_data"]]
        for side, role in zip("ab", ("baseline", "candidate"), strict=True)
    }
    inputs = (PTE / re.sub(r"_et\d+", "", pair["a"])).with_suffix(".npz")
    result = run(PTE / pair["a"], PTE / pair["b"], inputs=inputs, **data)
    assert result.status == {"same": "identical", "changed": "mismatch"}[pair["program"]]
    found, expected = result.comparisons[0], pair["forward_output"]
    assert (found.name, found.differing, found.elements) == ("forward[0]", expected["elements_differ"], expected["of"])
    # Half-precision kernels differ from one processor to the next.
    assert (found.max_abs_error or 0) == pytest.approx(expected["max_abs"], rel=1e-3, abs=3e-4 * ("half" in name))


@slow
def test_timings_and_the_op_profile_reach_mlflow(warm_python):
    from bitwatch.tracking.store.client import Store

    files = PTE / "xnn/erf.pte", PTE / "xnn/erf.pte"
    done = cli("pte", "diff", *files, "--run", "--runtime", f"python={warm_python}", "--track", "--json")
    [result] = strict_json(done.stdout)["results"]
    assert (done.returncode, result["status"], result["facts"]["candidate_version"][:5]) == (0, "identical", "1.5.1")
    profile = result["details"]["op_time_ms"]["candidate"]
    assert profile["aten::erf.out"] > 0 and any("Convolution" in name for name in profile)
    client = Store().client
    metrics = client.get_run(result["run_id"]).data.metrics
    assert metrics["latency_ms"] > 0 and (metrics["differing"], metrics["ops"], metrics["delegated_ops"]) == (0, 11, 10)
    assert "etdump-candidate.etdp" in [each.path for each in client.list_artifacts(result["run_id"])]


@slow
def test_vulkan_is_unverified_unless_the_program_changed(run):
    same = run("vk/base", "vk/again")
    assert (same.status, "no VulkanBackend" in same.reason, same.comparisons) == ("unverified", True, [])
    changed = run("xnn/multi", "vk/multi")
    assert (changed.status, "no VulkanBackend" in changed.reason) == ("mismatch", True)


@slow
def test_every_method_is_run_and_allowed_changes_still_face_the_tolerance(run):
    result = run("port/multi", "port/multi_swapped", allow=["swapped"])
    assert result.status == "mismatch"
    assert [(each.name, each.status) for each in result.comparisons] == [
        ("forward[0]", "mismatch"),
        ("second[0]", "mismatch"),
    ]


@slow
@pytest.mark.parametrize("name", "port_lists port_state1 port_cond port_bfloat16 xnn_int8 xnn_int8_dynamic".split())
def test_unusual_programs_run(name, run):
    result = run(f"more/{name}", f"more/{name}")
    assert result.status == "identical", result.reason
    assert result.comparisons[0].baseline_mean_abs > 0 and result.details["op_time_ms"]["candidate"]


@slow
def test_a_channels_last_input_read_as_contiguous_is_caught(run):
    assert run(f"{EAGER}:convolution", "more/xnn_conv_channels_last").status.agrees
    for baseline, keys in (("convolution_fed_channels_last", {}), ("convolution", {"channels_last": True})):
        result = run(f"{EAGER}:{baseline}", "more/xnn_conv", **keys)
        assert (result.status, result.comparisons[0].max_abs_error > 1) == ("mismatch", True)
        assert "declared contiguous, and was fed channels-last" in result.cause["summary"][0]


@slow
def test_gelus_lost_approximation_is_caught_and_the_etrecord_names_it(run, warm_python):
    subprocess.run([warm_python, Path(__file__).with_name("export_samples.py"), ".", "gelu"], check=True)
    result = run(f"{EAGER}:gelu", "xnn_gelu.pte", etrecord="xnn_gelu.etrecord")
    assert (result.status, result.comparisons[0].max_abs_error) == ("mismatch", pytest.approx(4.7e-4, rel=0.02))
    assert (result.cause["nodes"], result.cause["departs_in"]) == (["mul", "gelu"], "partition")
    # Far from 0 the two forms agree, so only the worst case shows the place.
    cases = [{"x": np.full((2, 8), value, np.float32)} for value in (1e6, 0.1, -1e6)]
    result = run(f"{EAGER}:gelu", "xnn_gelu.pte", etrecord="xnn_gelu.etrecord", inputs=cases)
    assert (result.measures["cases_failed"], result.cause["nodes"]) == (1, ["mul", "gelu"])


@slow
def test_a_plain_function_and_one_that_fails(run, cold_sessions):
    assert run_afresh(f"{EAGER}:two_outputs", "more/port_two_outputs").status.agrees
    failed = run(f"{EAGER}:broken", "more/port_conv")
    assert (failed.status, "no weights here" in failed.reason) == ("unverified", True)


@slow
def test_state_shows_in_a_second_call(run):
    result = run(f"{EAGER}:counter_that_forgets", "more/port_state0")
    assert [(each.feed, each.status) for each in result.comparisons] == [(None, "identical"), ("call 2", "mismatch")]


@slow
def test_outputs_that_are_all_nan_verify_nothing(run):
    np.save("nan.npy", np.full((2, 8), np.nan))
    result = run(f"{EAGER}:two_outputs", "more/port_two_outputs", inputs="nan.npy")
    assert (result.status, "all NaN" in result.reason) == ("unverified", True)


@slow
@pytest.mark.parametrize(("function", "name"), [("doubles_its_input",) * 2, ("by_keyword", "two_outputs")])
def test_changed_inputs_and_keywords(function, name, run):
    result = run(f"{EAGER}:{function}", f"more/port_{name}")
    assert (result.status.agrees, len(result.comparisons)) == (True, 2)


@slow
def test_a_pt2_as_the_baseline(run, warm_python):
    subprocess.run([warm_python, EAGER], check=True)
    assert run("convolution.pt2", "more/xnn_conv").status.agrees
    assert run("convolution.pt2", "more/xnn_conv", channels_last=True).status == "mismatch"


@pytest.mark.full
def test_two_releases():
    data = {"baseline_data": PTE / "xnn/ptd.d", "candidate_data": PTE / "xnn/ptd.d"}
    result = run_afresh("xnn/ptd", "xnn/ptd", baseline_runtime="1.4.1", **data)
    assert result.status.agrees, result.reason
    assert (result.facts["baseline_version"][:5], result.facts["candidate_version"][:5]) == ("1.4.1", "1.5.1")
    assert (list(result.details["op_time_ms"]), "no event tracer" in findings(result, "profile")) == (
        ["candidate"],
        True,
    )


@slow
def test_a_candidate_that_dies_or_refuses_is_a_crash_and_a_python_without_executorch_is_unverified(run):
    dying = write_program("dying", "kill -SEGV $$")
    assert run("port/base", "port/base", candidate_runtime=f"python={dying}").status == "crash"
    bare = run("port/base", "port/base", runtime="python=/usr/bin/env")
    assert (bare.status, "Install executorch there" in bare.reason) == ("unverified", True)
    Path("bad.pte").write_bytes((PTE / "port/base.pte").read_bytes().replace(b"aten::relu", b"aten::mean"))
    refused = run("port/base", "bad.pte")
    assert (refused.status, refused.details["failure"]["side"]) == ("crash", "candidate")


@slow
def test_a_method_whose_outputs_are_all_empty_verifies_nothing(run):
    np.save("none.npy", np.zeros((0, 8), np.float32))
    result = run("port/dyn", "port/dyn", inputs="none.npy")
    assert (result.status, "is empty" in result.reason) == ("unverified", True)


@slow
def test_an_output_may_have_a_tolerance_of_its_own(run):
    loose = {"allow": "swapped", "output_tolerance": {"second": {"atol": 0.1}}}
    assert [each.status for each in run("port/multi", "port/multi_swapped", **loose).comparisons] == [
        "mismatch",
        "close",
    ]
    loose["output_tolerance"]["for*[0]"] = {"atol": 0.1}
    result = run("port/multi", "port/multi_swapped", **loose)
    assert (result.status, "second: " in result.facts["tolerance"]) == ("close", True)


@slow
def test_outputs_in_another_order_fail_against_pytorch_too(run):
    assert run(f"{EAGER}:two_outputs", "more/port_two_outputs_swapped").status == "mismatch"


@slow
def test_a_limit_on_speed_that_could_not_be_checked_is_no_pass(run, warm_python, monkeypatch):
    keys = {"timing": True, "max_slowdown": 1.5}
    twice = write_program("twice", f'mkdir first || mkdir second || exit 1; exec {warm_python} "$@"')
    failed = run("port/base", "port/weight_1ulp", allow="constant", runtime=f"python={twice}", **keys)
    assert (failed.exit_code, "Timing failed" in failed.reason) == (3, True)

    monkeypatch.setattr(timing, "is_too_slow", lambda pairs, limit: None)
    monkeypatch.setattr(timing, "PAIR_SECONDS", 0)
    monkeypatch.setattr(timing, "EXTRA_PAIRS", 1)
    undecided = run("port/base", "port/base", **keys)
    assert (undecided.status, undecided.exit_code) == ("identical", 3)
    assert "inconclusive" in findings(undecided, "timing")


@slow
def test_two_names_for_one_build_are_no_comparison(run, warm_python):
    alias = write_program("alias", f'exec {warm_python} "$@"')
    result = run("port/base", "port/base", candidate_runtime=f"python={alias}")
    assert (result.status, "one build" in result.reason) == ("unverified", True)


def test_generated_inputs_are_those_that_stored_series_rest_on():
    method = read_program(PTE / "more/other_add.pte").methods["forward"]
    method.inputs[1].traits["dtype"] = "uint8"
    random = np.random.default_rng(3)
    expected = random.standard_normal((2, 8), np.float32), random.integers(0, 256, (2, 8)).astype(np.uint8)
    assert [each.tobytes() for each in feeds.generated([method], 3).case.tensors.values()] == [
        each.tobytes() for each in expected
    ]


def test_inputs_are_taken_in_order_and_what_was_left_is_said():
    method = read_program(PTE / "more/other_add.pte").methods["forward"]
    ones = np.ones((2, 8), np.float32)
    np.savez("numbered.npz", input_10=3 * ones, input_2=2 * ones)
    np.savez("named.npz", y=ones.astype(np.float64), label=np.int64([1]), x=2 * ones, expected=9 * ones)
    for file, firsts, said in (
        ("numbered.npz", [2, 3], ""),
        ("named.npz", [1, 2], "fed y, x, and not label, expected"),
    ):
        feed = feeds.from_case(feeds.in_order(read_case(Path(file))), [method])
        assert [array[0, 0] for array in feed.case.tensors.values()] == firsts
        assert said in findings(feed, "inputs") and bool(said) == bool(feed.findings)
        assert [entry["dtype"] for entry in feed.entries(method, "candidate", Path())] == ["float32"] * 2


@slow
def test_pythonpath_cannot_put_one_build_on_both_sides(monkeypatch):
    python = python_with_executorch()
    monkeypatch.setenv("PYTHONPATH", str(next(Path(python).parent.parent.glob("lib/*/site-packages"))))
    result = run_afresh("port/base", "port/base", candidate_runtime=f"python={python}")
    assert (result.status, "PYTHONPATH" in result.reason) == ("unverified", True)


@pytest.mark.parametrize("values", [1e300, 2**40])
def test_an_input_that_the_program_cannot_hold_is_not_fed(values):
    method = read_program(PTE / "port/base.pte", []).methods["forward"]
    [value] = method.inputs
    value.traits = value.traits | {"dtype": "float32" if isinstance(values, float) else "int32"}
    feed = feeds.Feed(Case({"0": np.full(value.traits["shape"], values)}), [None])
    with pytest.raises(feeds.DoesNotFit, match="cannot hold the input's"):
        feed.entries(method, "candidate", Path.cwd())


def test_masked_logits_in_another_precision_still_flag_a_gross_error():
    old = np.float32([-1e9, 1, 2, 3])
    new = np.float32([-1e9, 1, 2, -3]).astype(ml_dtypes.bfloat16)
    [found], _ = compare_outputs("forward", {"0": old}, {"0": new}, ToleranceKeys(), ["precision"])
    assert found.status == "mismatch"


def test_inputs_from_safetensors_go_by_number_with_capitals_first():
    save_file(dict.fromkeys(("a10", "a2", "B"), np.zeros(1)), "inputs.safetensors")
    assert list(feeds.in_order(read_case(Path("inputs.safetensors"))).tensors) == ["B", "a2", "a10"]

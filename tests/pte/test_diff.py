"""Each planted change gets its verdict, and a finding that describes it."""

import json
import random
import re
from pathlib import Path

import numpy as np
import pytest

from bitwatch import UserError, compare_pte, compare_tensors
from bitwatch.probes.numerics.chunks import Scratch
from bitwatch.probes.pte.diff import alignment
from bitwatch.probes.pte.diff.compare import compare_programs
from bitwatch.probes.pte.diff.constant_changes import measure_gap
from bitwatch.probes.pte.reader.methods import read_program
from bitwatch.probes.pte.reader.program import Blob, Constant, Method, Op, Program, Value

from support import PTE, cli, findings, strict_json

PAIRS = json.loads((PTE / "expected.json").read_text())
RUNTIME_KEYS = ("runtime", "baseline_runtime", "candidate_runtime")
DESCRIBED = {
    "weight_1ulp": ("constant", r"op \d .*conv.*: 1 of 576 elements, by up to 1 ULP"),
    "weight_big": ("constant", r"op \d .*onv.*: 1 of 576 elements, by up to [\d,]+ ULP \(0.5\)"),
    "ptd_weight": ("constant", r"c2.weight .*: 1 of 576 elements"),
    "erf": ("op", r"aten::erf.out.* added .*not delegated"),
    "relu_blocked": ("delegation", r"aten::relu.out\) fell off the delegate VulkanBackend"),
    "leaky02": ("argument", r"leaky_relu.*0.1 -> 0.2"),
    "rank3": ("shape", r"input 0 \(\[2, 8\] -> \[1, 2, 8\]\)"),
    "buffer": ("storage", r"storage_type_override changed: unset -> buffer"),
    "multi_swapped": ("swapped", r"in forward and .* in second"),
    "swap": ("swapped", r"between .* op 2 .* and .* op [34] "),
    "half": ("precision", r"float32 -> float16: input 0.*8 constants are the baseline's, cast to float16"),
    "force_fp16": ("precision", r"force_fp16 changed"),
    "sub_ba": ("operand_order", r"operand order of op 2 \(.*[sS]ub"),
    "dyn": ("dynamism", r"static -> dynamic: input 0"),
    "multi_const5": ("constant_method", r"get_n: .* 4 -> 5"),
    "vk/base_et101__base": ("op", r"aten.clone"),
    "xnn/base_et101__base": ("delegation", r"moved from portable kernels \(aten::mean.out\)"),
}


def diff(old, new, **keys):
    [result] = compare_pte(PTE / f"{old}.pte", PTE / f"{new}.pte", **keys).results
    return result


def kinds(result):
    return [change["kind"] for change in result.details["changes"]]


@pytest.mark.parametrize("name", PAIRS)
def test_known_pairs(name):
    pair = PAIRS[name]
    files, data = [PTE / pair[side] for side in "ab"], [[PTE / each for each in pair[f"{side}_data"]] for side in "ab"]
    [result] = compare_pte(*files, baseline_data=data[0], candidate_data=data[1]).results
    [back] = compare_pte(*files[::-1], baseline_data=data[1], candidate_data=data[0]).results
    same_hash = result.facts["baseline_program_sha256"] == result.facts["candidate_program_sha256"]
    if pair["program"] == "same":
        assert (result.status, back.status, result.findings, same_hash) == ("identical", "identical", [], True)
        return
    assert (result.status, back.status, same_hash) == ("mismatch", "mismatch", False)
    kind, pattern = DESCRIBED.get(name) or DESCRIBED[name.partition("__")[2]]
    assert re.search(pattern, findings(result, kind)), result.findings
    assert not {"other", "wiring"} & {*kinds(result), *kinds(back)}
    if kind in ("constant", "swapped", "argument", "operand_order", "dynamism", "constant_method", "storage"):
        assert kinds(result) == [kind]


@pytest.mark.parametrize(
    ("old", "new", "expected", "pattern"),
    [
        ("port_chain", "port_chain_sigmoid", "op", r"op 9 \(aten::sigmoid.out\) was added after op 8"),
        ("xnn_chain", "xnn_chain_sigmoid", "op", r"op 6 \(XNNSigmoid\) was added after op 5"),
        ("vk_chain_sigmoid", "vk_chain", "op", r"op 6 \(aten.sigmoid.default\) was removed"),
        ("xnn_chain", "xnn_chain_longer", "op", r"op 4 \(XNNFullyConnected\), op 5 \(XNNTanh\) were added"),
        ("xnn_chain", "xnn_chain_rotated", "swapped swapped", r"in a ring"),
        (
            "port_qk",
            "port_kq",
            "swapped swapped",
            r"between argument 0 of op 0 .* which feeds op 1 \(aten::addmm.* op 2 ",
        ),
        ("port_qk", "port_qk_reordered", "order", r"another order"),
        ("port_skip_input", "port_skip_hidden", "wiring memory", r"argument 1 of op 4 .* was input 0, and is now op 1"),
        ("port_two_outputs", "port_two_outputs_swapped", "operand_order", r"order of the outputs"),
        ("port_cond", "port_cond_swapped", "op op", r"sin.out\) was replaced by op 3 \(aten::cos"),
        ("port_state0", "port_state1", "constant", r"16 of 16 elements"),
        ("port_conv", "port_conv_channels_last", "storage", r"order of dimensions .* \[0, 2, 3, 1\]"),
        ("xnn_conv", "port_conv", "delegation op op memory", r"aten::convolution.out\) fell off the delegate Xnn"),
        ("vk_chain", "xnn_chain", "delegation memory", r"moved from VulkanBackend"),
        ("xnn_int8", "xnn_int8_recalibrated", "constant " * 2 + "quantization " * 3, r"bias of op 1"),
        ("xnn_times_quarter", "xnn_times_whole", "argument", r"the scalar .* 0.25 -> 1.5"),
        ("xnn_slope", "port_slope", "delegation memory", r"fell off"),
        ("xnn_slope", "port_slope_steep", "argument delegation memory", r"\[0.1\] -> \[0.9\]"),
        ("../xnn/sub_ab", "../port/sub_ba", "operand_order delegation", r"operand order of op 2"),
        ("port_map", "port_map_abs", "op", r"aten::abs.out\) was added"),
        ("other_add", "other_twice", "wiring opaque memory", r"arguments of op 1"),
    ],
)
def test_further_changes(old, new, expected, pattern):
    result = diff(f"more/{old}", f"more/{new}")
    assert (result.status, kinds(result)) == ("mismatch", expected.split())
    assert re.search(pattern, result.reason)
    assert result.cause["summary"][0] == result.findings[0].message


@pytest.mark.slow
def test_no_two_different_samples_pass_and_none_needs_the_last_resort():
    programs = {path: read_program(path, [*path.with_suffix(".d").glob("*")]) for path in sorted(PTE.rglob("*.pte"))}
    stored_otherwise = re.compile(r"^(again|inline|ptd|base_et131)$")
    for old, new in random.Random(0).sample([(old, new) for old in programs for new in programs if old != new], 400):
        changes = compare_programs(programs[old], programs[new])
        names = {(path.parent, stored_otherwise.sub("base", path.stem)) for path in (old, new)}
        assert bool(changes) == (len(names) == 2), (old, new)
        assert "other" not in {change.kind for change in changes}, (old, new)


@pytest.mark.slow
def test_the_summary_and_the_command():
    done = cli("pte", "diff", PTE / "vk/base.pte", PTE / "vk/erf.pte", "--json")
    [result] = strict_json(done.stdout)["results"]
    old, new = result["details"]["summary"].values()
    assert (done.returncode, result["family"], result["comparisons"], result["timings"]) == (1, "pte", [], {})
    assert (old["ops"], old["delegate_calls"], new["ops"], new["delegate_calls"]) == (7, 1, 8, 2)
    assert (old["op_types_only_here"], new["op_types_only_here"]) == ([], ["aten::erf.out"])
    assert new["signatures_only_here"] == ["aten::erf.out(float32 4-D) -> float32 4-D"]
    assert (
        "7 of 8 constants are byte-identical"
        in cli("pte", "diff", PTE / "vk/base.pte", PTE / "vk/weight_1ulp.pte").stdout
    )
    data = "--a-data", PTE / "port/ptd.d", "--b-data", PTE / "port/ptd_weight.d"
    assert cli("pte", "diff", *[PTE / "port/ptd.pte"] * 2, *data).returncode == 1
    data = "--baseline-data", PTE / "port/ptd.d", "--candidate-data", PTE / "port/ptd.d"
    assert cli("pte", "diff", *[PTE / "port/ptd.pte"] * 2, *data).returncode == 0


def test_a_missing_or_foreign_ptd_is_unverified_unless_something_else_changed():
    for keys in ({}, {"baseline_data": PTE / "port/ptd.d"}, {"candidate_data": PTE / "xnn/ptd.d"}):
        result = diff("port/ptd", "port/ptd_weight", **keys)
        assert (result.status, result.exit_code, "-data" in result.reason) == ("unverified", 3, True)
    assert diff("xnn/base", "xnn/ptd").status == "unverified"
    assert diff("port/base", "port/ptd", candidate_data=PTE / "port/ptd.d").status == "identical"
    changed = diff("port/leaky01", "port/ptd")
    assert (changed.status, ".ptd" in findings(changed, "unverified")) == ("mismatch", True)
    assert diff("port/leaky01", "port/ptd", allow=kinds(changed)).status == "unverified"


def test_another_delegate_is_reported_as_opaque_and_compared_by_hash():
    same = diff("more/other_add", "more/other_add")
    assert (same.status, "BackendWithCompilerDemo" in findings(same, "opaque")) == ("identical", True)
    Path("other.pte").write_bytes((PTE / "more/other_add.pte").read_bytes().replace(b"aten.add", b"aten.sub"))
    [result] = compare_pte(PTE / "more/other_add.pte", "other.pte").results
    assert (result.status, kinds(result)) == ("mismatch", ["opaque"])
    weights = {"baseline_data": PTE / "port/ptd.d", "candidate_data": PTE / "port/ptd_weight.d"}
    assert "c2.weight" in diff("more/other_add", "more/other_add", **weights).reason
    assert diff("port/base", "port/base", **weights).status == "identical"


def test_only_the_allowed_kinds_pass():
    allowed = diff("vk/base", "vk/weight_big", allow=["constant"])
    assert (allowed.status, allowed.exit_code, allowed.marks) == ("close", 0, [])
    assert findings(allowed, "constant").endswith("(allowed)")
    assert diff("xnn/base", "xnn/swap", allow="constant").status == "mismatch"
    assert diff("vk/base", "vk/half", allow=["precision", "memory"]).status == "close"
    assert diff("vk/weight_big", "vk/half", allow=["precision", "memory"]).reason.endswith("no faithful cast of it.")
    assert diff("xnn/weight_big", "xnn/half", allow=["precision", "memory"]).status == "mismatch"
    assert diff("vk/base", "vk/erf", allow=["op", "memory"]).status == "mismatch"  # erf is also off the delegate
    assert diff("vk/base", "vk/erf", allow=["op", "memory", "delegation"]).status == "close"


def test_allowing_new_weights_allows_neither_a_new_scalar_nor_a_nan():
    assert diff("more/xnn_times_quarter", "more/xnn_times_whole", allow=["constant"]).status == "mismatch"
    Path("nan.pte").write_bytes((PTE / "port/base.pte").read_bytes()[:-4] + np.float32("nan").tobytes())
    for allow, status in ((["constant"], "mismatch"), (["constant", "nonfinite"], "close")):
        [result] = compare_pte(PTE / "port/base.pte", "nan.pte", allow=allow).results
        assert (result.status, "1 in being NaN or infinite" in findings(result, "constant")) == (status, True)


def test_an_input_of_another_type_is_named_even_if_nothing_reads_it():
    for unread in (False, True):
        old, new = (read_program(PTE / "more/port_two_outputs.pte") for _ in range(2))
        for method in (old.methods["forward"], new.methods["forward"]) if unread else ():
            method.inputs.append(Value("tensor", traits={"dtype": "float32", "shape": (1,)}))
        new.methods["forward"].inputs[-1].traits["dtype"] = "int32"
        [change] = compare_programs(old, new)
        assert (change.kind, f"float32 -> int32: input {int(unread)}" in change.text) == ("precision", True)


def test_two_changes_that_read_alike_have_different_marks():
    first, second = (diff("more/port_slope", f"more/port_slope_minus{each}") for each in ("", "_swapped"))
    assert first.reason == second.reason
    assert not set(second.marks) <= set(first.marks)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"allow": ["constants"]}, 'Did you mean "constant"'),
        ({"tolerance": "exact"}, "no effect unless both sides are run"),
        ({"max_slowdown": 1.5}, "no effect unless both sides are run"),
        ({"run": True, "runtime": "newest"}, "is not a version"),
        ({"run": True, "runtime": "0.7.0"}, "too old"),
        ({"run": True, "runtime": "1.5.1,torch=new"}, "Invalid version"),
        ({"run": True, "runtime": "installed,torch=2.13.0"}, "goes with a release"),
        ({"output_tolerance": {"forward": "exact"}}, "no effect unless both sides are run"),
        ({"run": True, "output_tolerance": {"forward[1]": "exact"}}, r'no output "forward\[1\]".*"forward\[0\]"'),
        *(({"run": True, key: "python="}, "one value for python") for key in RUNTIME_KEYS),
        *(({"run": True, key: ""}, f"{key}.*needs") for key in RUNTIME_KEYS),
        ({"run": True, "runtime": "python= "}, "one value for python"),
        *(({"run": True, key: ""}, f"{key}.*it is empty") for key in ("python", "send", "inputs", "etrecord")),
        *(({key: ""}, f"{key}.*it is empty") for key in ("baseline_data", "candidate_data")),
        ({"run": True, "python": "python3"}, "is for an eager baseline"),
        ({"run": True, "methods": ["forwrd"]}, 'Did you mean "forward"'),
        ({"run": True, "inputs": PTE / "port/dyn.npz"}, r"needs float32 \[1, 3, 16, 16\]"),
        ({"run": True, "etrecord": PTE / "port/base.pte"}, "is not an ETRecord"),
    ],
)
def test_bad_keys(keys, message):
    with pytest.raises(UserError, match=message):
        diff("port/base", "port/base", **keys)


def network(layers):
    """Each layer is an op's name and a seed for its weight."""
    value = first = Value("tensor", traits={"dtype": "float32", "shape": (4,)})
    ops = []
    for index, (name, seed) in enumerate(layers):
        blob = Blob(memoryview(np.float32([seed] * 4).tobytes()), "inline")
        weight = Value("tensor", traits=first.traits, constants={"data": Constant("float32", (4,), blob)})
        inputs, value = {"0": value, "1": weight}, Value("tensor", traits=first.traits)
        ops.append(Op(f"aten::{name}.out", inputs, [value], instruction=index, index=index))
    return Program(Path(), [], {"forward": Method("forward", [first], [value], ops, [], [], [], {})}, 0, [], [])


@pytest.mark.slow
@pytest.mark.parametrize("most_cells", [1 << 22, 50], ids=["whole table", "halved"])
def test_each_scattered_edit_of_a_repetitive_network_is_one_finding(most_cells, monkeypatch):
    monkeypatch.setattr(alignment, "_MOST_CELLS", most_cells)
    for seed in range(20):
        chance = random.Random(seed)
        layers = [(("mm", "add", "mm", "mul")[at % 4], at) for at in range(200)]
        edited, expected = list(layers), []
        for at in sorted(chance.sample(range(5, 200, 10), 5), reverse=True):
            new = [(chance.choice(["mm", "add", "div"]), 1000 + at), layers[at]]
            edit = chance.choice(["added", "removed", "changed"])
            edited[at : at + 1] = {"added": new, "removed": [], "changed": [(layers[at][0], -at)]}[edit]
            expected.append(edit)
        changes = compare_programs(network(layers), network(edited))
        assert sorted(re.search("added|removed|changed|$", change.text)[0] for change in changes) == sorted(expected)


def test_a_constants_gap_is_that_of_the_full_comparison():
    chance = np.random.default_rng(0)
    for size in (1, 7, 70_000, 200_000):
        for odd in (0.0, -0.0, 1e-45, 3e38, np.inf, np.nan):
            old = chance.standard_normal((size, 1), np.float32)
            new = np.where(chance.random(old.shape) < chance.choice([0, 1e-4, 1]), old[::-1], old)
            old[at := chance.integers(size)], new[at] = -odd, odd
            gap, full = measure_gap(old, new, Scratch()), compare_tensors(old, new)
            assert (gap.differing, gap.max_ulp, gap.nonfinite_mismatches) == (
                full.differing,
                full.max_ulp,
                full.nonfinite_mismatches,
            )
            assert (gap.max_abs_error, gap.worst_index) == (pytest.approx(full.max_abs_error, abs=0), full.worst_index)


def test_new_weights_do_not_account_for_a_change_of_the_graph_that_has_no_name():
    old, new = network([("mm", 1), ("add", 2)]), network([("mm", 1), ("add", 3)])
    assert [change.kind for change in compare_programs(old, new)] == ["constant"]
    new.methods["forward"].ops[1].instruction = 7
    assert [change.kind for change in compare_programs(old, new)] == ["constant", "other"]

"""Two kernels on one capture's inputs: the verdict, and the line that it names."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import bitwatch
from bitwatch import Status, UserError, compare_kernels, make_capture
from bitwatch.probes.replay.trace import dataflow

from replay_support import kernel, line_of
from support import cli

PAIRS = Path(__file__).parents[1] / "data" / "kernel-pairs"
VARIANTS = PAIRS / "variants.cu"
X, Y = np.random.default_rng(0).standard_normal((2, 256), np.float32)
needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")


def pair(name, **keys):
    [result] = compare_kernels(PAIRS / name / "capture", PAIRS / name / "a.ptx", PAIRS / name / "b.ptx", **keys).results
    return result


def kinds(result):
    return {each.kind for each in result.findings}


@pytest.mark.parametrize("name", ["eps", "fast_math", "unrolled"])
def test_each_pair_gets_its_answer_and_its_line_either_way_round(name):
    folder = PAIRS / name
    expected = json.loads((folder / "expected.json").read_text())
    for sides in (("a.ptx", "b.ptx"), ("b.ptx", "a.ptx")):
        [result] = compare_kernels(folder / "capture", *(folder / each for each in sides)).results
        assert result.status is (Status.IDENTICAL if expected["same_bits"] else Status.MISMATCH)
        assert result.cause.get("ptx_line") == next(iter(expected["ptx_lines"]), None)
        assert "vanishes_with" not in result.cause


def test_a_cause_gives_both_values_and_the_way_to_the_store():
    cause = pair("eps").cause
    assert (cause["ptx_lines"], cause["baseline_ptx_line"], cause["store_line"]) == ([95, 96], 95, 106)
    assert "1e-06 (0x358637bd), where the baseline has 1e-05 (0x3727c5ac)" in cause["summary"][1]


def test_a_tolerance_makes_small_differences_and_other_approximations_close_but_never_identical():
    for name in ("eps", "fast_math"):
        result = pair(name, tolerance={"rtol": 1e-3, "atol": 1e-3})
        assert (result.status, bool(result.cause["ptx_line"])) == (Status.CLOSE, True)
    assert "approximation" in kinds(result)
    assert [pair("fast_math", tolerance=each).status for each in ("exact", {"max_ulp": 0})] == [Status.MISMATCH] * 2


def test_a_search_that_outgrows_its_limit_names_the_store(monkeypatch):
    monkeypatch.setattr(dataflow, "MAX_VALUES", 10)
    result = pair("eps")
    assert (result.status, result.cause["kind"], result.cause["ptx_line"]) == (Status.MISMATCH, "store", 106)
    assert "more than 10 values" in result.cause_in_words[-1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capture", "old", "new"),
    [
        ("kernel-pairs/eps/capture", "mov.u32 \t%r11, 8;", "mov.u32 \t%r11, 1;"),
        ("kernel-pairs/eps/capture", "%f14, %f1, %f13;", "%f14, %f3, %f13;"),
        ("kernel-pairs/unrolled/capture", "%rd16, %rd16, 4;", "%rd16, %rd16, 0;"),
        ("captures/triton_softmax_sm89", "max.f32 \t%r32,", "min.f32 \t%r32,"),
        ("captures/triton_matmul_sm90", "%r77, %r159, 1;", "%r77, %r159, 2;"),
    ],
    ids=["lane", "operand", "stride", "maximum", "stage"],
)
def test_one_edit_is_found_even_if_its_values_are_all_among_the_baselines(capture, old, new):
    folder = PAIRS.parent / capture
    [baseline] = folder.glob("ptx/*.ptx")
    line, edited = line_of(baseline.read_text(), old), baseline.read_text().replace(old, new)
    Path("edited.ptx").write_text(edited)
    assert compare_kernels(folder, baseline, "edited.ptx", hazards="off").results[0].cause["ptx_line"] == line


def test_other_names_and_another_order_of_statements_change_neither_answer_nor_line():
    for side, expected in (("a.ptx", None), ("b.ptx", "0f358637BD")):
        lines = (PAIRS / "eps" / side).read_text().replace("%f", "%value").replace("%rd", "%wide").split("\n")
        constants = [each for each in lines if re.match(r"\tmov.* (-?\d+|0f\w+);", each)]
        rest = [each for each in lines if each not in constants]
        Path("moved.ptx").write_text(text := "\n".join([*rest[:27], *reversed(constants), *rest[27:]]))
        [result] = compare_kernels(PAIRS / "eps" / "capture", PAIRS / "eps" / "a.ptx", "moved.ptx").results
        assert (result.status.agrees, result.cause.get("ptx_line")) == (
            not expected,
            expected and line_of(text, expected),
        )


def written(baseline, candidate, **keys):
    """Two bodies, which find their element of `x` in %f1, and store %f2."""
    around = "ld.global.f32 %f1, [x_i];\n{}\nst.global.f32 [out_i], %f2;"
    texts = [kernel(around.format(each), "x out") for each in (baseline, candidate)]
    for name, text in zip(("a.ptx", "b.ptx"), texts, strict=True):
        Path(name).write_text(text)
    shutil.rmtree("capture", ignore_errors=True)
    make_capture("capture", "a.ptx", 2, [X, np.zeros_like(X)], block=128)
    return compare_kernels("capture", "a.ptx", "b.ptx", **keys).results[0], texts[1]


def test_the_same_approximations_of_the_same_values_are_identical_and_of_others_are_not():
    first = "mul.rn.f32 %f3, %f1, 2.0;\nrcp.approx.f32 %f2, %f3;"
    assert written(first, "add.rn.f32 %f9, %f1, %f1;\nrcp.approx.f32 %f2, %f9;")[0].status is Status.IDENTICAL
    result, ptx = written(first, "rcp.approx.f32 %f3, %f1;\nmul.rn.f32 %f2, %f3, 0.5;")
    assert (result.status, result.cause["kind"]) == (Status.MISMATCH, "approximation")
    assert result.cause["ptx_line"] == line_of(ptx, "rcp")
    assert not result.comparisons[0].differing


def test_an_approximation_whose_errors_vanish_in_the_trial_is_still_not_identical():
    steer = "abs.f32 %f1, %f1; sqrt.{}.f32 %f3, %f1; setp.lt.f32 %p1, %f3, 99.0; selp.f32 %f2, 1.0, 2.0, %p1;"
    assert written(steer.format("rn"), steer.format("approx"))[0].status is Status.UNVERIFIED


def test_a_difference_that_only_rounding_hides_is_no_pass_once_it_is_approximated():
    body = "mul.{}.f32 %f3, %f1, 0.3;\nex2.approx.f32 %f3, %f3; cvt.rn.bf16.f32 %h1, %f3; cvt.f32.bf16 %f2, %h1;"
    result, ptx = written(body.format("rn"), body.format("rz"))
    assert (result.status, result.cause["ptx_line"]) == (Status.UNVERIFIED, line_of(ptx, "mul.rz"))


def test_a_wider_type_is_blamed_where_it_first_computes_and_not_where_it_converts():
    narrow = "mul.rn.f32 %f3, %f1, %f1;\nadd.rn.f32 %f2, %f3, %f1;"
    result, ptx = written(
        narrow, "cvt.f64.f32 %fd1, %f1;\nfma.rn.f64 %fd2, %fd1, %fd1, %fd1;\ncvt.rn.f32.f64 %f2, %fd2;"
    )
    assert result.cause["ptx_line"] == line_of(ptx, "fma")


def test_each_launch_of_a_capture_meets_its_own_kernel_and_none_goes_unmatched():
    def module(**bodies):
        parts = [kernel(body).replace(" k(", f" {name}(") for name, body in bodies.items()]
        return parts[0] + "".join(each[each.index(".visible") :] for each in parts[1:])

    count, twice = "st.global.u32 [out_i], i;", "add.u32 i, i, i; st.global.u32 [out_i], i;"
    files = {"a": module(one=count, two=twice), "b": module(two=count, one=count), "c": module(one=count)}
    for name, text in files.items():
        Path(f"{name}.ptx").write_text(text)
    for entry in ("one", "two"):
        make_capture("capture", "a.ptx", 2, [np.ones(64, np.uint32)], block=32, entry=entry)
    results = compare_kernels("capture", "a.ptx", "b.ptx", by_block=True).results
    assert [(each.cell, each.status) for each in results] == [("one#1", "identical"), ("two#1", "mismatch")]
    assert [each["differing"] for each in results[1].details["blocks"]] == [32, 31]
    with pytest.raises(UserError, match='has no kernel "two"'):
        compare_kernels("capture", "a.ptx", "c.ptx")
    assert compare_kernels("capture", "a.ptx", "c.ptx", "one")


def test_multiplies_fuse_as_they_do_on_a_gpu_unless_told_otherwise():
    plain, rounded = (f"mul{mode}.f32 %f3, %f1, 1.7;\nadd{mode}.f32 %f2, %f3, 0.3;" for mode in ("", ".rn"))
    result, ptx = written(plain, rounded)
    assert (result.status, result.cause["ptx_line"]) == (Status.MISMATCH, line_of(ptx, "add.rn"))
    assert result.cause["vanishes_with"] == [{"fmad": False}]
    [manifest] = Path("capture").glob("replay/*/manifest.txt")
    manifest.write_text(manifest.read_text().replace("fmad true\n", ""))
    [unrecorded] = compare_kernels("capture", "a.ptx", "b.ptx").results
    assert (unrecorded.status, "fmad" in kinds(unrecorded)) == (Status.MISMATCH, True)
    assert compare_kernels("capture", "a.ptx", "b.ptx", fmad=False)
    assert compare_kernels("capture", "a.ptx,fmad=false", "b.ptx")
    assert written(plain, "fma.rn.f32 %f2, %f1, 1.7, 0.3;")[0].status is Status.IDENTICAL


def test_nan_that_is_stored_as_plain_bits_proves_nothing():
    Path("k.ptx").write_text(kernel("st.global.b32 [out_i], 0x7FFFFFFF;"))
    make_capture("capture", "k.ptx", 1, [np.zeros(32, "V4")], block=32)
    assert compare_kernels("capture", "k.ptx", "k.ptx").results[0].status is Status.UNVERIFIED


def test_parameters_that_nothing_reads_may_come_and_go_at_the_end_and_others_may_not():
    def with_more(text):
        return kernel("st.global.u32 [out_i], i;").replace("out_p)", f"out_p{text})")

    hidden = [with_more("".join(f", .param .u64 s{n}" for n in range(count))) for count in range(3)]
    for count, text in enumerate(hidden):
        Path(f"{count}.ptx").write_text(text)
    for count in range(3):
        make_capture(f"capture{count}", f"{count}.ptx", 1, [np.ones(32, np.uint32)], block=32)
        assert compare_kernels(f"capture{count}", "0.ptx", "2.ptx")
    Path("reads.ptx").write_text(hidden[1].replace("ret;", "ld.param.u64 %rd9, [s0]; ret;"))
    with pytest.raises(UserError, match="takes 16 bytes of parameters"):
        compare_kernels("capture0", "0.ptx", "reads.ptx")
    for name in ("u32", "f32"):
        Path(f"{name}.ptx").write_text(with_more(f", .param .{name} n"))
    make_capture("typed", "u32.ptx", 1, [np.ones(32, np.uint32), 7], block=32)
    with pytest.raises(UserError, match=r"parameter 1 is \.u32 of 4 bytes in the baseline, and \.f32"):
        compare_kernels("typed", "u32.ptx", "f32.ptx")
    with pytest.raises(UserError, match="takes 8 bytes of parameters"):
        compare_kernels("typed", "0.ptx", "0.ptx")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"candidate": None}, "baseline and candidate go together"),
        ({"candidate": "b.ptx,gird=2"}, 'unknown key "gird".*"grid"'),
        ({"candidate": "b.ptx,grid=two"}, "one to three whole numbers"),
        ({"candidate": "b.ptx,block=2048"}, "CUDA allows 1 to 1024"),
        ({"candidate": "b.ptx,shared=-1"}, "number of bytes"),
        ({"candidate": "b.ptx,flags=-O3"}, "go with a .cu file"),
        ({"candidate": "b.ptx,kernel=gelu"}, 'no kernel "gelu".*layer_norm'),
        ({"candidate": "c.ptx"}, "no such file"),
        ({"candidate": "../unrolled/capture"}, "holds other memory"),
        ({"blocks": [0, 0]}, "blocks does not go with a baseline"),
        ({"on": "cuda"}, 'baseline applies only with on = "cpu"'),
    ],
)
def test_a_bad_side_is_refused_with_the_reason(keys, message, monkeypatch):
    monkeypatch.chdir(PAIRS / "eps")
    with pytest.raises(UserError, match=message):
        bitwatch.replay_capture("capture", **{"baseline": "a.ptx", "candidate": "b.ptx"} | keys)


@pytest.fixture(scope="module")
def variants(tmp_path_factory):
    """Each kernel in a file of its own, which is much quicker to parse than all of them."""
    folder = tmp_path_factory.mktemp("variants")
    whole = subprocess.check_output(
        ["nvcc", "-ptx", "-lineinfo", "-arch=sm_80", VARIANTS, "-o", "/dev/stdout"], text=True
    )
    entry = r"(?ms)^\.visible \.entry (\w+)\(.*?^}\n(?=\s*(?:// \.globl|\.file))"
    for name in re.findall(entry, whole):
        (folder / f"{name}.ptx").write_text(
            re.sub(entry, lambda found, name=name: found[0] * (found[1] == name), whole)
        )
    make_capture(folder / "capture", folder / "axpy.ptx", 4, [X, Y, np.zeros(256, np.float32), 256], block=64)

    def compare(baseline, candidate, **keys):
        sides = (re.sub(r"^\w+", lambda name: f"{folder}/{name[0]}.ptx", each) for each in (baseline, candidate))
        return compare_kernels(folder / "capture", *sides, **keys).results[0]

    return compare


@needs_nvcc
@pytest.mark.slow
class TestCompiled:
    @pytest.mark.parametrize(
        "sides",
        [
            "axpy axpy_strided,grid=1,block=32",
            "axpy axpy_by_four,grid=2,block=32",
            "clamp clamp_if_needed",
            "loop loop_unrolled",
            "normed norm_reordered",
            "mirror mirror_direct",
        ],
    )
    def test_a_rewrite_with_the_same_arithmetic_is_identical(self, variants, sides):
        assert variants(*sides.split()).status is Status.IDENTICAL

    @pytest.mark.parametrize(
        "sides",
        [
            "axpy axpy_twice_rounded",
            "axpy axpy_short",
            "chain chain_in_two",
            "loop loop_unrolled_changed",
            "loop loop_one_short",
            "normed norm_scaled",
            "normed norm_precise",
            "total total_changed",
            "count count_changed",
            "leaky leaky_changed",
            "called called_changed",
            "halves halves_paired",
            "product product_changed",
        ],
    )
    def test_a_change_is_traced_to_its_line_of_source(self, variants, sides):
        baseline, candidate = sides.split()
        result = variants(baseline, candidate)
        assert result.status is Status.MISMATCH
        assert f"variants.cu:{line_of(VARIANTS.read_text(), f'// {candidate}')}" in result.cause["source_line"]

    @pytest.mark.parametrize("sides", ["axpy axpy_neighbour", "axpy axpy_misplaced", "mirror mirror_askew"])
    def test_a_wrong_index_is_traced_to_where_it_is_computed(self, variants, sides):
        cause = variants(*sides.split()).cause
        assert cause["ptx"].startswith("xor")
        assert re.search(r"It is used at .*: (ld|st)\.", " ".join(cause["summary"]))

    @pytest.mark.parametrize(
        ("sides", "status", "kind"),
        [
            ("axpy axpy_overrun", Status.CRASH, "out_of_bounds"),
            ("axpy_overrun axpy", Status.UNVERIFIED, "out_of_bounds"),
            ("mirror mirror_racing", Status.CRASH, "race"),
            ("mirror_racing mirror", Status.UNVERIFIED, "race"),
            ("axpy idle", Status.MISMATCH, "not_stored"),
            ("axpy axpy,grid=3", Status.MISMATCH, "not_stored"),
            ("zeros idle", Status.MISMATCH, "not_stored"),
            ("idle zeros", Status.MISMATCH, "store"),
            ("idle idle", Status.UNVERIFIED, None),
            ("not_a_number not_a_number", Status.UNVERIFIED, None),
        ],
    )
    def test_a_side_that_crashes_races_or_stores_no_number_is_no_pass(self, variants, sides, status, kind):
        result = variants(*sides.split())
        assert (result.status, result.cause.get("kind")) == (status, kind)

    def test_a_race_is_only_a_finding_when_asked(self, variants):
        result = variants("mirror_racing", "mirror", hazards="warn")
        assert result.status is Status.IDENTICAL
        assert any(each.message.startswith("In the baseline: A race") for each in result.findings)

    def test_atomics_that_add_the_same_numbers_in_another_order_are_close(self, variants):
        assert variants("total", "total_shuffled").status is Status.CLOSE
        assert variants("total", "total_shuffled", tolerance="exact").status is Status.MISMATCH

    def test_an_unknown_matrix_unit_is_that_of_the_target(self, variants):
        result = variants("product", "product")
        assert (result.status, result.facts["mma"], "mma" in kinds(result)) == (Status.IDENTICAL, "ampere", True)


@needs_nvcc
@pytest.mark.slow
def test_source_files_with_flags_and_mangled_names_from_the_command_line():
    Path("my kernels").mkdir()
    Path("my kernels/root.h").write_text("#define ROOT sqrtf\n")
    Path("my kernels/k.cu").write_text(
        '#include "root.h"\n__global__ void other(float *) {}\nnamespace fast {\n'
        "template <class T> __global__ void over_root(const T *a, const T *b, T *out, int n) {\n"
        "    int i = blockIdx.x * blockDim.x + threadIdx.x;\n"
        "    if (i < n) out[i] = a[i] / ROOT(b[i]);\n}\n"
        "template __global__ void over_root(const float *, const float *, float *, int);\n}\n"
    )
    folder = PAIRS / "fast_math"
    sides = "--baseline", folder / "a.ptx", "--candidate", "my kernels/k.cu,flags=--use_fast_math -DA=1"
    done = cli("replay", folder / "capture", *sides, "--json")
    [result] = json.loads(done.stdout)["results"]
    assert (done.returncode, result["facts"]["candidate_kernel"][:20]) == (1, "_ZN4fast9over_rootIf")
    assert result["cause"]["source_line"].endswith("k.cu:6")
    assert "sqrt.approx" in Path(result["cause"]["ptx_file"]).read_text().split("\n")[result["cause"]["ptx_line"] - 1]
    Path("broken.cu").write_text("__global__ void k() { missing(); }")
    with pytest.raises(UserError, match=r'broken.cu does not compile: .*"missing" is undefined'):
        compare_kernels(folder / "capture", folder / "a.ptx", "broken.cu")


def test_source_with_no_nvcc_is_unverified(monkeypatch):
    monkeypatch.setenv("PATH", "")
    [result] = compare_kernels(PAIRS / "eps" / "capture", PAIRS / "eps" / "a.ptx", VARIANTS).results
    assert (result.status, "needs nvcc" in result.reason) == (Status.UNVERIFIED, True)

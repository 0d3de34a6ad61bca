"""Only inexact values get a tolerance, so the flag must reach all that depends on its source, and nothing else."""

import numpy as np
import pytest

from bitwatch.probes.replay.machine.inexact import Inexact
from bitwatch.probes.replay.machine.memory import INEXACT_BITS

from replay_support import kernel, line_of, run_kernel

T = np.arange(32)
LOW, ALL, NONE = T < 10, T >= 0, T < 0
TOP = """.func (.reg .f32 y) second(.reg .f32 a, .reg .f32 b) { mov.f32 y, b; }
.func (.param .align 8 .b8 y[8]) swap(.param .align 8 .b8 x[8]) { .reg .f32 a, b;
ld.param.v2.f32 {a, b}, [x]; st.param.v2.f32 [y], {b, a}; }"""
SWAP = ".param .align 8 .b8 x[8], y[8]; st.param.v2.f32 [x], {rough, sure}; call (y), swap, (x);"


def source(body):
    """`rough` is approximate in the first ten threads, where %p1 holds. `sure` is exact in all."""
    start = """.reg .f32 rough, sure; .shared .align 16 .f32 s[64]; .local .align 8 .f32 l[2]; setp.lt.u32 %p1, t, 10;
    cvt.rn.f32.u32 sure, t; mov.f32 rough, sure;\n@%p1 ex2.approx.f32 rough, sure;\n"""
    return kernel(f"{start}{body} st.global.f32 [out_i], %f9;", "out spare", TOP)


def run(body):
    return run_kernel(source(body), np.zeros(32, np.float32), np.zeros(32, np.float32), fmad=True).run


def flags(body, index=0):
    [region] = [each for each in run(body).state.memory.regions if each.allocation and each.allocation.index == index]
    marks = region.marks.reshape(-1, 4) & INEXACT_BITS
    assert (marks == marks[:, :1]).all()
    return marks[:, 0]


PATHS = {
    "add.f32 %f9, rough, sure;": LOW,
    "add.f32 %f9, sure, sure;": NONE,
    "mul.f32 %f1, rough, sure; mov.f32 rough, sure; add.f32 %f9, %f1, rough;": LOW,
    "cvt.rzi.u32.f32 %r1, rough; xor.b32 %f9, %r1, t;": LOW,
    "mov.f32 %f9, rough; setp.lt.u32 %p2, t, 4; @%p2 mov.f32 %f9, 1.0;": LOW & (T >= 4),
    "mov.f32 %f9, sure; setp.lt.u32 %p2, t, 4; @%p2 bra L; mov.f32 %f9, rough; L:": LOW & (T >= 4),
    "setp.lt.u32 %p2, t, 4; selp.f32 %f9, sure, rough, %p2;": LOW & (T >= 4),
    "sub.s32 %r1, t, 4; slct.f32.s32 %f9, sure, rough, %r1;": T < 4,
    "setp.gt.f32 %p2, rough, 3.0; selp.f32 %f9, sure, 1.0, %p2;": LOW,
    "shfl.sync.bfly.b32 %f9, rough, 8, 31, -1;": LOW[T ^ 8],
    "shfl.sync.idx.b32 %f9, rough, 20, 31, -1;": NONE,
    "setp.lt.u32 %p2, t, 16; selp.b32 %r1, 0xFFFF, 0xFFFF0000, %p2; redux.sync.max.u32 %f9, rough, %r1;": T < 16,
    "st.shared.f32 s[t], rough; bar.sync 0; ld.shared.f32 %f9, s[t+3];": T < 7,
    "st.shared.f32 s[t], rough; st.shared.f32 s[t], sure; ld.shared.f32 %f9, s[t];": NONE,
    "st.local.v2.f32 [l], {rough, sure}; ld.local.v2.f32 {%f9, %f1}, [l];": LOW,
    "st.local.v2.f32 [l], {rough, sure}; ld.local.v2.f32 {%f1, %f9}, [l];": NONE,
    "st.local.f32 [l], sure; st.local.u8 [l+3], rough; ld.local.f32 %f9, [l];": LOW,
    "st.global.f32 [spare_i], rough; cp.async.ca.shared.global s[t], [spare_i], 4; ld.shared.f32 %f9, s[t];": LOW,
    "st.global.f32 [out_i], rough; mov.f32 %f9, sure;": NONE,
    "st.global.f32 [spare_i], rough; ld.f32 %f9, [spare];": ALL,
    "call (%f9), second, (sure, rough);": LOW,
    "call (%f1), second, (sure, rough); call (%f9), second, (rough, sure);": NONE,
    f"{SWAP} ld.param.f32 %f9, [y+4];": LOW,
    f"{SWAP} ld.param.f32 %f9, [y];": NONE,
}


@pytest.mark.parametrize("body", PATHS)
def test_the_flag_follows_the_value_and_no_other(body):
    np.testing.assert_array_equal(flags(body), PATHS[body] * Inexact.APPROXIMATE.value)


@pytest.mark.parametrize(
    ("update", "in_result", "in_memory"),
    [
        ("add.f32 %f9, [spare], sure;", Inexact.FLOAT_ATOMIC, Inexact.FLOAT_ATOMIC),
        ("add.u32 %f9, [spare], t;", Inexact.ORDER, 0),
        ("max.noftz.v2.f16 {%h1, %h2}, [spare], {%h3, %h3}; mov.b32 %f9, {%h1, %h2};", Inexact.ORDER, 0),
        ("max.s32 %f9, [spare], rough;", Inexact.ORDER | Inexact.APPROXIMATE, Inexact.APPROXIMATE),
        ("exch.b32 %f9, [spare], t;", Inexact.ORDER, Inexact.ORDER),
    ],
)
def test_atomics_flag_what_hangs_on_their_order(update, in_result, in_memory):
    assert set(flags(f"atom.global.{update}")) == {in_result}
    assert flags(f"atom.global.{update}", 1).tolist() == [in_memory] + [0] * 31


def test_only_sources_that_ran_are_recorded():
    body = "setp.gt.u32 %p2, t, 99; @%p2 sin.approx.f32 %f9, sure;"
    assert run(body).state.inexact_sources == {(Inexact.APPROXIMATE, "ex2.approx.f32"): line_of(source(body), "ex2")}

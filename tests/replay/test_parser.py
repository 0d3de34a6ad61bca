"""PTX as people write it, and as they break it."""

import random
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from bitwatch.probes.errors import UserError
from bitwatch.probes.replay.capture.reader import list_launches, read_launch
from bitwatch.probes.replay.capture.writer import Buffer, Picture, write_launch
from bitwatch.probes.replay.executor.simulation import Settings, simulate_launch
from bitwatch.probes.replay.ptx.parser import parse_module

from replay_support import kernel, line_of, run_kernel

# Each leaves its value in %r9.
LEGAL = {
    "mov.u32 %r9, 0x1F + 017 + 0b11 + 0X00000000000000000010U;": 31 + 15 + 3 + 16,
    "mov.u32 %r9, (1 << 4 | 3) * -2 + ~0 + !5 + (2 > 1 ? 7 : 9) + WARP_SZ;": -38 - 1 + 7 + 32,
    "mov.u32 %r9, -7 / 2 + (-8 >> 1) + ((.u64)-8 >> 60);": -3 - 4 + 15,
    "mov.f32 %r9, 0F3FC00000;": 0x3FC00000,
    "mov.f32 %r9, -1.5e1;": 0xC1700000,
    "mov.f32 %r9, .5 + 1. / 4.0;": 0x3F400000,
    "mov.f32 %r9, 0d3FF0000010000001;": 0x3F800001,
    "mov.f64 %fd1, 0f3FC00000; mov.b64 {_, %r9}, %fd1;": 0x3FF80000,
    "mov.b32 %r9, {1, 2};": 0x20001,
    "mov .u32\t%r9 ,7 ;add.u32/* between */%r9,%r9,// to the end\n1;": 8,
    "mov\n.u32\n%r9,\n%ntid .x\n;": 1,
    ".reg .u32 a, $b, _c; mov.u32 a, 1; add.u32 $b, a, 2; add.u32 _c, $b+1, 0; mov.u32 %r9, _c;": 4,
    "mov.u32 %r9, 1; { .reg .u32 %r9; mov.u32 %r9, 2; L: } { L: }": 1,
    ".reg .v4 .u32 v; mov.v4.u32 v, %ntid; add.u32 v.w, v.r, v.y; mov.u32 %r9, v.a;": 2,
    "mov.pred %p1, 1; @ ! %p1 exit; selp.u32 %r9, 4, 5, !%p1;": 5,
    "st.b32.volatile.global [ out + 0 ], 6; ld.u32.global %r9, [out].unified;": 6,
    ".shared .u32 a[4]; mov.u32 %r1, 1; st.shared.u32 a[2], 3; ld.shared.u32 %r9, a[%r1 + 1];": 3,
    ".local .u16 a[4]; mov.u32 %r1, 3; mov.u32 %r2, a[%r1]; mov.u32 %r3, a[1]; sub.u32 %r9, %r2, %r3;": 4,
    ".const .u32 g[][2] = {{1}, {3, 4}}; ld.const.u32 %r9, [g + 2 * 4];": 3,
    "T: .branchtargets A<2>; mov.u32 %r1, 1; brx.idx %r1, T; A0: exit; A1: mov.u32 %r9, 9;": 9,
    '.pragma "nounroll"; mov.u32 %r9, 2;': 2,
}
ILLEGAL = {
    "mov.u32 %r9, 1\nret;": 'expected ";"',
    "mov.u32 %r9 1;": 'expected ";"',
    "mov.u32 %r9, ;": "expected an operand",
    "mov.u32 %r9, 0x;": "not a number",
    "mov.u32 %r9, 089;": "not a number",
    "mov.u32 %r9, 1 / 0;": "divided by zero",
    "mov.f32 %f1, 3;": "no .f32 constant",
    "mov.u32 %r9, 1.5;": "floating-point constant",
    "mov.u32 %r40, 1;": "%r40 is not a declared register",
    "mov.u32 %r9, nothing;": "nothing is not declared",
    "mov.u64 %r9, 1;": "%r9 is .b32",
    "add.u32 %r9, 1;": "takes 3 operands",
    "ld.global.u32 %r9, out;": "brackets",
    "ld.global.v2.u32 {%r9}, [out];": "needs 2 elements",
    "@%r1 ret;": "%r1 is .b32",
    "bra nowhere;": "nowhere is not defined",
    "L: L: ret;": "defined twice",
    "call missing;": "not declared",
    ".reg .u32 a; .reg .u32 a;": "already declared",
    ".reg .u32 a = 4;": "no initial value",
    ".const .u32 g[1] = {1, 2};": "more initial values",
    ".shared .align 3 .b8 s[4];": "power of two",
    "trap 1;": "takes 0 operands",
}


def storing(body):
    return kernel(f"{body}\nst.global.b32 [out], %r9;")


@pytest.mark.parametrize(("body", "value"), LEGAL.items())
def test_spellings(body, value):
    assert run_kernel(storing(body), np.zeros(1, np.uint32), block=1).arrays[0][0] == value % (1 << 32)


@pytest.mark.parametrize(("body", "problem"), ILLEGAL.items())
def test_a_mistake_names_the_file_and_the_line(body, problem):
    ptx = storing(body)
    line = line_of(ptx, "mad.lo.u32 i") + 1
    with pytest.raises(UserError, match=rf"\.ptx, line {line}: .*{re.escape(problem)}"):
        run_kernel(ptx, np.zeros(1, np.uint32))


@pytest.mark.skipif(not shutil.which("ptxas"), reason="needs ptxas")
def test_ptxas_draws_the_same_line():
    for body in [*LEGAL, *ILLEGAL]:
        Path("k.ptx").write_text(storing(body))
        done = subprocess.run(["ptxas", "-arch=sm_90", "k.ptx"], capture_output=True, text=True)
        assert (done.returncode == 0) == (body in LEGAL), (body, done.stderr)


def test_a_file_from_windows_keeps_its_line_numbers():
    ptx = kernel("/* café\n\n*/ .loc 1 7 1\nst.global.u32 [out+4], 1;", top='.file 1 "C:\\a//b.cu", 5, 6')
    with pytest.raises(Exception, match=re.escape(f"PTX line {line_of(ptx, 'out+4')} (C:\\a//b.cu:7)")):
        run_kernel("\ufeff" + ptx.replace("\n", "\r\n") + "\0", np.zeros(1, np.uint32))


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (".entry k() {" + "{" * 100_000, "limit of 64"),
        (".global .u32 x = " + "(" * 100_000, "limit of 64"),
        (".global .u32 x = " + "-" * 100_000, "limit of 64"),
        (".global .u64 x[1 << 40];", "limit of 4 GiB"),
        (".global .u64 x = " + "9" * 100_000 + ";", "at most 64 bits"),
        (".entry k() { T: .branchtargets L<999999999999>; }", "4,096 names"),
        (".entry k() { /* ret; }", "expected"),
        (".version\n.target sm_90", "expected"),
    ],
    ids=range(8),
)
def test_what_is_too_deep_or_large_is_refused(text, problem):
    with pytest.raises(UserError, match=problem):
        parse_module(text, Path("k.ptx"))


EVERYTHING = kernel(
    """.shared .align 16 .b8 s[256]; .local .align 8 .b8 l[16]; .reg .v2 .u32 v; .reg .b128 wide;
mov.u32 %r1, s; mad.lo.u32 %r2, t, 4, %r1; st.shared.u32 [%r2], t; bar.sync 0;
ld.const.v2.u32 v, [table]; st.local.v2.u32 [l+8], {v.x, t}; ld.global.u64 %rd1, [pointers+8];
setp.lt.u32 %p1|%p2, t, 5; @!%p1 bra OVER; atom.global.add.u32 %r3, [out], 1; OVER:
shfl.sync.down.b32 %r4|%p3, %r3, 1, 31, -1; vote.sync.ballot.b32 %r5, !%p3, -1; match.any.sync.b32 %r6, t, -1;
redux.sync.add.u32 %r7, t, -1; bar.red.popc.u32 %r8, 1, 32, %p1; cp.async.ca.shared.global [%r2], [out_i], 4, 2;
{ .param .b32 a; .param .b32 b; st.param.b32 [a], t; P: .callprototype (.param .b32 _) _ (.param .b32 _);
call (b), %rd1, (a), P; call.uni (b), f, (a); ld.param.b32 %r9, [b]; }
cvt.rn.f32.u32 %f1, t; mul.f32 %f2, %f1, 1.5; add.f32 %f3, %f2, 0f3F800000; ex2.approx.f32 %f4, %f3;
selp.f32 %f5, %f4, %f1, %p1; mov.b32 {%h1, %h2}, %f5; mov.b128 wide, {%rd1, out}; st.shared.b128 [s], wide;
tex.2d.v4.f32.f32 {%f6, %f7, %f8, %f9}, [picture, {%f1, %f2}]; sust.b.2d.b32.zero [canvas, {%r2, t}], {%f6};
mbarrier.init.shared.b64 [s+128], 32; mbarrier.arrive.shared.b64 %rd2, [s+128]; alloca.u64 %rd3, 8, 8;
WAIT: mbarrier.try_wait.shared.b64 %p4, [s+128], %rd2; @!%p4 bra WAIT; red.shared.max.s32 [%r1], t;
cp.async.bulk.global.shared::cta.bulk_group [out], [s], 16; cvta.shared.u64 %rd4, s; ld.u8 %r10, [%rd4+1];
and.b32 %r11, t, 1; T: .branchtargets A, B; brx.idx %r11, T; A: ld.shared.u8 %r9, s[t];
B: st.global.u32 [out_i], %r9;""",
    "out picture canvas",
    """.const .align 8 .u32 table[2] = {1, 2 + 3};
.func (.param .b32 y) f(.param .b32 x) { .reg .b32 r; ld.param.b32 r, [x]; st.param.b32 [y], r; ret; }
.global .u64 pointers[2] = {generic(table), f};""",
)


def mutated(chance, pieces):
    pieces, words = list(pieces), [index for index, each in enumerate(pieces) if each.strip()]
    odd = ["-1", "0", "4294967295", "99999999999", "1.5", "_", "{t, t}", "[t]", "()", "%p1", "out", "s", "f", "k"]
    for _ in range(chance.choice([1, 1, 2])):
        at = chance.choice(words)
        # One of the same sort mostly gets past the parser, to the decoder and the machine.
        alike = [pieces[index] for index in words if pieces[index][:1] == pieces[at][:1]]
        others = chance.choice([alike, alike, odd, odd, [""], pieces, [pieces[at] + each for each in alike]])
        pieces[at] = chance.choice(others)
    return "".join(pieces)


@pytest.mark.parametrize("rounds", [300, pytest.param(10_000, marks=pytest.mark.full)])
def test_mutated_ptx_runs_or_stops_or_is_refused(rounds):
    texels = np.ones((2, 2, 1), np.float32)
    arguments = [Buffer(bytes(128)), Picture("texture", texels, bilinear=True), Picture("surface", texels)]
    write_launch(Path("capture"), "k", EVERYTHING, 1, 32, arguments)
    launch, chance = read_launch(list_launches(Path("capture"))[0]), random.Random(rounds)

    def outcome(ptx):
        try:
            module = parse_module(ptx, Path("k.ptx"))
            stop = simulate_launch(launch, module, Settings(fmad=True, max_steps=20_000)).stop
        except UserError as error:
            assert re.search(r"k\.ptx, line \d+: ", str(error))
            return "refused"
        return "stopped" if stop else "ran"

    assert outcome(EVERYTHING) == "ran"
    pieces = re.findall(r"[.%]?[\w:]*\w|.", EVERYTHING, re.DOTALL)
    assert {outcome(mutated(chance, pieces)) for _ in range(rounds)} == {"ran", "stopped", "refused"}
    assert {outcome(EVERYTHING[:end]) for end in range(0, len(EVERYTHING) - 2, 67)} == {"refused"}

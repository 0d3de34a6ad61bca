import re

import numpy as np
import pytest

from bitwatch.probes.errors import UserError
from bitwatch.probes.replay.instructions.table import INSTRUCTIONS
from bitwatch.probes.replay.machine.faults import Stop

from replay_support import kernel, line_of, run_kernel

TOP = ".const .u32 c[2] = {1, 2}; .func f() {}"
ROOM = ".shared .align 16 .b8 s[64]; .local .align 8 .b8 l[16];"


def stop_of(body, grid=1, block=32):
    ptx = kernel(f"{ROOM} {body}", top=TOP)
    with pytest.raises(Stop) as caught:
        run_kernel(ptx, np.zeros(30, np.uint32), grid=grid, block=block)
    assert caught.value.site.line == line_of(ptx, "// here")
    assert f"line {caught.value.site.line}" in str(caught.value)
    return caught.value


@pytest.mark.parametrize(
    ("statement", "kind"),
    [
        ("ld.global.u32 %r1, [out+120]", "out_of_bounds"),
        ("ld.global.v4.u32 {%r1, %r2, %r3, %r4}, [out+112]", "out_of_bounds"),
        ("st.global.u8 [out+-1], 0", "out_of_bounds"),
        ("st.u32 [0], 0", "out_of_bounds"),
        ("st.u32 [-4], 0", "out_of_bounds"),
        ("st.u32 [c], 0", "out_of_bounds"),
        ("ld.const.u32 %r1, [c+8]", "out_of_bounds"),
        ("ld.param.u32 %r1, [out_p+8]", "out_of_bounds"),
        ("ld.shared.u32 %r1, [s+64]", "out_of_bounds"),
        ("st.shared.u32 [s+-4], 0", "out_of_bounds"),
        ("st.local.u32 [l+16], 0", "out_of_bounds"),
        ("red.global.add.u32 [out+120], 1", "out_of_bounds"),
        ("red.add.u32 [l], 1", "out_of_bounds"),
        ("cp.async.ca.shared.global [s], [out+112], 16", "out_of_bounds"),
        ("cp.async.bulk.global.shared::cta.bulk_group [out], [s], 24", "out_of_bounds"),
        ("brx.idx t, T", "out_of_bounds"),
        ("ld.global.u16 %r1, [out+1]", "misaligned"),
        ("st.global.v2.u32 [out+4], {t, t}", "misaligned"),
        ("ld.shared.u64 %rd1, [s+4]", "misaligned"),
        ("atom.add.u64 %rd1, [out+4], 1", "misaligned"),
        ("cp.async.cg.shared.global [s], [out+8], 16, 4", "misaligned"),
        ("bar.sync t", "bad_barrier"),
        ("bar.sync 0, t", "bad_barrier"),
        ("mbarrier.arrive.shared.b64 _, [s]", "bad_barrier"),
        ("trap", "trap"),
    ],
)
def test_a_crash_names_the_line_and_the_thread(statement, kind):
    stop = stop_of(f"T: .branchtargets L; L: setp.eq.u32 %p1, i, 137;\n@%p1 {statement}; // here", 3, 50)
    assert (stop.kind, stop.is_crash) == (kind, True)
    assert "block 2,0,0, thread 37,0,0" in str(stop)


def test_the_first_thread_out_of_bounds_is_named_by_its_coordinates():
    body = "mov.u32 %r1, %tid.y; mad.lo.u32 %r1, %r1, 7, t; mad.wide.u32 %rd1, %r1, 4, out;\nst.u32 [%rd1], 0; // here"
    stop = stop_of(body, block=(7, 6))
    assert stop.site.thread == (2, 4, 0)
    assert "offset 120 of the 120 of alloc 0" in str(stop)


@pytest.mark.parametrize(
    ("first", "others", "boundary"),
    [
        ("bar.sync 0", "bar.sync 1", 32),
        ("barrier.sync 0", "barrier.sync 1", 7),
        ("bar.sync 0, 96", "bar.sync 0, 96", 32),
        ("shfl.sync.up.b32 %r1, t, 1, 0, -1", "bar.sync 0", 7),
        ("vote.sync.any.pred %p2, %p1, -1", "bar.warp.sync -1", 7),
    ],
)
def test_a_deadlock_names_who_waits_where(first, others, boundary):
    body = f"setp.lt.u32 %p1, i, 64; @%p1 exit; setp.lt.u32 %p1, t, {boundary};\n@%p1 {first}; // here\n@!%p1 {others};"
    stop = stop_of(body, 2, 64)
    assert (stop.kind, stop.site.block, stop.site.thread) == ("deadlock", (1, 0, 0), (0, 0, 0))
    assert f"wait at line {stop.site.line + 1}" in str(stop)


@pytest.mark.parametrize(
    "statement",
    [
        "frobnicate.b32 %r1, t",
        "red.async.relaxed.cluster.shared::cluster.mbarrier::complete_tx::bytes.add.u32 [s], t, [s]",
        "tex.3d.v4.f32.s32 {%f1, %f2, %f3, %f4}, [out, {t, t, t, t}]",
        "tex.2d.v4.f32.s32 {%f1, %f2, %f3, %f4}, [out, {t, t}]",
        "mov.u32 %r1, %smid",
    ],
)
def test_what_is_not_supported_stops_the_launch_once_a_thread_gets_there(statement):
    stop = stop_of(f"setp.eq.u32 %p1, t, 9;\n@%p1 {statement}; // here")
    assert (stop.kind, stop.is_crash, stop.site.thread) == ("unsupported", False, (9, 0, 0))
    unreached = kernel(f"{ROOM} setp.eq.u32 %p1, t, 99; @%p1 {statement}; st.global.u32 [out], 1;")
    assert run_kernel(unreached, np.zeros(1, np.uint32)).arrays[0] == 1


SOUND = """activemask.b32 t; alloca.u64 %rd1, 8; applypriority.global.L2::evict_normal [out], 128;
atom.add.u32 t, [out], 1; bar.sync 0; bar.warp.sync -1; barrier.red.or.pred %p1, 0, %p1; bra L; brx.idx 0, T; call f;
cp.async.wait_all; cp.async.ca.shared.global [s], [out], 4; cp.async.mbarrier.arrive.shared.b64 [s+8];
cp.async.bulk.global.shared::cta.bulk_group [out], [s], 16; createpolicy.fractional.L2::evict_last.b64 %rd1;
cvta.shared.u64 %rd1, s; elect.sync t|%p1, -1; exit; fence.sc.gpu; griddepcontrol.wait; isspacep.local %p1, out;
ld.u32 t, [out]; ldu.u32 t, [out]; match.any.sync.b32 t, t, -1; mbarrier.inval.shared.b64 [s]; membar.gl; mov.u32 t, 1;
nanosleep.u32 1; pmevent 1; prefetch.L2 [out]; prefetchu.L1 [out]; red.or.b32 [out], 1; redux.sync.or.b32 t, t, -1; ret;
setmaxnreg.inc.sync.aligned.u32 64; shfl.sync.up.b32 t, t, 1, 0, -1; st.u32 [out], t; stackrestore.u64 %rd1;
stacksave.u64 %rd1; vote.sync.all.pred %p1, %p1, -1; add.u32 t, t, 1; selp.u32 t, t, 1, %p1"""


@pytest.mark.parametrize("statement", [each.strip() for each in SOUND.split(";")])
def test_one_modifier_too_many_is_never_ignored(statement):
    body = "mbarrier.init.shared.b64 [s+8], 1; T: .branchtargets L;\n{}; // here\nL:".format
    run_kernel(kernel(ROOM + body(statement), top=TOP), np.zeros(30, np.uint32))
    assert stop_of(body(re.sub(r"^\S+", r"\g<0>.novel", statement))).kind == "unsupported"


def test_no_opcode_runs_with_an_unknown_modifier():
    for opcode in INSTRUCTIONS:
        with pytest.raises((Stop, UserError), match=rf"{opcode}\.novel"):
            run_kernel(kernel(f"{opcode}.novel;"), np.zeros(1, np.uint32))


@pytest.mark.parametrize(("space", "limit"), [("shared", "1,048,576"), ("local", "524,288")])
def test_more_memory_than_any_gpu_has_is_refused(space, limit):
    with pytest.raises(UserError, match=f"over the limit of {limit}"):
        run_kernel(kernel(f".{space} .b8 x[1 << 31]; st.{space}.u8 [x], 1;"), np.zeros(1, np.uint32))


@pytest.mark.parametrize("statement", [each.strip() for each in SOUND.split(";")])
def test_operands_too_many_are_a_syntax_error(statement):
    more = f"{statement}{',' * (' ' in statement)} t, t, t, t, t"
    with pytest.raises(UserError, match="line 8"):
        run_kernel(kernel(f"{ROOM} T: .branchtargets L; L: {more};", top=TOP), np.zeros(30, np.uint32))

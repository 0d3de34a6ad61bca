import numpy as np
import pytest

from bitwatch.probes.replay.machine.faults import Stop

from replay_support import kernel, run_kernel


def ran(body, top, **launch):
    return run_kernel(kernel(f"{body} st.global.u32 [out_i], %r9;", top=top), np.zeros(32, np.uint32), **launch)


def words(body, top):
    return ran(body, top).arrays[0].tolist()


def test_registers_and_constants_pass_and_the_caller_keeps_its_own():
    top = """.func (.reg .u32 low, .reg .u32 high) split(.reg .u32 x, .reg .u32 by) {
    .reg .u32 %r1; rem.u32 low, x, by; div.u32 high, x, by; mov.u32 %r1, 0; mov.u32 x, 0; }"""
    body = """mov.u32 %r1, 1000; setp.gt.u32 %p1, t, 3; mov.b64 {%r2, %r3}, 0; @%p1 call (%r2, %r3), split, (t, 5);
    mad.lo.u32 %r9, %r2, %r1, %r3; mad.lo.u32 %r9, t, 10, %r9;"""
    assert words(body, top) == [(1000 * (t % 5) + t // 5) * (t > 3) + 10 * t for t in range(32)]


def test_structs_pass_by_value_from_two_places():
    top = """.func (.param .align 8 .b8 y[16]) turn(.param .align 4 .b8 x[8]) { .reg .b32 a, b; .reg .b64 p;
    ld.param.u32 a, [x]; mov.u64 p, x; ld.local.s8 b, [p+5]; st.param.v2.u32 [y+8], {b, a}; ret; }"""

    def call(byte):
        return f"""{{ .param .align 4 .b8 x[8]; .param .align 8 .b8 y[16]; st.param.u32 [x], t;
        st.param.u8 [x+5], {byte}; call (y), turn, (x); ld.param.v2.u32 {{%r1, %r2}}, [y+8]; }}"""

    body = f"setp.lt.u32 %p1, t, 9; @%p1 bra A; {call(-2)} sub.u32 %r9, %r2, %r1; bra B; A: {call(3)}"
    assert words(f"{body} mul.lo.u32 %r9, %r2, %r1; B:", top) == [3 * t if t < 9 else t + 2 for t in range(32)]


def test_each_depth_of_a_recursion_has_its_registers_and_frame():
    top = """.func (.reg .u32 y) sum(.reg .u32 n) { .local .u32 kept; .reg .u32 m; .reg .pred p;
    mov.u32 y, 0; setp.eq.u32 p, n, 0; @p ret; st.local.u32 [kept], n; sub.u32 m, n, 1; call (y), sum, (m);
    ld.local.u32 m, [kept]; mad.lo.u32 y, m, n, y; }"""
    assert words("call (%r9), sum, (t);", top) == [t * (t + 1) * (2 * t + 1) // 6 for t in range(32)]


def test_an_indirect_call_takes_each_thread_to_its_function():
    top = """.func (.reg .u32 y) more(.reg .u32 x) { add.u32 y, x, 100; }
    .func (.reg .u32 y) gone(.reg .u32 x) { exit; } .func (.reg .u32 y) same(.reg .u32 x);
    .alias same, more; .global .u64 table[3] = {more, gone, same};"""
    body = """rem.u32 %r1, t, 3; ld.global.u64 %rd1, table[%r1]; P: .callprototype (.reg .u32 _) _ (.reg .u32 _);
    call (%r9), %rd1, (t), P;"""
    assert words(body, top) == [0 if t % 3 == 1 else t + 100 for t in range(32)]


def test_threads_at_different_depths_meet_at_a_shuffle():
    top = """.func (.reg .u32 y) swap(.reg .u32 x) { shfl.sync.bfly.b32 y, x, 1, 31, -1; bar.warp.sync -1; }
    .func (.reg .u32 y) outer(.reg .u32 x) { call (y), swap, (x); }"""
    body = "and.b32 %r1, t, 1; setp.eq.u32 %p1, %r1, 0; @%p1 call (%r9), swap, (t); @!%p1 call (%r9), outer, (t);"
    assert words(body, top) == [t ^ 1 for t in range(32)]


def test_alloca_gives_fresh_aligned_room_that_stackrestore_takes_back():
    body = """alloca.u64 %rd1, 5; st.local.u32 [%rd1], t; mov.u32 %r1, 0;
    L: stacksave.u64 %rd3; alloca.u64 %rd2, 1000, 16; st.local.v2.u64 [%rd2], {-1, -1}; stackrestore.u64 %rd3;
    add.u32 %r1, %r1, 1; setp.lt.u32 %p1, %r1, 40; @%p1 bra L; ld.local.u32 %r9, [%rd1];"""
    assert words(body, "") == list(range(32))
    with pytest.raises(Stop, match="no more than 16 KiB"):
        words(body.replace("stackrestore.u64 %rd3;", ""), "")


def test_printf_is_noted():
    top = ".extern .func (.param .b32 n) vprintf(.param .b64 a, .param .b64 b);"
    result = ran(".param .b32 n; .param .b64 a, b; call (n), vprintf, (a, b); mov.u32 %r9, 4;", top)
    assert set(result.arrays[0]) == {4}
    assert "not reproduced" in result.run.state.notes["printf"]


@pytest.mark.parametrize(
    ("top", "block", "kind", "words"),
    [
        (".func f() { call f; }", 32, "stack_overflow", "1,024 calls"),
        (".func f() { .local .b8 room[100000]; call f; }", 32, "stack_overflow", "512 KiB"),
        (".func f() { .local .b8 room[140000]; call f; }", 1024, "unsupported", "256 MiB"),
        (".extern .func f();", 32, "unsupported", "f is not defined"),
        (".extern .func __assertfail(); .func f() { call __assertfail; }", 32, "trap", "fails an assertion"),
    ],
)
def test_a_call_that_cannot_be_made_stops_the_launch(top, block, kind, words):
    with pytest.raises(Stop, match=words) as caught:
        ran("call f;", top, block=block)
    assert caught.value.kind == kind

import numpy as np
import pytest

from replay_support import kernel, run_kernel


def words(body, block, grid=2):
    ptx = kernel(f".shared .u32 s[256]; .shared .b64 b; mov.u32 %r9, 0; {body} st.global.u32 [out_i], %r9;")
    return run_kernel(ptx, np.zeros((grid, block), np.uint32), grid=grid, block=block).arrays[0]


def places(block):
    return np.arange(2 * block).reshape(2, block)


@pytest.mark.parametrize("barrier", ["bar.sync 0", "barrier.sync 3", "barrier.cta.sync.aligned 15", "bar.sync 1, 96"])
def test_threads_that_come_first_in_the_text_wait_for_the_others(barrier):
    body = f"""setp.ge.u32 %p1, t, 64; @%p1 bra WRITE; {barrier}; and.b32 %r1, t, 7; ld.shared.u32 %r9, s[%r1+64];
    bra END; WRITE: st.shared.u32 s[t], i; {barrier}; END:"""
    np.testing.assert_array_equal(words(body, 80)[:, :64], np.tile(places(80)[:, 64:72], 8))


def test_a_barrier_is_freed_when_the_threads_that_it_lacks_exit():
    body = """setp.ge.u32 %p1, t, 20; @%p1 bra GO; bar.sync 0; ld.shared.u32 %r9, s[t+40]; bra END;
    GO: st.shared.u32 s[t], i; exit; END:"""
    np.testing.assert_array_equal(words(body, 64)[:, :20], places(64)[:, 40:60])


def test_a_producer_and_a_consumer_take_turns_at_named_barriers():
    body = """mov.u32 %r1, 0; setp.ge.u32 %p1, t, 64; @%p1 bra END; setp.ge.u32 %p1, t, 32; @%p1 bra GIVE;
    TAKE: bar.sync 1, 64; ld.shared.u32 %r2, s[t+32]; bar.arrive 2, 64; mad.lo.u32 %r9, %r9, 3, %r2;
    add.u32 %r1, %r1, 1; setp.lt.u32 %p1, %r1, 3; @%p1 bra TAKE; bra END;
    GIVE: add.u32 %r2, i, %r1; st.shared.u32 s[t], %r2; bar.arrive 1, 64; bar.sync 2, 64;
    add.u32 %r1, %r1, 1; setp.lt.u32 %p1, %r1, 3; @%p1 bra GIVE; END: bar.sync 0;"""
    given = places(96)[:, 32:64]
    np.testing.assert_array_equal(words(body, 96)[:, :32], 9 * given + 3 * (given + 1) + given + 2)


@pytest.mark.parametrize(("reduction", "expected"), [("popc", np.sum), ("and", np.all), ("or", np.any)])
@pytest.mark.parametrize(("operands", "group"), [("0", 128), ("%r1, 64", 64)])
def test_reductions(reduction, expected, operands, group):
    statement = f"bar.red.{reduction}.{'u32 %r9' if reduction == 'popc' else 'pred %p2'}, {operands}, !%p1;"
    body = f"shr.u32 %r1, t, 6; setp.ge.u32 %p1, i, 140; mov.pred %p2, 0; {statement} @%p2 mov.u32 %r9, 1;"
    votes = places(128).reshape(-1, group) < 140
    np.testing.assert_array_equal(words(body, 128).ravel(), expected(votes, axis=1).repeat(group))


def test_a_reduction_leaves_out_threads_that_have_exited():
    body = "setp.ge.u32 %p1, t, 37; @%p1 exit; bar.red.and.pred %p2, 0, !%p1; @%p2 bar.red.popc.u32 %r9, 0, %p2;"
    assert words(body, 70).tolist() == [[37] * 37 + [0] * 33] * 2


@pytest.mark.parametrize("wait", ["test_wait.shared.b64 %p1, [b], %rd1", "try_wait.parity.b64 %p1, [%rd2], %r2, 99"])
def test_an_mbarrier_holds_threads_phase_after_phase(wait):
    meet = """{{ mbarrier.arrive.release.cta.shared::cta.b64 %rd1, [b]; L: mbarrier.{}; @!%p1 bra L;
    xor.b32 %r2, %r2, 1; }}""".format
    body = f"""mbarrier.init.shared.b64 [b], 48; cvta.shared.u64 %rd2, b; bar.sync 0; mov.u32 %r2, 0; mov.u32 %r1, 0;
    ROUND: setp.ge.u32 %p2, t, 24; @%p2 bra GIVE; {meet(wait)} ld.shared.u32 %r3, s[t+24]; add.u32 %r9, %r9, %r3;
    {meet(wait)} bra NEXT; GIVE: add.u32 %r3, i, %r1; st.shared.u32 s[t], %r3; {meet(wait)} {meet(wait)}
    NEXT: add.u32 %r1, %r1, 1; setp.lt.u32 %p2, %r1, 3; @%p2 bra ROUND;"""
    np.testing.assert_array_equal(words(body, 48)[:, :24], 3 * places(48)[:, 24:] + 3)


@pytest.mark.parametrize(
    ("count", "operations", "phases"),
    [
        (33, "mbarrier.arrive.shared.b64 _, [b];", 0),
        (32, "mbarrier.arrive.shared.b64 _, [b];", 1),
        (10, "mbarrier.arrive.shared.b64 _, [b];", 3),
        (64, "mbarrier.arrive.shared.b64 _, [b], 2;", 1),
        (32, "cp.async.mbarrier.arrive.shared.b64 [b];", 0),
        (32, "cp.async.mbarrier.arrive.noinc.shared.b64 [b];", 1),
        (48, "mbarrier.arrive_drop.shared.b64 _, [b]; mbarrier.arrive.shared.b64 _, [b];", 2),
        (32, "mbarrier.arrive.expect_tx.shared.b64 _, [b], 4;", 0),
        (32, "mbarrier.arrive.expect_tx.shared.b64 _, [b], 4; mbarrier.complete_tx.shared.b64 [b], 4;", 1),
    ],
)
def test_a_phase_ends_when_all_arrivals_and_bytes_have_come(count, operations, phases):
    body = f"""mbarrier.init.shared.b64 [b], {count}; {operations}
    mbarrier.test_wait.parity.shared.b64 %p1, [b], 0; selp.u32 %r9, 1, 0, %p1;"""
    assert set(words(body, 32).ravel()) == {phases % 2}


def test_an_arrival_tells_how_many_were_pending():
    body = """mbarrier.init.shared.b64 [b], 100; mbarrier.arrive.noComplete.shared.b64 %rd1, [b], 2;
    mbarrier.pending_count.b64 %r9, %rd1;"""
    assert words(body, 4).tolist() == [[100, 98, 96, 94]] * 2


def test_the_timer_is_no_unknown_where_it_only_tells_a_loop_how_long_to_sleep():
    def unknowns(body):
        return list(run_kernel(kernel(f"{body} st.global.u32 [out_i], %r9;"), np.zeros(32, "u4")).run.state.unknowns)

    body = "mov.u64 %rd1, %globaltimer; cvt.u32.u64 %r1, %rd1; nanosleep.u32 %r1; mov.u32 %r9, 5;"
    assert unknowns(body) == []
    assert unknowns(f"{body} setp.eq.u32 %p1, %r1, 0; @%p1 mov.u32 %r9, 6;") == ["%globaltimer"]

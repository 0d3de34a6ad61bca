import os
import resource
import struct

import numpy as np
import pytest

from bitwatch.probes.errors import UserError
from bitwatch.probes.replay.capture.writer import Buffer

from replay_support import kernel, run_kernel

T = np.arange(32, dtype=np.uint32)


def words(body, top="", count=32, **launch):
    return run_kernel(kernel(body, top=top), np.zeros(count, np.uint32), **launch).arrays[0]


def test_parameters_lie_at_their_alignment():
    ptx = """.version 8.7 .target sm_90 .address_size 64
    .entry k(.param .s8 a, .param .u64 .ptr .global .align 16 out, .param .u16 b, .param .align 16 .b8 c[24],
             .param .f32 d, .param .f64 e, .param .u32 f[3]) {
      .reg .b64 p, q, x<8>; .reg .b32 r; ld.param.u64 p, [out];
      ld.param.s8 x0, [a]; ld.param.u16 x1, [b]; ld.param.v2.u32 {x2, x3}, [c+8]; ld.param.b32 x4, [d];
      ld.param.b64 x5, [e]; mov.u64 q, f; ld.param.u32 x6, [q+8]; cvta.param.u64 q, c; ld.u64 x7, [q+16];
      st.v2.u64 [p], {x0, x1}; st.v2.u64 [p+16], {x2, x3}; st.v2.u64 [p+32], {x4, x5}; st.v2.u64 [p+48], {x6, x7};
    }"""
    rest = struct.pack("<H14x4IQf4xd3I", 65000, 1, 2, 3, 4, 1 << 40, 1.0, 2.0, 7, 8, 9)
    [out] = run_kernel(ptx, np.int8(-3), np.zeros(8, np.int64), rest, block=1).arrays
    assert out.tolist() == [-3, 65000, 3, 4, 0x3F800000, 0x4000 << 48, 9, 1 << 40]
    with pytest.raises(UserError, match="takes 84 bytes of parameters"):
        run_kernel(ptx, np.int8(-3), np.zeros(8, np.int64), rest[:-4])


@pytest.mark.parametrize("space", ["global", "shared", "local"])
@pytest.mark.parametrize("form", ["u8", "v2.s8", "v4.u8", "v2.s16", "v4.b16", "v2.f32", "v4.b32", "v2.b64", "v8.b32"])
def test_a_vector_is_stored_in_order_and_read_back_by_its_generic_address(space, form):
    count, size = int(form[1]) if "v" in form else 1, int(form.split(".")[-1][1:]) // 8
    kind = f"b{max(32, 8 * size)}"
    registers = [f"v{index}" for index in range(count)]
    body = f""".reg .{kind} v<8>; mul.wide.u32 %rd1, t, {count * size}; add.u64 %rd2, x, %rd1; add.u64 %rd3, out, %rd1;
    mov.u64 %rd4, room; add.u64 %rd4, %rd4, %rd1; cvta.{space}.u64 %rd5, %rd4;
    ld.global.{form} {{{", ".join(registers)}}}, [%rd2]; st.{space}.{form} [%rd4], {{{", ".join(registers)}}};
    ld.{form} {{{", ".join(registers[::-1])}}}, [%rd5]; st.global.{form} [%rd3], {{{", ".join(registers)}}};"""
    x = np.random.default_rng(0).integers(0, 256, (32, count, size), np.uint8)
    ran = run_kernel(kernel(f".{space} .align 32 .b8 room[1024]; {body}", "x out"), x, np.zeros_like(x))
    np.testing.assert_array_equal(ran.arrays[1], x[:, ::-1])


def test_a_narrow_load_is_extended_by_its_own_sign():
    body = """st.global.u16 [out], 0x80FE; ld.global.s8 %r1, [out]; ld.global.u8 %r2, [out]; ld.global.s16 %rd1, [out];
    st.global.v2.u32 [out], {%r1, %r2}; st.global.u64 [out+8], %rd1; st.global.u8 [out+16], %r1;"""
    assert words(body, count=5, block=1).tolist() == [0xFFFFFFFE, 0xFE, 0xFFFF80FE, 0xFFFFFFFF, 0xFE]


def test_each_block_has_its_shared_memory_and_each_thread_its_local():
    body = """.shared .u32 s; .local .u32 l; mov.u32 %r1, %ctaid.x; st.shared.u32 [s], %r1; st.local.u32 [l], t;
    bar.sync 0; ld.shared.u32 %r1, [s]; ld.u32 %r2, [l]; mad.lo.u32 %r1, %r1, 100, %r2; st.global.u32 [out_i], %r1;"""
    assert words(body, count=120, grid=3, block=40).tolist() == [100 * b + t for b in range(3) for t in range(40)]


def test_dynamic_shared_arrays_are_one_and_follow_the_static_ones():
    top = ".extern .shared .align 16 .b8 first[]; .extern .shared .u32 second[]; .shared .u32 fixed[3];"
    body = """st.shared.u32 [first+60], 5; st.shared.u32 [first], 6; st.shared.u32 [fixed], 7;
    ld.shared.u32 %r1, [second+60]; ld.shared.u32 %r2, [second]; ld.shared.u32 %r3, [fixed];
    mov.u32 %r4, %dynamic_smem_size; st.global.v4.u32 [out], {%r1, %r2, %r3, %r4};"""
    assert words(body, top, 4, shared=64).tolist() == [5, 6, 7, 64]


def test_a_byte_array_that_states_no_alignment_can_hold_words():
    body = ".shared .u8 flag; .shared .b8 room[8]; st.shared.u8 [flag], 1; st.shared.u32 [room], 4;"
    assert words(f"{body} ld.shared.u32 %r1, [room]; st.global.u32 [out], %r1;", count=1) == 4


def test_threads_of_one_warp_may_point_into_different_spaces():
    body = """.shared .u32 s[32]; .local .u32 l; .const .u32 c = 77; rem.u32 %r1, t, 4;
    cvta.shared.u64 %rd1, s; mad.wide.u32 %rd1, t, 4, %rd1; cvta.local.u64 %rd2, l; cvta.const.u64 %rd3, c;
    setp.eq.u32 %p1, %r1, 1; @%p1 mov.u64 %rd1, %rd2; setp.eq.u32 %p2, %r1, 2; @%p2 mov.u64 %rd1, out_i;
    setp.eq.u32 %p3, %r1, 3; @%p3 mov.u64 %rd1, %rd3; @!%p3 st.u32 [%rd1], t; ld.u32 %r2, [%rd1];
    isspacep.shared %p4, %rd1; @%p4 add.u32 %r2, %r2, 100; isspacep.local %p4, %rd1; @%p4 add.u32 %r2, %r2, 200;
    st.global.u32 [out_i], %r2;"""
    np.testing.assert_array_equal(words(body), np.choose(T % 4, [T + 100, T + 200, T, 77]))


def test_module_variables_start_with_their_initialisers():
    top = """.global .s16 few[4] = {-1, 2}; .const .f32 half = 0.5; .global .u64 into = generic(few) + 2;
    .global .align 8 .u8 packed[8] = {0xFF(half), 0xFF00(half), 0xFF0000(half), 0xFF000000(half)};
    .global .u32 unset;"""
    body = """ld.global.v2.u32 {%r1, %r2}, [few]; ld.global.u64 %rd1, [into]; ld.s16 %r3, [%rd1];
    ld.global.u64 %rd2, [packed]; ld.const.b32 %r4, [%rd2]; ld.global.u32 %r5, [unset];
    st.global.v4.u32 [out], {%r1, %r2, %r3, %r4};"""
    ran = run_kernel(kernel(body, top=top), np.zeros(4, np.uint32))
    assert ran.arrays[0].tolist() == [0x2FFFF, 0, 2, 0x3F000000]
    assert list(ran.run.state.unknowns) == ["unset"]


def test_a_long_chain_of_variables_is_followed():
    top = ".global .u64 v0 = 5;" + "".join(f".global .u64 v{n + 1} = v{n};" for n in range(1500))
    body = "mov.u64 %rd1, v1500; L: ld.u64 %rd1, [%rd1]; setp.gt.u64 %p1, %rd1, 9; @%p1 bra L; st.u32 [out], %rd1;"
    assert words(body, top, 1, block=1) == 5


def test_a_recorded_variable_outranks_its_initialiser():
    ptx = kernel("ld.const.u32 %r1, [c]; st.global.u32 [out], %r1;", "out other", ".const .u32 c = 1;")
    assert run_kernel(ptx, np.zeros(1, np.uint32), Buffer(np.uint32([9]), symbol="c")).arrays[0] == 9


def test_cp_async_fills_with_zeros_and_reads_no_more_than_it_is_asked():
    body = """.shared .align 16 .b8 s[512]; mov.u32 %r1, s; mad.lo.u32 %r1, t, 16, %r1; mad.wide.u32 %rd1, t, 16, x;
    st.shared.v2.u64 [%r1], {-1, -1}; rem.u32 %r2, t, 17; setp.eq.u32 %p1, t, 3;
    cp.async.cg.shared.global.L2::128B [%r1], [%rd1], 16, %r2; cp.async.ca.shared.global [%r1], [x], 4, %p1;
    cp.async.commit_group; cp.async.wait_group 0; ld.shared.v2.u64 {%rd2, %rd3}, [%r1];
    mad.wide.u32 %rd1, t, 16, out; st.global.v2.u64 [%rd1], {%rd2, %rd3};"""
    x = np.random.default_rng(0).integers(1, 256, (32, 16), np.uint8)
    wanted = x * (np.arange(16) < T[:, None] % 17)
    wanted[:, :4] = x[0, :4] * (T[:, None] != 3)
    ran = run_kernel(kernel(body, "x out"), x.ravel()[:-2], np.zeros_like(x))
    np.testing.assert_array_equal(ran.arrays[1], wanted)


def test_bulk_copies_complete_their_barrier():
    body = """.shared .align 16 .b8 s[96]; .shared .b64 b; mbarrier.init.shared.b64 [b], 2; bar.sync 0;
    mad.lo.u32 %r1, t, 32, 32; mov.u32 %r2, s; mad.lo.u32 %r2, t, 32, %r2; mad.wide.u32 %rd1, t, 128, x;
    mbarrier.arrive.expect_tx.shared.b64 _, [b], %r1; mbarrier.test_wait.parity.shared.b64 %p1, [b], 0; @%p1 trap;
    cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%r2], [%rd1], %r1, [b];
    L: mbarrier.try_wait.parity.shared.b64 %p1, [b], 0; @!%p1 bra L;
    cp.async.bulk.global.shared::cta.bulk_group [out], [s], 96; cp.async.bulk.commit_group;
    cp.async.bulk.wait_group.read 0;"""
    x = np.arange(64, dtype=np.uint32)
    ran = run_kernel(kernel(body, "x out"), x, np.zeros(24, np.uint32), block=2)
    assert ran.arrays[1].tolist() == [*range(8), *range(32, 48)]


def test_more_allocations_than_files_may_be_open():
    arrays = [np.full(1, number, np.uint32) for number in range(400)]
    ptx = kernel("ld.global.u32 %r1, [a399]; st.global.u32 [a0], %r1;", " ".join(f"a{n}" for n in range(400)))
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    # Room for just 200 more, however many earlier tests have left open: MLflow keeps each store's connection.
    spare = [os.open(os.devnull, os.O_RDONLY) for _ in range(200)]
    for descriptor in spare:
        os.close(descriptor)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(spare) + 1, hard))
    try:
        assert run_kernel(ptx, *arrays).arrays[0] == 399
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))

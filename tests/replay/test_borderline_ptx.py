"""PTX that a GPU or a translator lets pass although the manual does not, beside its sound twin."""

import numpy as np
import pytest

from bitwatch import UserError
from bitwatch.probes.replay.machine.faults import Stop

from replay_support import kernel, run_kernel


def test_mov_has_no_vector_of_eight():
    eight = "{" + ", ".join(f"%h{each}" for each in range(8)) + "}"
    with pytest.raises(UserError, match="line 8: mov"):
        run_kernel(kernel(f"mov.v8.u16 {eight}, {eight};"), np.zeros(1, np.uint32))
    body = "mov.v4.u16 {%h0, %h1, %h2, %h3}, {1, 2, 3, 4}; mov.v4.u16 {%h0, %h1, %h2, %h3}, {%h3, %h0, %h1, %h2};"
    ptx = kernel(body + "st.global.v4.u16 [out], {%h0, %h1, %h2, %h3};")
    assert run_kernel(ptx, np.zeros(4, np.uint16), block=1).arrays[0].tolist() == [4, 1, 2, 3]


ROWS = """.shared .align 16 .b32 rows[32]; mov.u32 %r1, rows; and.b32 %r2, t, 31; mad.lo.u32 %r3, %r2, 4, %r1;
st.shared.u32 [%r3], %r2; bar.sync 0; mad.lo.u32 %r3, t, 16, %r1;
ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r4}, [%r3]; st.global.u32 [out_i], %r4;"""


def test_ldmatrix_ignores_the_addresses_of_spare_lanes_but_not_those_of_a_second_warp():
    assert run_kernel(kernel(ROWS), np.zeros(32, np.uint32)).arrays[0].tolist() == list(range(32))
    with pytest.raises(Stop, match=r"thread 32,0,0: ldmatrix.* out of bounds"):
        run_kernel(kernel(ROWS), np.zeros(64, np.uint32), block=64)


ONES = """mov.b32 %r1, 0x3F803F80;
mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%f0, %f1, %f2, %f3}, {%r1, %r1, %r1, %r1}, {%r1, %r1},
    {0f3F800000, 0f3F800000, 0f3F800000, 0f3F800000};
st.global.f32 [out_i], %f0;"""


def test_a_second_warp_s_product_may_not_be_stored_past_the_allocation():
    assert run_kernel(kernel(ONES), np.zeros(32, np.float32)).arrays[0].tolist() == [17] * 32
    with pytest.raises(Stop, match=r"thread 32,0,0: st.* out of bounds"):
        run_kernel(kernel(ONES), np.zeros(32, np.float32), block=64)

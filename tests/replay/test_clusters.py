import numpy as np
import pytest

from bitwatch import UserError, simulate
from bitwatch.probes.replay.executor import simulation
from bitwatch.probes.replay.machine.faults import Stop

from replay_results import capture, output, replayed
from replay_support import kernel, run_kernel

SYNC = "barrier.cluster.arrive; barrier.cluster.wait;"
PLACE = """mov.u32 %r10, %ctaid.y; mov.u32 %r11, %nctaid.x; mov.u32 %r12, %ctaid.x; mad.lo.u32 %r10, %r10, %r11, %r12;
mad.lo.u32 i, %r10, 32, t; mad.wide.u32 out_i, i, 4, out;"""


def clustered(body, shape):
    ptx = kernel(f".shared .u32 s[32]; .shared .b64 b; {PLACE} {body} st.global.u32 [out_i], %r9;")
    return ptx.replace("out_p) {", f"out_p) .explicitcluster .reqnctapercluster {shape} {{")


def words(body, shape="2", grid=(4, 1), **settings):
    ran = run_kernel(clustered(body, shape), np.zeros((*grid[::-1], 32), "u4"), grid=grid, hazards=True, **settings)
    assert ran.run.hazards == []
    return ran.arrays[0]


@pytest.mark.parametrize(
    ("register", "expected"),
    [
        ("%cluster_ctarank", [[0, 1, 0, 1], [2, 3, 2, 3]]),
        ("%cluster_ctaid.y", [[0] * 4, [1] * 4]),
        ("%clusterid.x", [[0, 0, 1, 1]] * 2),
        ("%nclusterid.x", [[2] * 4] * 2),
        ("%cluster_nctarank", [[4] * 4] * 2),
    ],
)
def test_a_block_knows_its_place(register, expected):
    assert words(f"mov.u32 %r9, {register};", "2, 2", (4, 2))[:, :, 5].tolist() == expected


NEXT = "mov.u32 %r1, %cluster_ctarank; add.u32 %r1, %r1, 1; and.b32 %r1, %r1, 3; mov.u32 %r2, s[t];"
READS = {
    "mapa": "mapa.shared::cluster.u32 %r3, %r2, %r1; ld.shared::cluster.u32 %r9, [%r3];",
    "generic": "cvt.u64.u32 %rd1, %r2; cvta.shared.u64 %rd1, %rd1; mapa.u64 %rd1, %rd1, %r1; ld.u32 %r9, [%rd1];",
    "by hand": "bfi.b32 %r3, %r1, %r2, 24, 8; ld.shared::cluster.u32 %r9, [%r3];",
}


@pytest.mark.parametrize("read", READS.values(), ids=list(READS))
def test_a_block_reads_the_next_one_in_its_cluster(read, monkeypatch):
    monkeypatch.setattr(simulation, "BATCH_THREADS", 96)  # less than a cluster
    found = words(f"st.shared.u32 s[t], i; {SYNC} {NEXT} {read} {SYNC}", "2, 2", (4, 2))
    np.testing.assert_array_equal(found, 32 * np.array([[1, 4, 3, 6], [5, 0, 7, 2]])[:, :, None] + np.arange(32))


def test_a_store_to_another_block_signals_its_mbarrier():
    body = f"""setp.eq.u32 %p1, t, 0; @%p1 mbarrier.init.shared.b64 [b], 1; fence.mbarrier_init.release.cluster;
    barrier.cluster.arrive.relaxed; barrier.cluster.wait; {NEXT}
    mapa.shared::cluster.u32 %r3, %r2, %r1; mapa.shared::cluster.u32 %r4, b, %r1;
    @%p1 mbarrier.arrive.expect_tx.shared.b64 _, [b], 128;
    st.async.shared::cluster.mbarrier::complete_tx::bytes.u32 [%r3], i, [%r4];
    L: mbarrier.try_wait.parity.shared.b64 %p2, [b], 0; @!%p2 bra L;
    ld.shared.u32 %r9, s[t]; getctarank.shared::cluster.u32 %r5, %r3; mad.lo.u32 %r9, %r5, 1000, %r9;"""
    assert words(body, "4")[0, :, 1].tolist() == [1097, 2001, 3033, 65]


def test_a_rank_past_the_last_is_out_of_bounds():
    with pytest.raises(Stop, match="out of bounds"):
        words(f"{NEXT} {READS['mapa']}", "2")


def test_a_wait_with_no_arrival_is_a_deadlock():
    with pytest.raises(Stop, match="deadlock"):
        words("barrier.cluster.wait;")


def test_a_chosen_block_brings_its_cluster_and_registers_stay_in_the_grids_order():
    folder = capture(
        f"{PLACE} st.global.u32 [out_i], i;", output(np.arange(256, dtype="u4")), grid=(4, 2), cluster=(1, 2)
    )
    assert simulate(folder, blocks=[(3, 1)]).registers["i"][:, 0].tolist() == [96, 224]
    assert simulate(folder).registers["i"][:, 0].tolist() == list(range(0, 256, 32))


def test_a_shape_that_does_not_fit_is_refused():
    with pytest.raises(UserError, match="do not fit the launch"):
        words("", "3")


GRID_SYNC = """st.global.u32 [out_i], i; bar.sync 0; setp.ne.u32 %p1, t, 0; @%p1 bra MET;
mov.u32 %r1, %envreg2; mov.u32 %r2, %envreg1; mov.b64 %rd1, {%r1, %r2}; mov.u32 %r3, %nctaid.x;
atom.add.release.gpu.u32 %r4, [%rd1+4], 1; L: ld.acquire.gpu.u32 %r4, [%rd1+4]; setp.lt.u32 %p2, %r4, %r3; @%p2 bra L;
MET: bar.sync 0; sub.u32 %r5, 20479, i; mad.wide.u32 %rd2, %r5, 4, out; ld.global.u32 %r5, [%rd2];
st.global.u32 [out_i+81920], %r5;"""


def test_a_grid_wide_sync_orders_every_block_and_needs_them_all():
    counts = np.arange(20480, dtype="u4")
    folder = capture(GRID_SYNC, output(np.append(counts, counts[::-1])), grid=20, block=1024)
    whole, part = replayed(folder), replayed(folder, blocks=[(0, 0)])
    assert (whole.status, whole.findings) == ("identical", [])
    assert part.status == "unverified" and "needs every block" in part.reason

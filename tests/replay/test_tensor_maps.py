"""Tensor maps in a capture, and TMA by the PTX manual, set against indexing in numpy."""

import re
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from tma_support import Mapped, run_with_maps, tma_kernel, tma_load, wait_for

import bitwatch
from bitwatch import UserError
from bitwatch.probes.replay.capture.reader import list_launches, read_launch
from bitwatch.probes.replay.capture.tensor_maps import TensorMap
from bitwatch.probes.replay.capture.writer import Buffer, MappedBuffer, write_launch
from bitwatch.probes.replay.machine.faults import Stop

NAMES = {"uint8": "u8", "float16": "f16", "bfloat16": "bf16", "float32": "f32", "float64": "f64", "int32": "s32"}
NAMES |= {"uint32": "u32", "uint64": "u64"}


def mapped(array, *box, **settings):
    """The box is in numpy's order."""
    return Mapped(
        array, TensorMap(NAMES[array.dtype.name], array.shape[::-1], array.strides[-2::-1], box[::-1], **settings)
    )


def numbered(dtype, *shape):
    return (np.arange(np.prod(shape)) % 251 + 1).astype(dtype).reshape(shape)


def loaded(tensor, corner, size, **options):
    ptx = tma_load(corner[::-1], size, **options)
    return run_with_maps(ptx, tensor, np.zeros(size, np.uint8)).arrays[1]


@pytest.mark.parametrize(
    ("dtype", "shape", "box", "corner"),
    [
        ("float32", (21,), (16,), (12,)),
        ("float16", (9, 40), (4, 16), (2, 8)),
        ("float16", (9, 40), (4, 16), (-1, -8)),
        ("float16", (9, 40), (4, 16), (7, 32)),
        ("float16", (9, 40), (4, 16), (9, 0)),
        ("float64", (3, 5, 6), (2, 4, 4), (2, -1, 4)),
        ("uint8", (2, 3, 4, 32), (2, 2, 3, 16), (0, 2, 1, 16)),
        ("uint8", (2, 2, 3, 2, 16), (2, 1, 2, 3, 16), (0, 1, 1, 0, 0)),
    ],
)
def test_a_load_brings_its_box_and_zeros_beyond_the_tensor(dtype, shape, box, corner):
    array = numbered(dtype, *shape)
    expected = np.zeros(box, dtype)
    for place in np.ndindex(box):
        if ((at := np.add(place, corner)) >= 0).all() and (at < shape).all():
            expected[place] = array[tuple(at)]
    assert loaded(mapped(array, *box), corner, expected.nbytes).tobytes() == expected.tobytes()


def test_a_row_that_ends_inside_16_bytes_is_filled_from_there_with_nan():
    array = numbered("float16", 2, 16)
    tensor = Mapped(array, replace(mapped(array, 2, 16, fill="nan").tensor_map, sizes=(11, 2)))
    found = loaded(tensor, (0, 0), 64).view(np.float16).reshape(2, 16)
    assert (found[:, :11] == array[:, :11]).all() and (found[:, 11:].view(np.uint16) == 0x7FF7).all()


def test_steps_skip_rows():
    array = numbered("float32", 12, 4)
    assert loaded(mapped(array, 7, 4, steps=(1, 3)), (1, 0), 48).tobytes() == array[[1, 4, 7]].tobytes()


SWIZZLED_LINES = {
    (32, "16"): "01234567 10325476",
    (64, "16"): "01234567 10325476 23016745 32107654",
    (128, "16"): "01234567 10325476 23016745 32107654 45670123 54761032 67452301 76543210",
    (128, "32"): "01234567 23016745 45670123 67452301",
    (128, "64"): "01234567 45670123",
}
"""Which 16 bytes lie where in each line of 128, as the manual's tables have it."""


@pytest.mark.parametrize("first_line", [0, 3])
@pytest.mark.parametrize(("swizzle", "atom"), SWIZZLED_LINES)
def test_swizzles_go_by_the_shared_address(swizzle, atom, first_line):
    array, pattern = np.arange(256, dtype=np.uint32).reshape(-1, swizzle // 4), SWIZZLED_LINES[swizzle, atom].split()
    found = loaded(mapped(array, *array.shape, swizzle=swizzle, atom=atom), (0, 0), 1024, at=128 * first_line)
    for number, line in enumerate(array.reshape(8, 8, 4)):
        order = [int(digit) for digit in pattern[(first_line + number) % len(pattern)]]
        assert found[128 * number :][:128].tobytes() == line[order].tobytes()


def test_a_load_of_tf32_rounds_to_even():
    array = np.array([0x3F80_1000, 0x3F80_3000, 0x3F80_1001, 0x7F80_0001], np.uint32)
    found = loaded(Mapped(array, TensorMap("tf32", (4,), (), (4,))), (0,), 16)
    assert found.view(np.uint32).tolist() == [0x3F80_0000, 0x3F80_4000, 0x3F80_2000, 0x7F80_0001]


@pytest.mark.parametrize(("name", "packed"), [("b4x16_p64", 8), ("b6x16_p32", 12)])
def test_narrow_elements_are_spread_out_and_only_their_own_bytes_are_counted(name, packed):
    array = numbered("uint8", 8 * packed)
    found = loaded(Mapped(array, TensorMap(name, (128,), (), (128,))), (0,), 128, expected=array.size)
    assert found.reshape(8, 16)[:, :packed].tobytes() == array.tobytes()


def test_four_rows_are_gathered():
    array = numbered("float32", 9, 16)
    ptx = tma_load((8, 5, 0, 9, 2), 128).replace(".5d", ".2d.tile::gather4")
    found = run_with_maps(ptx, mapped(array, 1, 8), np.zeros((4, 8), np.float32)).arrays[1]
    np.testing.assert_array_equal(found, [array[5, 8:], array[0, 8:], np.zeros(8), array[2, 8:]])


def stored(tensor, tile, instruction):
    body = f"""@first cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes
        [tile], [out], {tile.nbytes}, [bar];
    {wait_for(tile.nbytes)}
    @first {instruction};
    cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"""
    return run_with_maps(tma_kernel(body), tensor, tile)


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float64"])
def test_a_store_is_clipped_to_the_tensor(dtype):
    array, tile = np.zeros((6, 48), dtype), numbered(dtype, 4, 32)
    tensor = Mapped(array, replace(mapped(array, 4, 32).tensor_map, sizes=(37, 5)))
    found = stored(tensor, tile, "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [map, {16, 3}], [tile]")
    array[3:5, 16:37] = tile[:2, :21]
    np.testing.assert_array_equal(found.arrays[0], array)


REDUCTIONS = [
    ("add", "float32", np.add),
    ("add", "bfloat16", np.add),
    ("add", "uint64", np.add),
    ("min", "int32", np.minimum),
    ("max", "float16", np.maximum),
    ("xor", "uint32", np.bitwise_xor),
    ("inc", "uint32", lambda old, top: np.where(old >= top, 0, old + 1)),
]


@pytest.mark.parametrize(("operation", "dtype", "combine"), REDUCTIONS)
def test_reductions(operation, dtype, combine):
    dtype = getattr(ml_dtypes, dtype, dtype)
    array, tile = numbered(dtype, 32), numbered(dtype, 32)[::-1].copy()
    tensor, expected = Mapped(array, replace(mapped(array, 32).tensor_map, sizes=(29,))), combine(array, tile)
    boxed = f"cp.reduce.async.bulk.tensor.1d.global.shared::cta.{operation}.tile.bulk_group [map, {{0}}], [tile]"
    np.testing.assert_array_equal(stored(tensor, tile, boxed).arrays[0], [*expected[:29], *array[29:]])
    name = "b32" if operation == "xor" else "noftz.bf16" if dtype is ml_dtypes.bfloat16 else NAMES[array.dtype.name]
    plain = f"cp.reduce.async.bulk.global.shared::cta.bulk_group.{operation}.{name} [out], [tile], {tile.nbytes}"
    np.testing.assert_array_equal(stored(tensor, tile, plain).arrays[1], combine(tile, tile))


def test_a_multicast_reaches_the_blocks_of_its_mask_and_their_barriers():
    array = numbered("uint32", 32)
    body = f"""barrier.cluster.arrive; barrier.cluster.wait;
    mov.u32 %r1, %cluster_ctarank; setp.eq.and.u32 %p1, %r1, 1, first; setp.eq.u32 %p2, %r1, 1;
    @%p1 cp.async.bulk.tensor.1d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster
        [tile], [map, {{0}}], [bar], 0b1101;
    @%p2 bra DONE;
    {wait_for(128)}
    mad.lo.u32 %r2, t, 4, tile_at; ld.shared.u32 %r3, [%r2]; mad.wide.u32 %rd1, i, 4, out; st.global.u32 [%rd1], %r3;
    DONE: barrier.cluster.arrive; barrier.cluster.wait;"""
    out = run_with_maps(tma_kernel(body), mapped(array, 32), np.zeros((8, 32), np.uint32), grid=8, cluster=4).arrays[1]
    np.testing.assert_array_equal(out, np.outer([1, 0, 1, 1] * 2, array))


def test_a_bulk_copy_goes_to_another_block_s_shared_memory():
    body = f"""mad.lo.u32 %r2, t, 4, tile_at; st.shared.u32 [%r2], i; fence.proxy.async;
    barrier.cluster.arrive; barrier.cluster.wait;
    mov.u32 %r1, %cluster_ctarank; xor.b32 %r1, %r1, 1;
    mapa.shared::cluster.u32 %r4, tile_at, %r1; mov.u32 %r5, bar; mapa.shared::cluster.u32 %r5, %r5, %r1;
    @first cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%r4+128], [tile], 128, [%r5];
    {wait_for(128)}
    ld.shared.u32 %r3, [%r2+128]; mad.wide.u32 %rd1, i, 4, out; st.global.u32 [%rd1], %r3;
    barrier.cluster.arrive; barrier.cluster.wait;"""
    out = np.zeros(64, np.uint32)
    found = run_with_maps(tma_kernel(body), mapped(out, 4), out, grid=2, cluster=2).arrays[1]
    np.testing.assert_array_equal(found, np.arange(64) ^ 32)


REMADE = """mad.lo.u32 %r1, t, 4, tile_at; mad.wide.u32 %rd1, t, 4, map; ld.u32 %r2, [%rd1];
    st.shared.u32 [%r1+2048], %r2;
    bar.warp.sync -1; add.u64 %rd2, out, 256;
    @first tensormap.replace.tile.global_dim.shared::cta.b1024.b32 [tile+2048], 0, 5;
    bar.warp.sync -1;
    tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned [%rd2], [tile+2048], 128;
    fence.proxy.tensormap::generic.acquire.gpu [%rd2], 128; mov.u64 map, %rd2;
    prefetch.tensormap [map]; cp.async.bulk.prefetch.tensor.1d.L2.global.tile [map, {0}];
    cp.async.bulk.prefetch.L2.global [out], 16;"""
DRIVER_S_BYTES = bytes(range(128))


def capture(ptx, expected, data=DRIVER_S_BYTES):
    array = numbered("float32", 8)
    tensor = MappedBuffer(Buffer(array, array), 0, mapped(array, 8).tensor_map, data)
    return write_launch(Path("capture"), "k", ptx, 1, 32, [tensor, Buffer(0 * expected, expected)]) / "manifest.txt"


def test_a_kernel_changes_its_copy_of_a_driver_s_map_and_the_opaque_bytes_are_not_compared():
    expected = np.zeros(96, np.float32)
    expected[:5], expected[64:] = numbered("float32", 5), 7
    capture(tma_load((0,), 32, before=REMADE), expected)
    assert [result.status for result in bitwatch.replay_capture("capture").results] == ["identical"]


def test_a_map_that_the_capture_does_not_describe_is_unverified():
    manifest = capture(tma_load((0,), 32), numbered("float32", 8))
    assert bitwatch.replay_capture("capture").results[0].status == "identical"
    manifest.write_text(re.sub("tensormap .*\n", "", manifest.read_text()))
    [result] = bitwatch.replay_capture("capture").results
    assert result.status == "unverified" and "does not describe this tensor map" in result.reason


def test_a_line_may_describe_blank_arguments_or_a_map_in_an_allocation():
    capture(tma_load((0,), 32), numbered("float32", 8), bytes(128))
    assert bitwatch.replay_capture("capture").results[0].status == "identical"
    array, holder = numbered("float32", 8), np.frombuffer(bytes(256) + DRIVER_S_BYTES, np.uint8)
    arguments = [bytes(128), Buffer(holder, array.tobytes() + holder[32:].tobytes())]
    ptx = tma_load((0,), 32, before="add.u64 map, out, 256;")
    manifest = write_launch(Path("held"), "k", ptx, 1, 32, arguments, others=[Buffer(array)]) / "manifest.txt"
    manifest.write_text(manifest.read_text() + "tensormap 0 256 1 0 type=f32 sizes=8 box=8\n")
    assert bitwatch.replay_capture("held").results[0].status == "identical"


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("tensormap args 0 0", "cut or malformed"),
        ("tensormap args 16 0 0 type=f32 sizes=8 box=8", "outside the 136"),
        ("tensormap args 0 5 0 type=f32 sizes=8 box=8", "no allocation 5"),
        ("tensormap args 0 0 64 type=f32 sizes=8 box=8", "starts 64 bytes into"),
        ("tensormap args 0 0 0 type=f32 size=8 box=8", '"size=8" is repeated, or is no setting'),
        ("tensormap args 0 0 0 type=half sizes=8 box=8", "its type is 'half'"),
        ("tensormap args 0 0 0 type=f32 sizes=8,2 box=8,1", "2 dimensions need 1 strides"),
        ("tensormap args 0 0 0 type=f32 sizes=8,2 strides=40 box=8,1", "multiples of 16"),
        ("tensormap args 0 0 0 type=f32 sizes=8 box=512", "between 1 and 256"),
        ("tensormap args 0 0 0 type=f32 sizes=8 box=16 swizzle=32", "within the swizzle's span"),
        ("tensormap args 0 0 0 type=f32 sizes=4 box=8", "another meaning"),
        ("cluster 2 1 1", "no whole number of clusters"),
        ("cluster 0 1 1", "CUDA allows 1 to 16"),
        ("cooperative perhaps", "Write true or false"),
    ],
)
def test_a_bad_line_is_refused_with_its_number(line, words):
    manifest = capture(tma_load((0,), 32), numbered("float32", 8))
    manifest.write_text(text := manifest.read_text() + line + "\n")
    with pytest.raises(UserError, match=f"line {text.count(chr(10))}: .*{words}"):
        read_launch(list_launches(Path("capture"))[0])


@pytest.mark.parametrize(
    ("corner", "options", "settings", "kind", "words"),
    [
        ((0, 1), {}, {}, "misaligned", "no multiple of 16 bytes"),
        ((0, 0), {"at": 16}, {}, "misaligned", "no multiple of 128"),
        ((0, 0), {"at": 4096}, {}, "out_of_bounds", "shared memory"),
        ((7, 0), {}, {"sizes": (8, 99)}, "out_of_bounds", "alloc 0"),
        ((0, 0), {}, {"swizzle": 128}, "unsupported", "shorter than its swizzle"),
        ((0, 0), {}, {"interleave": 16}, "unsupported", "interleaved"),
        ((0,), {}, {}, "unsupported", "does not suit"),
    ],
)
def test_what_stops_a_load(corner, options, settings, kind, words):
    array = numbered("float32", 8, 8)
    with pytest.raises(Stop, match=words) as stop:
        loaded(Mapped(array, replace(mapped(array, 4, 8).tensor_map, **settings)), corner, 128, **options)
    assert stop.value.kind == kind


def test_im2col_and_a_store_before_the_tensor_s_start_are_refused():
    array = numbered("float32", 8)
    with pytest.raises(Stop, match="negative coordinates"):
        stored(mapped(array, 8), array, "cp.async.bulk.tensor.1d.global.shared::cta.bulk_group [map, {-4}], [tile]")
    with pytest.raises(Stop, match="im2col modes are not supported"):
        run_with_maps(tma_load((0, 0, 0), 32).replace(".3d", ".3d.im2col"), mapped(array, 8), array)


def test_a_box_that_is_used_before_its_mbarrier_says_so_is_a_hazard():
    array = numbered("float32", 8)
    ran = run_with_maps(re.sub("WAIT0:.*WAIT0;", "", tma_load((0,), 32)), mapped(array, 8), 0 * array, hazards=["race"])
    assert len(ran.run.hazards) == 1


def test_a_request_for_another_cluster_s_work_fails_in_every_block():
    body = f""".reg .b128 response; barrier.cluster.arrive; barrier.cluster.wait; setp.eq.u32 %p1, i, 32;
    @%p1 clusterlaunchcontrol.try_cancel.async.shared::cta.mbarrier::complete_tx::bytes.multicast::cluster::all.b128
        [tile], [bar];
    {wait_for(16)}
    ld.shared.b128 response, [tile]; clusterlaunchcontrol.query_cancel.is_canceled.pred.b128 %p2, response;
    selp.u32 %r1, 1, 2, %p2; mad.wide.u32 %rd1, i, 4, out; st.global.u32 [%rd1], %r1;
    barrier.cluster.arrive; barrier.cluster.wait;"""
    ran = run_with_maps(tma_kernel(body), bytes(128), np.zeros(64, np.uint32), grid=2, cluster=2)
    assert (ran.arrays[0] == 2).all() and "has not run" in ran.run.state.notes["launch_control"]

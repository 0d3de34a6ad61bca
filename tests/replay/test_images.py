import numpy as np
import pytest

from bitwatch.probes.replay.capture.writer import Picture
from bitwatch.probes.replay.machine.faults import Stop

from replay_support import kernel, run_kernel

TEXELS = np.random.default_rng(0).integers(-128, 128, (4, 8, 2))
SCALES = {"float32": 1, "float16": 1, "uint8": 255, "int8": 127}


def fetched(instruction, texels, points, bilinear=False, more=""):
    body = f"""mad.wide.u32 x, t, 8, x; mad.wide.u32 out, t, 16, out; ld.global.v2.b32 {{%r1, %r2}}, [x];
    {instruction} {{%r4, %r5, %r6, %r7}}, [image, {{%r1, %r2}}]{more};
    st.global.v4.b32 [out], {{%r4, %r5, %r6, %r7}};"""
    out, image = np.zeros((len(points), 4), np.float32), Picture("texture", texels, bilinear)
    return run_kernel(kernel(body, "image x out"), image, points, out, block=len(points)).arrays[1]


@pytest.mark.parametrize("dtype", SCALES)
def test_texels_are_converted_clamped_and_filled(dtype):
    texels = TEXELS.astype(dtype)
    texels[0, 0, 0] = -128 if dtype != "uint8" else 255
    values = texels.astype(np.float32) / np.float32(SCALES[dtype])
    values = np.maximum(values, -1) if dtype == "int8" else values
    found = fetched("tex.2d.v4.f32.s32", texels, np.int32([[0, 0], [5, 2], [-4, 9], [8, -1]]))
    assert found.tolist() == [[*values[y, x].tolist(), 0, 1] for x, y in [(0, 0), (5, 2), (0, 3), (7, 0)]]


@pytest.mark.parametrize(("form", "more", "shift"), [("tex", "", 0), ("tex.level", ", 0.0", 0), ("tex", ", {1, 0}", 1)])
def test_float_coordinates_are_normalised(form, more, shift):
    points = np.float32([[0.124, 0.26], [0.125, 0.99], [7.0, -0.5]])
    found = fetched(f"{form}.2d.v4.f32.f32", TEXELS.astype(np.float32), points, more=more)
    np.testing.assert_array_equal(found[:, :2], TEXELS[[1, 3, 0], [shift, 1 + shift, 7]])


def test_bilinear_filtering_weighs_the_four_nearest_centres():
    points = np.float32([[2.5, 1.5], [2.75, 2.0], [0.25, 0.5]]) / np.float32([8, 4])
    found = fetched("tex.2d.v4.f32.f32", TEXELS.astype(np.float32), points, bilinear=True)
    between = (0.75 * TEXELS[1:3, 2] + 0.25 * TEXELS[1:3, 3]).mean(axis=0)
    np.testing.assert_array_equal(found[:, :2], [TEXELS[1, 2], between, TEXELS[0, 0]])


def test_a_gather_goes_round_from_the_lower_left():
    [found] = fetched("tld4.g.2d.v4.f32.f32", TEXELS.astype(np.float32), np.float32([[3 / 8, 2 / 4]]))
    np.testing.assert_array_equal(found, TEXELS[[2, 2, 1, 1], [2, 3, 3, 2], 1])


def drawn(body, dtype="float32", channels=1, block=1):
    surface = Picture("surface", np.zeros((2, 3, channels), dtype))
    ran = run_kernel(kernel(body, "image out"), surface, np.zeros(4, np.uint32), block=block)
    [region] = ran.run.state.surfaces.values()
    return region.data.view(dtype).reshape(2, -1).tolist(), ran


def test_raw_stores_count_bytes_and_can_be_read_back():
    body = """shl.b32 %r1, t, 2; cvt.rn.f32.u32 %f1, t; sust.b.2d.b32.trap [image, {%r1, 1}], {%f1};
    suld.b.2d.b32.zero {%r2}, [image, {8, 1}]; suld.b.2d.b32.zero {%r3}, [image, {12, 1}];
    suq.width.b32 %r4, [image]; suq.height.b32 %r5, [image]; st.global.v4.b32 [out], {%r2, %r3, %r4, %r5};"""
    rows, ran = drawn(body, block=3)
    assert (rows, ran.arrays[0].tolist()) == ([[0, 0, 0], [0, 1, 2]], [0x40000000, 0, 3, 2])


@pytest.mark.parametrize(
    ("dtype", "texel"),
    [("float32", [-0.25, 2051]), ("float16", [-0.25, 2050]), ("uint8", [0, 255]), ("int8", [-32, 127])],
)
def test_formatted_stores_count_texels_and_convert(dtype, texel):
    body = "mov.f32 %f1, -0.25; mov.f32 %f2, 2051.0; sust.p.2d.v4.b32.zero [image, {1, 0}], {%f1, %f2, %f1, %f1};"
    assert drawn(body, dtype, 2)[0] == [[0, 0, *texel, 0, 0], [0] * 6]


def test_a_store_beyond_the_edge_is_dropped_clamped_or_fatal():
    store = "sust.b.2d.b32.{} [image, {{12, 5}}], {{0x3F800000}};".format
    rows, ran = drawn(store("zero"))
    assert rows == [[0] * 3] * 2
    assert "were dropped" in ran.run.state.notes["edge 0"]
    rows, ran = drawn(store("clamp"))
    assert (rows, ran.run.state.notes) == ([[0, 0, 0], [0, 0, 1]], {})
    with pytest.raises(Stop, match="byte 12 of row 5, out of bounds"):
        drawn(store("trap"))

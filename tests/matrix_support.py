"""Whole matrices through one matrix instruction on the simulator. A is [count, m, k], B [count, k, n]."""

import re
from dataclasses import dataclass

import numpy as np

from matrix_reference import DTYPES, held, packed, width
from replay_support import kernel, run_kernel


@dataclass
class Result:
    d: np.ndarray
    inexact: bool


def sizes_of(shape):
    return tuple(map(int, re.findall(r"\d+", shape)))


def vector(name, count):
    return "{" + ", ".join(f"{name}{index}" for index in range(count)) + "}"


def transfer(verb, pointer, words):
    """Load or store each thread's row of `words`, as registers that are named for the pointer."""
    size, count = words.itemsize, words.shape[-1]
    text = f"mad.wide.u32 %rd0, i, {size * count}, {pointer};\n"
    for index in range(count):
        operands = f"%{pointer}{index}", f"[%rd0+{size * index}]"
        text += f"{verb}.global.b{8 * size} {', '.join(operands if verb == 'ld' else operands[::-1])};\n"
    return text


def around(statements, **words):
    """A kernel that loads a, b and c, where they are given, and stores d."""
    body = "".join(f".reg .b{8 * each.itemsize} %{name}<{each.shape[-1]}>;\n" for name, each in words.items())
    body += "".join(transfer("ld", name, each) for name, each in words.items() if name != "d")
    return body + statements + "\n" + transfer("st", "d", words["d"])


def mma(shape, types, a, b, c, layouts="row.col", variant="", **settings):
    """`types` are those of D, A, B and C, as the instruction spells them. Each warp gets its own matrices."""
    (m, n, _), (d_type, a_type, b_type, c_type) = sizes_of(shape), types.split(".")
    quads = 4 if (shape, a_type) == ("m8n8k4", "f16") else 1
    a_layout, b_layout = layouts.split(".") if quads == 4 else (None, None)

    def places(matrix, name, size, layout):
        return (slice(None), *held(matrix, shape, name, size * quads // 32, layout))

    def words(matrix, name, values, layout):
        return packed(values.reshape(-1, quads, *values.shape[1:])[places(matrix, name, values[0].size, layout)], name)

    d = np.zeros((len(a) // quads, quads, m, n), DTYPES[d_type])
    operands = {
        "d": words("c", d_type, d.reshape(-1, m, n), a_layout),
        "a": words("a", a_type, a, a_layout),
        "b": words("b", b_type, b, b_layout),
        "c": words("c", c_type, c, a_layout),
    }
    registers = ", ".join(vector(f"%{name}", each.shape[-1]) for name, each in operands.items())
    ptx = kernel(around(f"mma.sync.aligned.{shape}.{layouts}.{types}{variant} {registers};", **operands), "d a b c")
    ran = run_kernel(ptx, *operands.values(), grid=len(d), **settings)
    d[places("c", d_type, m * n, a_layout)] = ran.arrays[0].view(d.dtype)
    return Result(d.reshape(-1, m, n), bool(ran.run.state.inexact_sources))


SWIZZLES = {16: 0, 128: 1, 64: 2, 32: 3}
"""By the bytes in a swizzled line, a descriptor's mode. Lines of 16 bytes are not swizzled."""


def in_shared(matrices, swizzle, transposed):
    """Matrices of [count, rows, k] as the ISA's canonical layouts have them, and their descriptor, less the start."""
    count, rows, k = matrices.shape
    row, at, size = np.arange(rows)[:, None], np.arange(k), matrices.itemsize
    if not transposed:
        leading, stride = (128, 256) if swizzle == 16 else (16, 8 * swizzle)
        places = row // 8 * stride + row % 8 * swizzle + at * size // 16 * leading + at * size % 16
    else:
        line = swizzle // size
        places = row // line * 16 * swizzle + row % line * size + at * swizzle
        leading, stride = (128, 256) if swizzle == 16 else (16 * swizzle, 8 * swizzle)
    places ^= (places >> 7) % (swizzle // 16) << 4
    image = np.zeros((count, (places.max() // 1024 + 1) * 1024 // size), matrices.dtype)
    image[:, places // size] = matrices
    return image.view(np.uint32), SWIZZLES[swizzle] << 62 | stride // 16 << 32 | leading // 16 << 16


def wgmma(types, a, b, c, a_from="shared", swizzle=16, transposes=(0, 0), signs=(1, 1), keeps=1, **settings):
    """`types` are those of D, A and B. Each block of four warps gets its own matrices. Bits come in bytes."""
    (count, k, n), (d_type, a_type, *_) = b.shape, types.replace("b1", "u8").split(".")
    (a_image, a_descriptor), (b_image, b_descriptor) = (
        in_shared(each, swizzle, transposed) for each, transposed in zip((a, b.swapaxes(1, 2)), transposes, strict=True)
    )
    image = np.hstack([a_image, b_image])
    of_c, of_a = held("c", None, d_type, n // 2)[1:], held("a", f"m16n8k{k}", a_type, k // 2)[1:]
    words = {"d": packed(c.reshape(-1, 16, n)[:, *of_c], d_type), "a": packed(a.reshape(-1, 16, k)[:, *of_a], a_type)}
    numbers = [keeps, *signs * (d_type != "s32"), *transposes[a_from == "registers" :] * (width(a_type) == 16)]
    first = vector("%a", 4) if a_from == "registers" else "%rd2"
    statements = f"""{transfer("ld", "d", words["d"])}
mov.u32 %r1, %ctaid.x; mad.wide.u32 %rd1, %r1, {image[0].nbytes}, image; shl.b32 %r2, t, 2; mov.u32 %r3, tile;
copy: mad.wide.u32 %rd4, %r2, 1, %rd1; ld.global.b32 %r4, [%rd4]; add.u32 %r5, %r3, %r2; st.shared.b32 [%r5], %r4;
add.u32 %r2, %r2, 512; setp.lt.u32 %p0, %r2, {image[0].nbytes}; @%p0 bra copy;
fence.proxy.async; bar.sync 0;
shr.u32 %r3, %r3, 4; cvt.u64.u32 %rd4, %r3;
add.u64 %rd2, %rd4, {a_descriptor}; add.u64 %rd3, %rd4, {b_descriptor + a_image[0].nbytes // 16};
wgmma.fence.sync.aligned;
wgmma.mma_async.sync.aligned.m64n{n}k{256 if "b1" in types else k}.{types} {vector("%d", words["d"].shape[-1])},
  {first}, %rd3, {", ".join(map(str, numbers))};
wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"""
    ptx = kernel(around(statements, **words), "d a image", f".shared .align 1024 .b8 tile[{image[0].nbytes}];")
    ran = run_kernel(ptx, *words.values(), image, grid=count, block=128, **settings)
    d = np.zeros((4 * count, 16, n), c.dtype)
    d[:, *of_c] = ran.arrays[0].view(d.dtype)
    return Result(d.reshape(c.shape), bool(ran.run.state.inexact_sources))

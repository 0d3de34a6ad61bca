"""Where a matrix descriptor of wgmma or tcgen05 says that a matrix lies in shared memory."""

from typing import Any

import numpy as np

from bitwatch.probes.numerics.formats import Array
from bitwatch.probes.replay.machine.inexact import EXACT
from bitwatch.probes.replay.machine.lanes import Lanes
from bitwatch.probes.replay.machine.memory import WINDOWS, in_block
from bitwatch.probes.replay.matrix.product import Matrices, condensed, elements_of
from bitwatch.probes.replay.ptx.types import Unsupported

CHUNK = 16
"""Bytes that always stay together. Along k, every product reads two of them."""
_CHUNKS_PER_SWIZZLE = np.array([1, 8, 4, 2])
_WIDE_ATOMS = 1
"""tcgen05's mode that swizzles 128 bytes in pieces of 32. Its other modes are wgmma's, with one more bit below."""


def chunk_addresses(descriptors: Array, rows: Array, k_major: bool, bits: int = 16) -> Array:
    """By matrix, row and half of k; or, where rows are adjacent in memory, by matrix, k and chunk of rows.

    `rows` has those wanted, for each matrix or for all. A transposed matrix of 32 bits has the swizzle of wide atoms.
    """
    fields = descriptors.view(np.int64)[:, None, None]
    start, leading, stride = (fields >> shift & 0x3FFF for shift in (0, 16, 32))
    phase, width = fields >> 49 & 7, _CHUNKS_PER_SWIZZLE[fields >> 62 & 3]
    swizzled, per_chunk = width > 1, 8 * CHUNK // bits
    k, group = np.arange(2 * per_chunk)[:, None], rows[:, None, ::per_chunk] // per_chunk
    if k_major:
        row = rows[:, :, None]
        chunks = start + row // 8 * stride + row % 8 * width + np.arange(2) * np.where(swizzled, 1, leading)
        chunks ^= (chunks >> 3) - phase & width - 1
    elif bits == 32:
        chunks = start + group // 8 * leading + group % 8 + k // 4 * stride + k % 4 * 8
        chunks ^= ((chunks >> 3) - phase & 3) << 1
    else:
        across, down = np.where(swizzled, leading, stride), np.where(swizzled, stride, leading)
        chunks = start + group // width * across + group % width + k // 8 * down + k % 8 * width
        chunks ^= (chunks >> 3) - phase & width - 1
    addresses: Array = (chunks * CHUNK).view(np.uint64)
    return addresses


def check_tcgen05(descriptors: Array, has_wide_atoms: bool = False) -> None:
    """`has_wide_atoms` is whether the operand is one that needs that swizzle, which no other may have."""
    # The ISA wants bit 46 set, but Triton 3.3 leaves it clear, as it is for wgmma.
    if (descriptors >> 47 & 3).any() or (descriptors >> 52 & 0x1FF).any():
        raise Unsupported("its matrix descriptor has an absolute stride, or a reserved bit set")
    modes = descriptors >> 61
    if (modes != _WIDE_ATOMS if has_wide_atoms else modes & 1).any():
        raise Unsupported("the swizzle of 32-byte atoms goes with transposed tf32, and modes 3, 5 and 7 do not exist")


def _load(
    lanes: Lanes, askers: Array, addresses: Array, ranks: Array | None, word: np.dtype[Any], count: int
) -> tuple[Array, Array]:
    each, places = addresses[0].size, addresses.ravel()
    if ranks is None:
        return lanes.memory.load("shared", askers.repeat(each), places, word, count)
    places = in_block(places, ranks.repeat(each)) + np.uint64(WINDOWS["shared"])
    return lanes.memory.load("generic", askers.repeat(each), places, word, count)


def read_matrices(
    lanes: Lanes, askers: Array, addresses: Array, bits: int, k_major: bool, ranks: Array | None = None
) -> Matrices:
    """From `chunk_addresses`, on behalf of one thread for each matrix: in its own block, or in that of a rank."""
    word = np.dtype(f"u{max(1, bits // 8)}")
    words, found = _load(lanes, askers, addresses, ranks, word, CHUNK // word.itemsize)

    def arranged(values: Array) -> Array:
        lines = values.reshape(*addresses.shape[:2], -1)
        return lines if k_major else lines.swapaxes(1, 2)

    found = condensed(found)
    flags = found if found.ndim == 1 else arranged(found.repeat(max(1, 8 // bits), axis=1))
    return Matrices(arranged(elements_of(words, bits)), flags)


def read_padded(
    lanes: Lanes, askers: Array, addresses: Array, bits: int, k_major: bool, ranks: Array | None = None
) -> Matrices:
    """Each chunk starts with 16 packed elements of 4 or 6 bits. The rest of it is never read."""
    places = addresses[..., None] + np.arange(0, 2 * bits, 4, dtype=np.uint64)
    words, found = _load(lanes, askers, places, ranks, np.dtype(np.uint32), 1)
    digits = np.unpackbits(words.view(np.uint8), axis=1, bitorder="little").reshape(*addresses.shape[:2], -1, bits)
    elements = np.packbits(digits, axis=3, bitorder="little")[..., 0]
    if found is not EXACT:
        found = np.bitwise_or.reduce(found.reshape(places.shape), axis=3).repeat(16, axis=2)
        found = found if k_major else found.swapaxes(1, 2)
    return Matrices(elements if k_major else elements.swapaxes(1, 2), found)

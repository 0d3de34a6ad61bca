"""PTX's fundamental types, and the dotted words after an opcode, each of which must be claimed before it may run."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np


@dataclass(frozen=True)
class PtxType:
    name: str
    kind: Literal["pred", "bits", "unsigned", "signed", "float", "packed"]
    bits: int
    dtype: np.dtype[Any]
    """How instructions see a value. Floats other than f32 and f64, and packed types, stay as their bits."""

    @property
    def size(self) -> int:
        return self.dtype.itemsize

    @property
    def storage(self) -> np.dtype[Any]:
        """How a register holds it."""
        return self.dtype if self.kind == "pred" or self.bits > 64 else np.dtype(f"u{self.size}")


def _types() -> list[PtxType]:
    packed = {"f16x2": 32, "bf16x2": 32, "u16x2": 32, "s16x2": 32, "e4m3x2": 16, "e5m2x2": 16, "f32x2": 64}
    packed |= {"e2m3x2": 16, "e3m2x2": 16, "e2m1x2": 8, "ue8m0x2": 16}
    narrow = {"f16": 16, "bf16": 16, "tf32": 32, "e4m3": 8, "e5m2": 8}
    return [
        PtxType("pred", "pred", 1, np.dtype(bool)),
        *(PtxType(f"b{bits}", "bits", bits, np.dtype(f"u{bits // 8}")) for bits in (8, 16, 32, 64)),
        PtxType("b128", "bits", 128, np.dtype("V16")),
        *(PtxType(f"u{bits}", "unsigned", bits, np.dtype(f"u{bits // 8}")) for bits in (8, 16, 32, 64)),
        *(PtxType(f"s{bits}", "signed", bits, np.dtype(f"i{bits // 8}")) for bits in (8, 16, 32, 64)),
        *(PtxType(f"f{bits}", "float", bits, np.dtype(f"f{bits // 8}")) for bits in (32, 64)),
        *(PtxType(name, "float", bits, np.dtype(f"u{bits // 8}")) for name, bits in narrow.items()),
        *(PtxType(name, "packed", bits, np.dtype(f"u{bits // 8}")) for name, bits in packed.items()),
    ]


TYPES = {each.name: each for each in _types()}
PRED, B32, B64, U32, S32, U64, F32, F64 = (TYPES[name] for name in "pred b32 b64 u32 s32 u64 f32 f64".split())


class Unsupported(Exception):
    """PTX that may well be valid, but that the simulator cannot run. The message is a clause that says why."""


class Modifiers:
    def __init__(self, words: Iterable[str]) -> None:
        self.left = list(words)

    def flag(self, word: str) -> bool:
        return self.optional(word) is not None

    def optional(self, *choices: str) -> str | None:
        """Claim the first word that is one of these."""
        found = next((word for word in self.left if word in choices), None)
        if found is not None:
            self.left.remove(found)
        return found

    def required(self, *choices: str) -> str:
        if (found := self.optional(*choices)) is None:
            raise Unsupported(f"it is supported only with one of .{', .'.join(choices)}")
        return found

    def type(self, *choices: str) -> PtxType:
        return TYPES[self.required(*choices)]

    def vector(self, *choices: str) -> int:
        """The number of elements, which is 1 without any of these words."""
        return int((self.optional(*choices) or "v1")[1:])

    def finish(self) -> None:
        if self.left:
            raise Unsupported(f"the modifier .{self.left[0]} is not supported here")

"""Tensor maps (CUtensorMap), which tell TMA how a tensor lies in memory and which box of it one copy moves.

A driver's 128 bytes are opaque, so a capture says in words what they mean. Maps that no driver made have a layout of
bitwatch's own.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bitwatch.probes.errors import UserError, listing, one_line

MAP_BYTES, MAP_ALIGNMENT, MAX_RANK = 128, 64, 5

_TYPES = "u8 u16 u32 s32 u64 s64 f16 f32 f32.ftz f64 bf16 tf32 tf32.ftz b4x16 b4x16_p64 b6x16_p32"
ELEMENT_BITS = {name: int(re.findall(r"\d+", name)[0]) for name in _TYPES.split()}
"""In the order in which `tensormap.replace` numbers them, as are the other choices."""
SWIZZLES, ATOMS, INTERLEAVES, FILLS = (0, 32, 64, 128, 96), ("16", "32", "32flip", "64"), (0, 16, 32), ("zero", "nan")

SIGNATURE = b"bitwatch"
LAYOUT = np.dtype(
    [
        ("signature", "S8"),
        ("global_address", "<u8"),
        ("global_dim", "<u8", MAX_RANK),
        ("global_stride", "<u8", MAX_RANK - 1),
        ("box_dim", "<u2", MAX_RANK),
        ("element_stride", "<u2", MAX_RANK),
        *((name, "u1") for name in "rank elemtype interleave_layout swizzle_mode swizzle_atomicity fill_mode".split()),
        ("unused", "u1", 14),
    ]
)
"""The fields have the names and values of `tensormap.replace`, so `rank` is one less than the number of dimensions."""


@dataclass(frozen=True)
class TensorMap:
    """The arguments of cuTensorMapEncodeTiled. Dimensions go from the innermost out: the reverse of numpy's order."""

    type: str
    """A key of ELEMENT_BITS."""
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    """In bytes, for every dimension but the first."""
    box: tuple[int, ...]
    swizzle: int = 0
    """The bytes of its span."""
    fill: str = "zero"
    """What a load gives outside the tensor."""
    steps: tuple[int, ...] = ()
    """The element strides. By default all are 1."""
    interleave: int = 0
    atom: str = "16"
    """The bytes that the swizzle keeps together."""
    address: int = 0

    @property
    def element_steps(self) -> tuple[int, ...]:
        return self.steps or (1,) * len(self.sizes)

    @property
    def problem(self) -> str | None:
        """Why the driver would refuse it."""
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                return f"its {name} is {one_line(repr(getattr(self, name)), 40)}, not one of {listing(choices, 16)}"
        if self.swizzle == 96 or (self.atom != "16" and self.swizzle != 128):
            return f"the driver has no swizzle of {self.swizzle} bytes with the atom {self.atom}"
        rank = len(self.sizes)
        if not 1 <= rank <= MAX_RANK:
            return f"it has {rank} dimensions, not 1 to {MAX_RANK}"
        if (len(self.strides) + 1, len(self.box), len(self.element_steps)) != (rank,) * 3:
            return f"{rank} dimensions need {rank - 1} strides, and a box and steps of {rank} numbers"
        # With no interleave, the first step has no meaning.
        ranges = ("sizes", self.sizes, 1 << 32), ("box", self.box, 256), ("steps", self.element_steps[1:], 8)
        for name, numbers, most in ranges:
            if not all(1 <= each <= most for each in numbers):
                return f"its {name} {_joined(numbers)} must lie between 1 and {most:,}"
        if any(each % 16 or not 0 <= each < 1 << 40 for each in self.strides):
            return f"its strides {_joined(self.strides)} must be multiples of 16 bytes, below 2^40"
        if self.address % 16:
            return f"its address {self.address:#x} is no multiple of 16"
        if self.fill == "nan" and "f" not in self.type:
            return f"elements of {self.type} cannot be filled with NaN"
        if not self.interleave and (self.row_bytes % 16 or 0 < self.swizzle < self.row_bytes):
            return (
                f"a row of its box has {self.row_bytes} bytes, and must be a multiple of 16 within the swizzle's span"
            )
        return None

    @property
    def row_bytes(self) -> int:
        """In shared memory, where the types with padding take a byte an element."""
        return self.box[0] * (8 if "_p" in self.type else ELEMENT_BITS[self.type]) // 8

    def encoded(self) -> bytes:
        record = np.zeros((), LAYOUT)
        record["signature"], record["global_address"], record["rank"] = SIGNATURE, self.address, len(self.sizes) - 1
        for name, field in _LISTS.items():
            numbers = self.element_steps if name == "steps" else getattr(self, name)
            record[field][: len(numbers)] = numbers
        for name, field in _CHOICE_FIELDS.items():
            record[field] = _CHOICES[name].index(getattr(self, name))
        return record.tobytes()

    @classmethod
    def decoded(cls, data: bytes) -> "TensorMap":
        record = np.frombuffer(data, LAYOUT)[0]
        rank = int(record["rank"]) + 1
        sizes, strides, box, steps = (tuple(record[field][:rank].tolist()) for field in _LISTS.values())
        kind, swizzle, fill, interleave, atom = (int(record[field]) for field in _CHOICE_FIELDS.values())
        choices = SWIZZLES[swizzle], FILLS[fill], steps, INTERLEAVES[interleave], ATOMS[atom]
        return cls(list(ELEMENT_BITS)[kind], sizes, strides[: rank - 1], box, *choices, int(record["global_address"]))

    def for_driver(self) -> list[Any]:
        """The arguments of cuTensorMapEncodeTiled in their order, with the driver's numbers for the choices."""
        number = list(ELEMENT_BITS).index(self.type)
        kind = {"f64": 8, "bf16": 9, "f32.ftz": 10}.get(self.type, number)
        swizzle = SWIZZLES.index(self.swizzle) + ATOMS.index(self.atom)
        # A tensor of one dimension has no stride, but the driver refuses a null pointer.
        shape = self.sizes, self.strides or (0,), self.box, self.element_steps
        choices = INTERLEAVES.index(self.interleave), swizzle, 0, FILLS.index(self.fill)
        return [kind, len(self.sizes), self.address, *([int(each) for each in part] for part in shape), *choices]

    def settings(self) -> str:
        """As a manifest's line has them. Those with their usual value are left out."""
        usual = TensorMap("", (), (), ())
        given = {name: getattr(self, name) for name in _FORMS if getattr(self, name) != getattr(usual, name)}
        return " ".join(f"{name}={_joined(value) if name in _LISTS else value}" for name, value in given.items())

    @classmethod
    def from_settings(cls, words: Sequence[str], address: int) -> "TensorMap":
        """Raises ValueError for a word that is no setting."""
        given: dict[str, str] = {}
        for word in words:
            name, _, value = word.partition("=")
            if name in given or name not in _FORMS or not re.fullmatch(_FORMS[name], value):
                raise ValueError(f'"{one_line(word, 40)}" is repeated, or is no setting such as sizes=64,128')
            given[name] = value
        sizes, strides, box, steps = (tuple(map(int, re.findall(r"\d+", given.get(name, "")))) for name in _LISTS)
        swizzle, interleave = int(given.get("swizzle", 0)), int(given.get("interleave", 0))
        fill, atom = given.get("fill", "zero"), given.get("atom", "16")
        return cls(given.get("type", ""), sizes, strides, box, swizzle, fill, steps, interleave, atom, address)


_LISTS = {"sizes": "global_dim", "strides": "global_stride", "box": "box_dim", "steps": "element_stride"}
_CHOICE_FIELDS = {
    "type": "elemtype",
    "swizzle": "swizzle_mode",
    "fill": "fill_mode",
    "interleave": "interleave_layout",
    "atom": "swizzle_atomicity",
}
_CHOICES: dict[str, Sequence[object]] = {
    "type": list(ELEMENT_BITS),
    "swizzle": SWIZZLES,
    "fill": FILLS,
    "interleave": INTERLEAVES,
    "atom": ATOMS,
}
_FORMS = {
    "type": r"\S+",
    **dict.fromkeys(_LISTS, r"[0-9]{1,14}(,[0-9]{1,14})*"),
    **dict.fromkeys(("swizzle", "interleave"), r"[0-9]{1,3}"),
    **dict.fromkeys(("fill", "atom"), r"\w+"),
}


def _joined(numbers: Sequence[int]) -> str:
    return ",".join(map(str, numbers))


def triton_tensor_map(
    meta: Mapping[str, Any], shape: Sequence[int], strides: Sequence[int], padding: str = "zero", tf32: bool = False
) -> TensorMap:
    """The map that Triton's launcher makes of a TensorDescriptor, given its entry in the kernel's `tensordesc_meta`."""
    if meta.get("is_im2col"):
        raise UserError("a tensor descriptor for im2col cannot be captured.")
    *outer, inner = map(int, shape)
    return TensorMap(
        type="tf32" if tf32 else list(ELEMENT_BITS)[meta["elem_type"]],
        sizes=(inner * (2 if meta["fp4_padded"] else 1), *outer[::-1]),
        strides=tuple(int(each) * meta["elem_size"] for each in strides[-2::-1]),
        box=tuple(meta["block_size"][::-1]),
        swizzle=SWIZZLES[min(meta["swizzle"], 3)],
        fill=padding,
        atom=ATOMS[max(meta["swizzle"] - 3, 0)],
    )


@dataclass(frozen=True)
class DescribedMap:
    """The 128 bytes at `offset` in the arguments, or in the allocation `holder`, and what they mean."""

    holder: int | None
    offset: int
    data: bytes
    allocation: int
    """The index of the one in which its tensor starts."""
    meaning: TensorMap

"""A difference between two programs, and its kinds."""

import hashlib
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from bitwatch.probes.errors import one_line
from bitwatch.probes.pte.details import Gap, ListedChange

# In the order in which they are reported: what is likeliest to be the cause comes before what follows from it.
Kind = Literal[
    "method",
    "constant_method",
    "swapped",
    "constant",
    "nonfinite",
    "argument",
    "operand_order",
    "delegation",
    "op",
    "wiring",
    "shape",
    "dynamism",
    "precision",
    "quantization",
    "storage",
    "order",
    "setting",
    "opaque",
    "memory",
    "other",
]


@dataclass(frozen=True)
class Change:
    kind: Kind
    method: str | None
    text: str
    content: str = ""
    """Whatever tells it from another change that reads the same."""
    also: tuple[Kind, ...] = ()
    """Further kinds that a probe must allow before it allows this change."""
    measured: Gap | None = None

    @property
    def message(self) -> str:
        return f"{one_line(self.method, 80)}: {self.text}" if self.method is not None else self.text

    @property
    def mark(self) -> str:
        return hashlib.sha256(repr((self.kind, self.method, self.text, self.content)).encode()).hexdigest()[:16]

    def is_allowed(self, allow: Collection[str]) -> bool:
        return all(kind in allow for kind in (self.kind, *self.also))

    def listed(self, allow: Collection[str]) -> ListedChange:
        row = ListedChange(kind=self.kind, method=self.method, message=self.message, allowed=self.is_allowed(allow))
        return row.model_copy(update={"measured": self.measured}) if self.measured else row

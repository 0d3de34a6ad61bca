"""The layouts that a sweep can try, by their names."""

import re
from dataclasses import dataclass, replace
from typing import Literal

from bitwatch.probes.errors import one_line

ALL = "all"
MOST_CORES_A_SIDE, MOST_SLICES = 64, 4096


@dataclass(frozen=True)
class Candidate:
    name: str
    sharding: Literal["height", "width", "block"] | None = None
    """None leaves it to ttnn."""
    transposed: bool = False
    grid: tuple[int, int] | None = None
    slicing: Literal["none", "auto", "height", "width"] = "none"
    slices: int = 0

    def cell_parts(self, runtime: str | None) -> dict[str, str]:
        """`runtime` is None for the probe's first."""
        parts = {"candidate": self.name, "runtime": runtime}
        if self.grid:
            parts["orientation"] = "transposed" if self.transposed else "row major"
            parts["cores_x"], parts["cores_y"] = map(str, self.grid)
        return {key: value for key, value in parts.items() if value}


BASE = Candidate("base")
_NAMED = (
    BASE,
    Candidate("H", "height"),
    Candidate("W", "width"),
    Candidate("Tauto", "block", transposed=True),
    Candidate("auto", slicing="auto"),
    Candidate("autoT", transposed=True, slicing="auto"),
    Candidate("autoBS", "block", slicing="auto"),
)
DEFAULT_NAMES = [each.name for each in _NAMED]


def candidate_named(name: str) -> Candidate:
    if name in DEFAULT_NAMES:
        return _NAMED[DEFAULT_NAMES.index(name)]
    if parts := re.fullmatch(r"([TR])([0-9]{1,9})x([0-9]{1,9})", name):
        x, y = int(parts[2]), int(parts[3])
        if not (1 <= x <= MOST_CORES_A_SIDE and 1 <= y <= MOST_CORES_A_SIDE):
            raise ValueError(f"{name} is no grid: each side needs 1 to {MOST_CORES_A_SIDE} cores.")
        return Candidate(name, "block", parts[1] == "T", (x, y))
    if parts := re.fullmatch(r"([hw])([0-9]{1,9})(T?)", name):
        if not 1 <= (count := int(parts[2])) <= MOST_SLICES:
            raise ValueError(f"{name} needs 1 to {MOST_SLICES:,} slices.")
        sliced = Candidate(name, transposed=bool(parts[3]), slices=count)
        return replace(sliced, slicing="height" if parts[1] == "h" else "width")
    raise ValueError(
        f'"{one_line(name, 80)}" is not a candidate. Write {", ".join(DEFAULT_NAMES)} or {ALL}; a grid such as T8x8 or '
        "R8x8; or slices such as h4, w2 or h4T. Case matters."
    )


def expanded(names: list[str], cores: tuple[int, ...]) -> list[Candidate]:
    """With `all` as every block-sharded grid of a device that has these cores."""
    grids = [f"{way}{x}x{y}" for way in "TR" for x in range(cores[0], 0, -1) for y in range(cores[1], 0, -1)]
    listed = dict.fromkeys(each for name in names for each in (grids if name == ALL else [name]))
    return [candidate_named(name) for name in listed]

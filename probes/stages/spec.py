"""The keys of a `stages` probe."""

import fnmatch
import math
import re
from typing import Annotated, Any, Self

from packaging.requirements import Requirement
from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from bitwatch.probes.errors import one_line
from bitwatch.probes.family import Name
from bitwatch.probes.keys import Texts, readable_by
from bitwatch.probes.numerics.tolerance import EXACT, Tolerance
from bitwatch.probes.runtimes.tenstorrent.keys import DeviceKeys
from bitwatch.probes.runtimes.tenstorrent.runtime import TtnnChoice
from bitwatch.probes.runtimes.user_code import CodeSpec
from bitwatch.probes.stages.side import Side

MOST_ELEMENTS = 1 << 30
MOST_DIMENSIONS = 16


def check_shape(shape: list[int]) -> list[int]:
    if not 0 < len(shape) <= MOST_DIMENSIONS or min(shape) < 1 or math.prod(shape) > MOST_ELEMENTS:
        raise ValueError(
            f"a shape has 1 to {MOST_DIMENSIONS} sizes, each 1 or more, and at most {MOST_ELEMENTS:,} elements."
        )
    return shape


def _sizes(written: Any) -> Any:
    if not isinstance(written, str):
        return list(written) if isinstance(written, tuple) else written
    if not re.fullmatch(r"\d{1,12}(\s*[,x]\s*\d{1,12})*,?", text := written.strip("[]() ")):
        raise ValueError(f'"{one_line(written, 80)}" is not a shape. Write one such as 1,3,224,224.')
    return [int(size) for size in re.findall(r"\d+", text)]


def _shapes(written: Any) -> Any:
    if not isinstance(written, list | tuple):
        return [written]
    return [written] if written and isinstance(written[0], int) else list(written)


SideText = Annotated[str, readable_by(Side.of)]
Shape = Annotated[list[int], BeforeValidator(_sizes), AfterValidator(check_shape)]


def matches(name: str, pattern: str) -> bool:
    """A name with brackets in it, such as blocks[0], matches itself."""
    return name == pattern or fnmatch.fnmatchcase(name, pattern.replace("[", "[[]"))


class StagesSpec(CodeSpec, DeviceKeys):
    baseline: SideText
    candidate: SideText
    pool: Name | None = None

    shape: Annotated[list[Shape], BeforeValidator(_shapes)] = []
    inputs: str | None = None
    prefix: SideText | None = None
    seed: int | None = Field(default=None, ge=0, lt=2**31)

    only: Texts = []
    ignore: Texts = []
    tolerance: Tolerance = EXACT
    stage_tolerance: dict[str, Tolerance] = {}
    convert: bool = False
    isolated: bool = False

    ttnn: Annotated[str, readable_by(TtnnChoice.of)] | None = None
    timeout: float = Field(default=600, gt=0)

    @model_validator(mode="after")
    def _keys_go_together(self) -> Self:
        if self.shape and self.inputs:
            raise ValueError("shape generates an input and inputs reads one. Keep one of them.")
        if self.python and self.ttnn:
            raise ValueError("python names an environment and ttnn builds one. Keep one, or put it after a side.")
        if any(Requirement(each).name.lower() == "ttnn" for each in self.requirements):
            raise ValueError('requirements: ttnn needs a Python of its own. Write ttnn = "RELEASE", or --ttnn.')
        return self

    @property
    def sides(self) -> dict[str, Side]:
        """By role, in the order in which they run."""
        written = {"prefix": self.prefix, "baseline": self.baseline, "candidate": self.candidate}
        return {role: Side.of(text) for role, text in written.items() if text}

    @property
    def pool_name(self) -> str:
        names_ttnn = self.ttnn or any(side.ttnn for side in self.sides.values())
        return self.pool or ("tenstorrent" if names_ttnn and not self.plan else "cpu")

    def wants(self, stage: str) -> bool:
        chosen = not self.only or any(matches(stage, pattern) for pattern in self.only)
        return chosen and not any(matches(stage, pattern) for pattern in self.ignore)

    def tolerance_of(self, stage: str) -> Tolerance:
        limits = self.stage_tolerance
        return limits.get(stage) or next((limits[key] for key in limits if matches(stage, key)), self.tolerance)

"""The keys of an `ort` probe."""

from collections import Counter
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from bitwatch.probes.family import Name, ProbeSpec
from bitwatch.probes.keys import NonEmpty, Texts, as_sizes
from bitwatch.probes.numerics.verdict import ToleranceKeys
from bitwatch.probes.ort.side import Side
from bitwatch.probes.runtimes.timing import TimingKeys


def _two_numbers(ends: Any) -> Any:
    numbers = isinstance(ends, list | tuple) and all(type(end) in (int, float) and abs(end) < 1e300 for end in ends)
    if not numbers or len(ends) != 2 or ends[0] > ends[1]:
        raise ValueError("a range is two numbers, the lower first, such as [0, 255].")
    return tuple(ends)


def _distinct_cells(candidates: list[Side]) -> list[Side]:
    name, count = Counter(side.cell_name for side in candidates).most_common(1)[0]
    if count > 1:
        raise ValueError(f'"{name}" is listed twice. Remove one, or give each its own name.')
    return candidates


def _one_release(baseline: Side) -> Side:
    if baseline.is_range:
        raise ValueError("only a candidate can be a range. Name one release, such as 1.20.1.")
    return baseline


Size = Annotated[int, Field(ge=0)]
Range = Annotated[tuple[int | float, int | float], BeforeValidator(_two_numbers)]


class OrtSpec(ToleranceKeys, TimingKeys, ProbeSpec):
    model: str
    baseline: Annotated[Side, AfterValidator(_one_release)]
    candidates: Annotated[list[Side], Field(min_length=1), AfterValidator(_distinct_cells)]
    pool: Name | None = None

    inputs: NonEmpty | None = None
    tokenizer: NonEmpty | None = None
    seed: int = Field(default=0, ge=0, lt=2**31)
    dims: dict[str, Size] = {}
    shapes: dict[str, Annotated[list[Size], BeforeValidator(as_sizes)]] = {}
    ranges: dict[str, Range] = {}
    kv_cache: Literal["both", "empty", "filled"] = "both"

    require_on_provider: Texts = []

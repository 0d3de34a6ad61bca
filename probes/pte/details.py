"""The `details` and `cause` of a `pte` result."""

from pydantic import ConfigDict, Field

from bitwatch.probes.result import Cause, Details, Record


class Counts(Record):
    """Of one program. The candidate's are also the result's measures."""

    ops: int = 0
    delegated_ops: int = 0
    delegate_calls: int = 0
    constants: int = 0
    constants_in_other: int = 0
    """Those whose bytes the other side also has, anywhere."""
    constant_bytes: int = 0
    planned_bytes: int = 0
    file_bytes: int = 0

    @property
    def measures(self) -> dict[str, float]:
        return {name: getattr(self, name) for name in Counts.model_fields}


class SideSummary(Counts):
    op_counts: dict[str, int] = {}
    op_types_only_here: list[str] = []
    signatures_only_here: list[str] = []


class Gap(Record):
    """How far a constant moved."""

    elements: int
    differing: int
    max_ulp: int
    max_abs_error: int | float
    worst_index: list[int] | None
    nonfinite_mismatches: int


class ListedChange(Record):
    kind: str
    method: str | None
    message: str
    allowed: bool
    measured: Gap | None = None


class ListedFeed(Record):
    model_config = ConfigDict(serialize_by_alias=True, validate_by_name=True)

    method: str
    origin: str = Field(alias="from")
    shapes: list[list[int]]


class PteDetails(Details):
    summary: dict[str, SideSummary] = {}
    """By side."""
    changes: list[ListedChange] = []
    feeds: list[ListedFeed] = []
    method: str | None = None
    """The one that was profiled and timed."""


class PteCause(Cause):
    kinds: list[str] = []
    """Of the changes that the probe does not allow."""
    nodes: list[str] = []
    """The first in the ETRecord that depart from the exported graph."""
    departs_in: str | None = None
    """`op` or `partition`."""

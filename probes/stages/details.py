"""The `details` and `cause` of a `stages` result."""

from typing import Literal

from bitwatch.probes.result import Cause, Details, Record, Status
from bitwatch.probes.runtimes.tenstorrent.placement import Placement

Origin = Literal["none", "own", "inherited", "unknown"]


class Tensor(Placement):
    dtype: str | None = None
    shape: list[int] = []
    library: str | None = None


class Chained(Record):
    """In isolated mode, the figures of the first run."""

    status: Status | None = None
    differing: int | None = None
    max_ulp: int | None = None
    max_abs_error: int | float | None = None
    cosine: float | None = None


class StageRow(Record):
    name: str = ""
    status: Status | None = None
    baseline: Tensor | None = None
    candidate: Tensor | None = None
    error: Origin | None = None
    chained: Chained | None = None


class StagesDetails(Details):
    stages: list[StageRow] = []


class StagesCause(Cause):
    stage: str | None = None
    after: str | None = None
    first_changed: str | None = None
    own_error: list[str] = []
    inherited_error: list[str] = []
    between_modules: list[str] = []

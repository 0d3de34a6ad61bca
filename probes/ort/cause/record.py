"""What a search found: the `cause` of a result."""

from typing import Literal

from pydantic import BaseModel, Field, computed_field

from bitwatch.probes.ort.slower_ops import SlowerOp

Role = Literal["baseline", "candidate"]


class DepthError(BaseModel):
    depth: int
    node: str
    op: str
    error: float | None
    """The largest difference over the tensor's mean magnitude. None for another shape, or other NaNs or infinities."""


class Opinion(BaseModel):
    witness: str
    agrees_with: Literal["baseline", "candidate", "both", "neither", "no answer"]
    independent: bool
    """False where it only agrees with the side that it was made from, which is no evidence."""
    note: str | None = None


class Release(BaseModel):
    version: str
    state: Literal["good", "bad", "bad in another way", "skipped"]
    same_symptom: bool = Field(default=False, exclude=True)
    reason: str


class Cause(BaseModel):
    """An empty list says that nothing was found only if its step is in `finished`."""

    summary: list[str] = []
    symptom: str | None = None
    nodes: list[str] = []
    ops: list[str] = []
    graph_nodes: int | None = None
    cuts_tried: int = 0
    shown_by_more_nodes: bool = False
    """The nodes start the fault, and the reproducer needs later ones too to turn it into the cell's symptom."""
    two_models: bool = False
    only_place: bool | None = None
    builds_up: bool = False
    error_by_depth: list[DepthError] = []
    nondeterministic: bool = False
    unsteady: list[Role] = []
    optimizers: list[str] = []
    optimizers_side: Role | None = None
    cures_whole_model: bool = False
    workaround: str | None = None
    looks_wrong: Role | None = None
    opinions: list[Opinion] = []
    first_bad_version: str | None = None
    fixed_in: str | None = None
    releases: list[Release] = []
    slower_ops: list[SlowerOp] = []
    reproducer: str | None = None
    reproducer_confirmed: bool | None = None
    finished: list[str] = []
    unfinished: list[str] = []
    seconds: float = 0

    @computed_field  # type: ignore[prop-decorator]
    @property
    def key(self) -> str | None:
        """Passes or op types, and not node names, so that one fault in two models is one cause."""
        if {"nodes", "optimizers"} & set(self.unfinished):
            return None
        names = self.optimizers or sorted(set(self.ops)) or [each.op for each in self.slower_ops[:1]]
        return f"ort: {', '.join(names)}" if names else None

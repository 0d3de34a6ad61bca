"""What judging remembers of each series, so that a night never has to read the nights before it."""

from pydantic import BaseModel

from bitwatch.probes.result import FORMAT, Result, Status


class Problem(BaseModel):
    """What is wrong on one topic, on one night."""

    kind: str
    reason: str
    marks: set[str] = set()
    """The ways in which it shows. A new one makes it worse."""
    sizes: dict[str, float] = {}
    limits: dict[str, float] = {}
    """For each measure of its size, the value from which a later night is worse."""
    since: str | None = None
    changes: list[str] = []
    """These two are set where it began before the night that found it."""

    def is_worse_than(self, known: "Problem") -> bool:
        larger = any(size > 0 and size >= known.limits.get(name, 0) for name, size in self.sizes.items())
        return larger or not self.marks <= known.marks

    def on_top_of(self, known: "Problem") -> "Problem":
        """So that a problem which comes and goes in several forms is news only once in each."""
        limits = known.limits | {name: max(limit, known.limits.get(name, 0)) for name, limit in self.limits.items()}
        return self.model_copy(update={"marks": self.marks | known.marks, "limits": limits})


class Seen(BaseModel):
    night: str
    facts: dict[str, str]


class Outputs(BaseModel):
    """The candidate's outputs that mismatched on one night."""

    hardware: str
    hashes: dict[str, str]
    """By label."""
    cases_failed: float
    run_ids: list[str]
    """The runs that keep their values."""


class Timing(BaseModel):
    night: str
    figures: dict[str, float]
    over_limit: bool = False
    changes: list[str] = []
    """Of the facts, since the timing before."""


class Step(BaseModel):
    start: int
    """Counted from the first timing ever."""
    before: float
    first_after: float
    after: float


class HardwareMemory(BaseModel):
    """Speed, and the last bits of outputs, belong to the device."""

    last_night: int = 0
    inputs: str | None = None
    reference: Seen | None = None
    outputs: dict[str, str] = {}
    latest_outputs: dict[str, str] = {}
    timed_facts: dict[str, str] = {}
    timings: list[Timing] = []
    dropped: int = 0
    """How many timings have left the front of the list."""
    steps: dict[str, Step] = {}


class TopicMemory(BaseModel):
    good_nights: int = 0
    """In a row, up to now."""
    last_good: Seen | None = None
    announced: Seen | None = None
    known: Problem | None = None
    """As bad as users have been told, or have accepted, that it is."""
    latest: Problem | None = None
    flapping: bool = False
    accepted_at: str | None = None
    """The result behind the news that was last accepted, once that has been taken into account."""
    explained: tuple[str, str] | None = None
    """The candidate's outputs and the facts, when its cause was last sought."""
    latest_outputs: Outputs | None = None
    accepted_outputs: dict[str, Outputs] = {}
    """By hardware, so that workers of two kinds need one acceptance each."""
    before_acceptance: HardwareMemory | None = None
    reopenings: int = 0
    """How many undone acceptances have been taken into account."""


class Cell(BaseModel):
    name: str
    family: str
    parts: dict[str, str]
    job: str | None = None


class SeriesMemory(BaseModel):
    probe: str
    pool: str
    cell: Cell | None = None
    """None for a series that only stands for cells that could not be listed."""
    nights: int = 0
    judged: list[str] = []
    """The ids of the latest results, so that judging one again after a crash changes nothing."""
    verified_at: float | None = None
    stands_for_job: bool = False
    unverified_nights: int = 0
    last_agreement: Status | None = None
    fallbacks: set[str] | None = None
    has_fitted: bool = False
    hardware: dict[str, HardwareMemory] = {}
    topics: dict[str, TopicMemory] = {}
    added_cases: set[str] = set()

    def new_cases(self, result: Result) -> set[str]:
        return set(result.added_cases) - self.added_cases


class SuiteMemory(BaseModel):
    format: int = FORMAT
    saved_at_ms: int = 0
    series: dict[str, SeriesMemory] = {}
    probes: dict[str, str] = {}
    """A hash of each probe's table, as of the last night."""

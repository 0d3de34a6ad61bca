"""How states and series are drawn. The colours are Okabe and Ito's, and each goes with a mark or a symbol."""

from dataclasses import dataclass

from bitwatch.probes.result import TOO_MUCH_MEMORY, Result
from bitwatch.tracking.store.records import RunRecord


@dataclass(frozen=True)
class Style:
    mark: str
    colour: str
    ink: str = "#111111"
    is_problem: bool = False


MISSING = "missing"
# Passes are pale and problems strong, so that what needs attention stands out in greyscale too.
STYLES = {
    "identical": Style("=", "#cdeadf"),
    "close": Style("≈", "#cfe8f8"),
    "planned": Style("p", "#ececec"),
    "infeasible": Style("/", "#cfcfcf"),
    "too slow": Style("S", "#e69f00", is_problem=True),
    TOO_MUCH_MEMORY: Style("M", "#e69f00", is_problem=True),
    "unverified": Style("?", "#f0e442", is_problem=True),
    MISSING: Style("∅", "#333333", "#ffffff", is_problem=True),
    "mismatch": Style("≠", "#c24e00", "#ffffff", is_problem=True),
    "crash": Style("!", "#9c3a70", "#ffffff", is_problem=True),
}
BLUE, VERMILION, GREY = "#0072b2", "#d55e00", "#6e7781"
LINE_COLOURS = (BLUE, "#e69f00", "#009e73", "#cc79a7", VERMILION, "#56b4e9", "#000000")
SYMBOLS = ("circle", "square", "diamond", "triangle-up", "cross", "star")
PATTERNS = ("", "/", ".", "x", "\\", "-")


def state_of(record: RunRecord | Result) -> str:
    if record.speed_unverified and record.status.agrees:
        return "unverified"
    if record.memory_over_limit and not record.status.fails:
        return TOO_MUCH_MEMORY
    return "too slow" if record.too_slow and not record.status.fails else record.status.value


def urgency(state: str) -> int:
    return list(STYLES).index(state) if STYLES[state].is_problem else 0

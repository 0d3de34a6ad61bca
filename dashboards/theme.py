"""How states and series are drawn. The colours are Okabe and Ito's, and each goes with a mark or a symbol."""

from dataclasses import dataclass

from bitwatch.probes.result import TOO_MUCH_MEMORY, Result
from bitwatch.tracking.store.records import RunRecord


@dataclass(frozen=True)
class Style:
    mark: str
    colour: str
    ink: str = "var(--ink)"
    is_problem: bool = False


MISSING = "missing"
_DARK, _LIGHT = "#111111", "#ffffff"
# Passes are pale and blue, and problems strong and warm, so nothing rests on red against green, or on colour at all.
# What is see-through suits both the light theme and the dark.
STYLES = {
    "identical": Style("=", "#56b4e940"),
    "close": Style("≈", "#56b4e920"),
    "planned": Style("p", "#8888881c"),
    "infeasible": Style("/", "#88888840"),
    "too slow": Style("S", "#e69f00", _DARK, is_problem=True),
    TOO_MUCH_MEMORY: Style("M", "#e69f00", _DARK, is_problem=True),
    "unverified": Style("?", "#f0e442", _DARK, is_problem=True),
    MISSING: Style("∅", "#5c6370", _LIGHT, is_problem=True),
    "mismatch": Style("≠", "#c24e00", _LIGHT, is_problem=True),
    "crash": Style("!", "#9c3a70", _LIGHT, is_problem=True),
}
BLUE, VERMILION, GREY = "#2b8cc9", "#d55e00", "#828a95"
LINE_COLOURS = (BLUE, "#e69f00", "#009e73", "#cc79a7", VERMILION, "#56b4e9", GREY)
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

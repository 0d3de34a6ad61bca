"""A `stages` result as a table, a row a stage."""

from bitwatch.probes.result import Comparison, Result
from bitwatch.probes.stages.details import StageRow, StagesCause, StagesDetails

MOST_ROWS = 80
_BEFORE_THE_CAUSE = 5


def stage_lines(result: Result) -> list[str]:
    stages = StagesDetails.read(result.details).stages
    if not stages:
        return []
    comparisons = {each.name: each for each in result.comparisons}
    names, cause = [each.name for each in stages], StagesCause.read(result.cause).stage
    start = max(0, min((names.index(cause) if cause in names else 0) - _BEFORE_THE_CAUSE, len(stages) - MOST_ROWS))
    shown = stages[start : start + MOST_ROWS]
    rows = [_row(each, comparisons.get(each.name), each.name == cause) for each in shown]
    headings = [heading for heading in rows[0] if any(row[heading] for row in rows)]
    rows.insert(0, {heading: heading for heading in headings})
    widths = {heading: max(len(row[heading]) for row in rows) for heading in headings}
    lines = ["  ".join(row[heading].ljust(widths[heading]) for heading in headings).rstrip() for row in rows]
    if len(shown) < len(stages):
        lines.append(f"These are stages {start + 1} to {start + len(shown)} of {len(stages)}; --json has all.")
    return [*lines, ""]


def _row(stage: StageRow, found: Comparison | None, is_cause: bool) -> dict[str, str]:
    sides = {"Baseline": stage.baseline, "Candidate": stage.candidate}
    kinds = dict.fromkeys(f"{each.dtype} {each.shape}" for each in sides.values() if each)
    places = {role: each.in_words if each else "-" for role, each in sides.items()}
    on_host = all(place in ("host", "file") for place in places.values())
    measured = found if found and found.differing and found.max_ulp is not None else None
    return {
        "": ">" if is_cause else "",
        "Stage": stage.name,
        "Tensor": " against ".join(kinds),
        "Status": str(stage.status),
        "Error is": "" if stage.error in (None, "none") else str(stage.error),
        "Differing": f"{measured.differing:,} of {measured.elements:,}" if measured else "",
        "Largest": f"{measured.max_abs_error or 0:.3g}" if measured else "",
        "Cosine": f"{measured.cosine:.7f}" if measured and measured.cosine is not None else "",
        **{role: "" if on_host else place for role, place in places.items()},
    }

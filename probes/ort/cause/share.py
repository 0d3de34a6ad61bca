"""How much of the whole model's difference one place accounts for."""

import math

from bitwatch.probes.numerics.formats import FORMATS
from bitwatch.probes.ort.cause.faults import Judge
from bitwatch.probes.ort.cause.locate import Place
from bitwatch.probes.ort.cause.recurrence import Recurrence
from bitwatch.probes.ort.cause.runner import Outcome
from bitwatch.probes.ort.session import Failure
from bitwatch.probes.ort.stored import StoredTensors

MOST_LEFT_OVER = 0.1


def accounts_for_all(ends: tuple[Outcome, Outcome] | None, whole: Recurrence, judge: Judge) -> bool:
    """Whether the baseline gives nearly the candidate's outputs, once it takes the candidate's results for a cut."""
    baseline, candidate = (side.outcomes[whole.feed] for side in (whole.baseline, whole.candidate))
    if ends is None or whole.fault is None:
        return False
    if isinstance(ends[1], Failure) or isinstance(baseline, Failure) or isinstance(candidate, Failure):
        return False
    left_over = judge.faults(StoredTensors(baseline.files | ends[1].files), candidate)
    return all(
        math.isfinite(whole.fault.size) and fault.size <= MOST_LEFT_OVER * whole.fault.size for fault in left_over
    )


def is_rounding(place: Place) -> bool:
    """Whether its error is no more than the coarsest number type at its edge would explain."""
    trial = place.trial
    outputs = [] if isinstance(trial.candidate, Failure) else trial.candidate.files.values()
    types = {stored.dtype for piece in trial.pieces for stored in (*piece.cut.feed.values(), *outputs)}
    return any(place.fault.size <= (FORMATS[name].default_tolerance or 0) for name in types if name in FORMATS)

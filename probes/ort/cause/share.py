"""How much of the whole model's difference one place accounts for."""

import math

from bitwatch.probes.numerics.formats import FORMATS
from bitwatch.probes.ort.cause.faults import Judge
from bitwatch.probes.ort.cause.locate import Locator, Place
from bitwatch.probes.ort.cause.recurrence import Recurrence
from bitwatch.probes.ort.cause.trials import Trial, Trials
from bitwatch.probes.ort.session import Failure
from bitwatch.probes.ort.stored import StoredTensors

MOST_LEFT_OVER = 0.1


def is_only_place(locator: Locator, trials: Trials, whole: Recurrence, judge: Judge) -> bool:
    """Where the locator's place is not enough, it moves to a wider one that is, or else to the worst."""
    baseline, candidate = (side.outcomes[whole.feed] for side in (whole.baseline, whole.candidate))
    assert whole.fault and locator.place and not isinstance(baseline, Failure)
    allowed = MOST_LEFT_OVER * (whole.fault.size if math.isfinite(whole.fault.size) else 1)

    def is_enough(trial: Trial) -> bool:
        """Whether the baseline gives nearly the candidate's outputs, once it takes the candidate's results here."""
        ends = trials.carried_on(trial)
        if ends is None or isinstance(ends[1], Failure):
            return False
        return all(
            fault.size <= allowed for fault in judge.faults(StoredTensors(baseline.files | ends[1].files), candidate)
        )

    place = locator.place
    if not locator.gradual and (
        is_enough(place.trial) or (not locator.fails_elsewhere(place) and locator.widen(place, is_enough))
    ):
        return True
    locator.look_for_worse(place)
    return locator.place is not place and is_enough(locator.place.trial)


def is_rounding(place: Place, trials: Trials) -> bool:
    """Whether its error is one step of a quantiser, or what the coarsest float type at its edge would explain."""
    trial, anatomy, tensor = place.trial, trials.candidate.anatomy, place.fault.tensor
    if isinstance(trial.candidate, Failure) or tensor not in anatomy.producer:
        return False
    # A quantiser that is wrong by itself is a fault; one that follows other nodes only rounds what they give it.
    if anatomy.nodes[anatomy.producer[tensor]].op_type.endswith("QuantizeLinear") and place.fault.is_off_by_one:
        return len(trial.nodes) > 1
    edge = [*trial.candidate.files.values(), *(stored for piece in trial.pieces for stored in piece.cut.feed.values())]
    return any(
        place.fault.size <= (FORMATS[each.dtype].default_tolerance or 0) for each in edge if each.dtype in FORMATS
    )

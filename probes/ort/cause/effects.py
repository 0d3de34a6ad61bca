"""What a cut's difference does to the outputs of the whole model, and whether the whole model has it at all."""

import math
from pathlib import Path

from bitwatch.probes.cases.stored import StoredTensors
from bitwatch.probes.errors import Failure
from bitwatch.probes.numerics.formats import FORMATS
from bitwatch.probes.ort.cause.faults import Fault, Judge
from bitwatch.probes.ort.cause.recurrence import Recurrence
from bitwatch.probes.ort.cause.runner import Outcome
from bitwatch.probes.ort.cause.trials import Trial, Trials

MOST_LEFT_OVER = 0.1


class Effects:
    def __init__(self, trials: Trials, whole: Recurrence, judge: Judge) -> None:
        assert whole.fault
        self._trials, self._judge, self.whole = trials, judge, whole.fault
        self._baseline, self._candidate = (side.outcomes[whole.feed] for side in (whole.baseline, whole.candidate))
        self._wrong_outputs = {fault.tensor for fault in judge.faults(self._baseline, self._candidate)}
        self._ends: dict[Path, tuple[Outcome, Outcome] | None] = {}

    def matters(self, trial: Trial) -> bool:
        """Whether the cut's difference alone, carried to the end of the model, brings about the whole's symptom."""
        return self._carried_on(trial) is None or self.reach(trial) > 0

    def reach(self, trial: Trial) -> float:
        """The size of the fault that it makes in outputs which really are wrong."""
        ends = self._carried_on(trial)
        sizes = [
            fault.size or math.ulp(0)
            for fault in (self._judge.faults(*ends) if ends else [])
            if (self.whole.symptom != "values" if fault.is_crash else fault.is_like(self.whole))
            and (fault.is_crash or fault.tensor in self._wrong_outputs)
        ]
        return max(sizes, default=0)

    def is_enough(self, trial: Trial) -> bool:
        """Whether the baseline gives nearly the candidate's outputs, once it takes the candidate's results here."""
        ends = self._carried_on(trial)
        if ends is None or isinstance(ends[1], Failure) or isinstance(self._baseline, Failure):
            return False
        allowed = MOST_LEFT_OVER * (self.whole.size if math.isfinite(self.whole.size) else 1)
        left_over = self._judge.faults(StoredTensors(self._baseline.files | ends[1].files), self._candidate)
        return all(fault.size <= allowed for fault in left_over)

    def is_real(self, fault: Fault) -> bool:
        """Whether the tensor differs with all that leads up to it in place. Cutting can let a bad fusion fire."""
        anatomy = self._trials.candidate.anatomy
        if fault.tensor not in anatomy.producer:
            return True
        trial = self._trials.run_up_to(fault.tensor)
        found = self._judge.faults(trial.baseline, trial.candidate) if trial else [fault]
        return any(each.symptom != "values" or each.size >= MOST_LEFT_OVER * min(fault.size, 1) for each in found)

    def is_rounding(self, trial: Trial, fault: Fault) -> bool:
        """Whether its error is one step of a quantiser, or what the coarsest float type at its edge would explain."""
        anatomy = self._trials.candidate.anatomy
        if isinstance(trial.candidate, Failure) or fault.tensor not in anatomy.producer:
            return False
        # A quantiser that is wrong by itself is a fault; one that follows other nodes only rounds what they give it.
        if anatomy.nodes[anatomy.producer[fault.tensor]].op_type.endswith("QuantizeLinear") and fault.is_off_by_one:
            return len(trial.nodes) > 1
        edge = [*trial.candidate.files.values(), *(each for piece in trial.pieces for each in piece.cut.feed.values())]
        return any(fault.size <= (FORMATS[each.dtype].default_tolerance or 0) for each in edge if each.dtype in FORMATS)

    def _carried_on(self, trial: Trial) -> tuple[Outcome, Outcome] | None:
        if trial.folder not in self._ends:
            self._ends[trial.folder] = self._trials.carried_on(trial)
        return self._ends[trial.folder]

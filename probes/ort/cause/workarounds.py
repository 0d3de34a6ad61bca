"""Looking for a cure on the cut, where runs are cheap, and confirming it on the whole model."""

from pathlib import Path

from bitwatch.probes.errors import Failure
from bitwatch.probes.ort.cause.faults import Judge
from bitwatch.probes.ort.cause.passes import Workload, least_cure, workaround
from bitwatch.probes.ort.cause.recurrence import Recurrence
from bitwatch.probes.ort.cause.runner import Outcome
from bitwatch.probes.ort.cause.trials import Trial
from bitwatch.probes.ort.child.serve_session import LEVELS
from bitwatch.probes.ort.records import OrtCause, Role


class Workarounds:
    def __init__(self, whole: Recurrence, cut: Trial | None, judge: Judge, repeats: int, scratch: Path) -> None:
        self._whole, self._cut, self._judge, self._repeats, self._scratch = whole, cut, judge, repeats, scratch

    def find(self, cause: OrtCause, model_names: dict[Role, str]) -> None:
        """Fills in the cause as it goes, so that a set which is not yet confirmed survives the end of the time."""
        crashed = self._whole.fault is not None and self._whole.fault.is_crash
        # Making the right side as wrong as the other would be no cure.
        roles: list[Role] = ["candidate"] if crashed or cause.looks_wrong == "candidate" else ["candidate", "baseline"]
        for role in roles[:: -1 if cause.looks_wrong == "baseline" else 1]:
            whole, passes = self._whole_workload(role), []
            if self._cut and (passes := least_cure(self._cut_workload(self._cut, role))) and not cause.optimizers:
                cause.optimizers, cause.optimizers_side = passes, role
                cause.workaround = workaround(model_names[role], whole.runner.setup.side, passes)
            if not (passes and whole.cured_by(passes)):
                passes = least_cure(whole) if passes or cause.only_place is False or not self._cut else []
            if passes:
                side = whole.runner.setup.side
                cause.optimizers, cause.optimizers_side, cause.cures_whole_model = passes, role, True
                cause.workaround = workaround(model_names[role], side, passes)
                return
        for role in roles:
            self._lower_the_level(cause, role)

    def _lower_the_level(self, cause: OrtCause, role: Role) -> None:
        """For what no name disables."""
        whole = self._whole_workload(role)
        lower = list(LEVELS)[: list(LEVELS).index(whole.runner.setup.side.opt)]
        if cause.workaround or cause.optimizers or not lower:
            return
        if self._cut and not self._cut_workload(self._cut, role).cured_by(opt="off"):
            return
        if level := next((level for level in reversed(lower) if whole.cured_by(opt=level)), None):
            cause.optimizers_side, cause.cures_whole_model = role, True
            cause.workaround = f"options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.{LEVELS[level]}"

    def _whole_workload(self, role: Role) -> Workload:
        own, other = (self._whole.baseline, self._whole.candidate)[:: 1 if role == "baseline" else -1]
        feeds = [case.files for case in own.runner.setup.cases]

        def is_cured(outcomes: list[Outcome]) -> bool:
            return all(_agree(self._judge, role, *pair) for pair in zip(outcomes, other.outcomes, strict=True))

        return Workload(own.runner, own.graph.path, feeds, is_cured, self._repeats, self._scratch)

    def _cut_workload(self, cut: Trial, role: Role) -> Workload:
        runner, judge = getattr(self._whole, role).runner, self._judge.for_cut(cut.baseline, cut.candidate)
        piece, other = (cut.pieces[0], cut.candidate) if role == "baseline" else (cut.pieces[1], cut.baseline)

        def is_cured(outcomes: list[Outcome]) -> bool:
            return _agree(judge, role, piece.renamed(outcomes[0]), other)

        return Workload(runner, piece.path, [piece.cut.feed], is_cured, self._repeats, self._scratch)


def _agree(judge: Judge, role: Role, own: Outcome, other: Outcome) -> bool:
    return judge.agree(other, own) if role == "candidate" else not isinstance(own, Failure) and judge.agree(own, other)

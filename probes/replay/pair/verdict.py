"""Whether two kernels give the same bits. Agreement on the simulator stands only if it would on a GPU too."""

import re
from dataclasses import dataclass, replace

from bitwatch.probes.errors import listing
from bitwatch.probes.numerics.tolerance import Tolerance
from bitwatch.probes.numerics.verdict import Verdict
from bitwatch.probes.replay.judge.verdict import Judgement
from bitwatch.probes.replay.machine.inexact import Inexact
from bitwatch.probes.replay.pair.cause import cause_of_pair
from bitwatch.probes.replay.pair.outputs import Round
from bitwatch.probes.replay.pair.trials import give_approximations_errors, with_other_contents
from bitwatch.probes.replay.records import ReplayCause, Variant
from bitwatch.probes.result import Finding, Status
from bitwatch.probes.runtimes.scratch import scratch_folder

_FUNCTIONS = re.compile(r"\b(div|rcp|sqrt|rsqrt|ex2|lg2|sin|cos|tanh)\.")
"""Those that have an approximate form."""


@dataclass
class Answer:
    verdict: Verdict
    cause: ReplayCause
    judgement: Judgement


def answer_for(both: Round, tolerance: Tolerance | None) -> Answer:
    """Both runs came to their end."""
    judgement = both.judged(tolerance)
    answer = Answer(judgement.verdict, ReplayCause(), judgement)
    if answer.verdict.status.agrees or answer.verdict.is_vacuous:
        _check_stores_of_one_side(both, answer, tolerance)
    if answer.verdict.status.agrees:
        _check_approximations(both, answer, tolerance)
    if judgement.to_blame and not answer.cause.summary:
        answer.cause = cause_of_pair(both, judgement)
        _try_other_contraction(both, answer, tolerance)
    return answer


def _check_stores_of_one_side(both: Round, answer: Answer, tolerance: Tolerance | None) -> None:
    """Memory may hold by luck what one side fails to store. A kernel that works in place may rightly skip it."""
    if not (places := both.stored_by_one()):
        return
    count = sum(int(each.sum()) for each in places.values())
    what = f"Only one side stores {count:,} bytes of {listing(places)}, which happen to hold those values already"
    with scratch_folder() as folder:
        sides = (replace(each, launch=with_other_contents(each.launch, places, folder)) for each in both.versions)
        trial = Round.of(*sides)
        if stop := trial.left.stop or trial.right.stop:
            answer.verdict.withhold_pass(f"{what}. With other contents there, a run stops: {stop}")
        elif (judgement := trial.judged(tolerance)).verdict.status is Status.MISMATCH:
            answer.verdict.overrule(Status.MISMATCH, f"{what}. With other contents there, the results differ.")
            answer.cause = cause_of_pair(trial, judgement, values_are_real=False)
        else:
            answer.verdict.findings.append(
                Finding(kind="skipped_store", message=f"{what}, as they do with other contents.")
            )


def _on_one_side(both: Round, kind: Inexact) -> str:
    """The instructions that gave such inexact values on one side only, in words."""
    theirs, ours = (
        {name: line for (found, name), line in run.state.inexact_sources.items() if found is kind}
        for run in (both.left, both.right)
    )
    return "; ".join(
        f"only the {role} has {listing(f'{name} at line {own[name]}' for name in own if name not in other)}"
        for role, own, other in (("candidate", ours, theirs), ("baseline", theirs, ours))
        if own.keys() - other.keys()
    )


def _check_approximations(both: Round, answer: Answer, tolerance: Tolerance | None) -> None:
    verdict, is_tolerant = answer.verdict, bool(tolerance and not tolerance.exact and tolerance.max_ulp != 0)
    sources = [*both.left.state.inexact_sources, *both.right.state.inexact_sources]
    alone, differs = _on_one_side(both, Inexact.APPROXIMATE), False
    is_settled = both.is_one_kernel_twice or (verdict.status is Status.CLOSE and is_tolerant)
    if not is_settled and any(kind is Inexact.APPROXIMATE for kind, _ in sources):
        trial = Round.of(*(each.with_instrument(give_approximations_errors) for each in both.versions))
        if stop := trial.left.stop or trial.right.stop:
            verdict.withhold_pass(f"Whether the sides approximate alike cannot be told. With errors in those: {stop}")
            return
        judgement = trial.judged(None)
        if differs := judgement.verdict.status is Status.MISMATCH:
            answer.cause = cause_of_pair(trial, judgement, values_are_real=False)
            answer.cause.kind = "approximation"
    how = alone or ("with the same instructions, but of other values" if differs else "")
    if not (how := how or _on_one_side(both, Inexact.MATRIX_UNIT)):
        return
    what = f"The sides approximate differently: {how}."
    if is_tolerant:
        message = f"{what} The tolerance was held against the simulator's values, and not against a GPU's errors."
        verdict.findings.append(Finding(kind="approximation", message=message))
        if verdict.status is Status.IDENTICAL:
            verdict.overrule(Status.CLOSE, "The simulator gives the same bits, but the sides approximate differently.")
    elif differs and (alone or _FUNCTIONS.search(answer.cause.ptx or "")):
        verdict.overrule(Status.MISMATCH, f"{what} The simulator's true values agree, but a GPU's errors will not.")
    else:  # such as operands that differ in a last bit, which rounding hides further on
        verdict.withhold_pass(f"{what} The simulator gives the same bits, and a GPU may not.")


def _try_other_contraction(both: Round, answer: Answer, tolerance: Tolerance | None) -> None:
    """It is named only if it takes the whole difference away."""
    if both.left.fmad != both.right.fmad or not (both.left.program.fusable or both.right.program.fusable):
        return
    variant = Variant(fmad=not both.left.fmad)
    trial = Round.of(*(each.changed(fmad=variant.fmad) for each in both.versions))
    if not (trial.left.stop or trial.right.stop) and trial.judged(tolerance).verdict.status is Status.IDENTICAL:
        answer.cause.vanishes_with = [variant]
        answer.cause.summary.append(
            f"The difference vanishes with {variant}: it lies in which multiplies fuse with adds."
        )

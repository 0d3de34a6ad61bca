"""From both sides' traces to a verdict. Nothing here passes what was not computed, or not compared."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from bitwatch.probes.errors import listing
from bitwatch.probes.numerics.compare import compare_as, compare_named, compare_tensors, tensor_findings
from bitwatch.probes.numerics.formats import FORMATS, Array, common_type, type_name
from bitwatch.probes.numerics.tolerance import EXACT, Tolerance
from bitwatch.probes.numerics.verdict import Verdict, judge_failure, proves_nothing, worst
from bitwatch.probes.result import Comparison, Finding, Status
from bitwatch.probes.stages.trace import Stage, Trace

_MASK, _INPUT = re.compile(r"masks?$", re.IGNORECASE), re.compile(r"input|x$", re.IGNORECASE)
_NUMBERED = re.compile("[0-9]|^.$")
_OUTPUT = re.compile("out|logit|prob|pred|result|final|head|fc|classifier", re.IGNORECASE)


def is_paired(comparison: Comparison) -> bool:
    return comparison.dtype is not None and comparison.candidate_dtype is not None


def first_departure(comparisons: Sequence[Comparison]) -> Comparison | None:
    """The first of the worst. A stage that one side lacks counts only if no pair mismatches: fusing drops stages."""
    differing = [each for each in comparisons if each.status is not Status.IDENTICAL]
    return max(differing, key=lambda each: (each.status.severity, is_paired(each)), default=None)


def judge_stages(baseline: Trace, candidate: Trace, comparisons: list[Comparison], remedy: str) -> Verdict:
    verdicts = list(_obstacles(baseline, candidate, remedy))
    values = _judge_values(baseline, candidate, comparisons)
    verdict = worst([*verdicts, values] if values.status.fails or not verdicts else verdicts)
    verdict.failure = verdict.failure or next((each.failure for each in verdicts if each.failure), None)
    verdict.comparisons = comparisons
    verdict.findings += [*_structure_findings(baseline, candidate), *tensor_findings(comparisons)]
    return verdict


def with_isolated(chained: Verdict, baseline: Trace, fed: Trace) -> Verdict:
    """The comparisons are the isolated run's, but errors that pass one by one can add up: both runs must pass."""
    isolated = judge_stages(baseline, fed, comparisons_of(baseline, fed), "")
    if isolated.status.severity > chained.status.severity:
        return worst([isolated, chained])
    if isolated.status.severity < chained.status.severity:
        chained.reason += " No stage does so when it is given the baseline's input."
    return replace(chained, comparisons=isolated.comparisons)


def _obstacles(baseline: Trace, candidate: Trace, remedy: str) -> Iterator[Verdict]:
    if baseline.failure or candidate.failure:
        yield judge_failure(baseline.failure, candidate.failure, remedy)
    sides = (baseline, candidate)
    hollow = [each.role for each in sides if each.computes is False]
    if hollow or any(not stage.is_real for each in sides for stage in each.stages.values()):
        who = "Both sides" if len(hollow) > 1 else f"The {hollow[0] if hollow else 'prefix'}"
        yield Verdict(
            Status.UNVERIFIED,
            f"{who} ran on ttnn's mock device, which computes nothing, so no value from it was compared. "
            "Use a card or a simulator for the numbers.",
        )


def _judge_values(baseline: Trace, candidate: Trace, comparisons: Sequence[Comparison]) -> Verdict:
    if not baseline.stages:
        who = "The baseline gave no stage" if comparisons else "Neither side gave a stage"
        return Verdict(Status.UNVERIFIED, f"{who}, so there is nothing to compare. Yield (name, tensor) for each.")
    count, first = len(comparisons), first_departure(comparisons)
    if not count:
        return Verdict(Status.UNVERIFIED, "No stage was compared.")
    if first is None:
        subject = f"All {count} stages have" if count > 1 else "The one stage has"
        verdict = Verdict(Status.IDENTICAL, f"{subject} the same bits on both sides.")
    else:
        alike = sum(each.status is first.status for each in comparisons)
        share = f"{alike} of {count} stages {'mismatch' if first.status.fails else 'differ'}."
        verdict = Verdict(first.status, f"{departure_in_words(first)} {share}")
    verdict.withhold_pass(proves_nothing(comparisons, "stage", on_device=True))
    final = _final(baseline, candidate, comparisons)
    verdict.withhold_pass(proves_nothing(final, "final stage", main=final))
    return verdict


def _final(baseline: Trace, candidate: Trace, comparisons: Sequence[Comparison]) -> list[Comparison]:
    """Those of the final output. A stage that only may be it counts too, unless it is all -inf, as a mask can be."""
    sure, possible = set[str](), set[str]()
    for side in [each for each in (baseline, candidate) if not each.is_dumps] or [baseline, candidate]:
        last, others = _last_dumps(side) if side.is_dumps else _last_given(side)
        sure.update(name for name in last if not _MASK.search(name))
        possible.update(last, others)
        if not side.is_dumps:  # an argmax of NaN is a number
            possible.update([each.name for each in comparisons if "float" in str(each.dtype)][-1:])

    def may_be_lost(each: Comparison) -> bool:
        has_no_number = each.name in possible and each.baseline_nonfinite == each.elements
        return has_no_number and is_paired(each) and not (baseline.stages[each.name].read() == -math.inf).all()

    return [each for each in comparisons if each.name in sure or may_be_lost(each)]


def _last_given(code: Trace) -> tuple[list[str], list[str]]:
    """Its final stages, and those that may be: what it returned all at once, and the last that is compared."""
    returned = [name for name, stage in code.stages.items() if not stage.can_be_fed]
    return code.last_value[-1:] if code.ends_in_dict else code.last_value, [*returned, *code.last_kept]


def _last_dumps(dumps: Trace) -> tuple[list[str], list[str]]:
    """Files do not say which was computed last, so their names must."""
    last = [name for name in dumps.stages if not (_MASK.search(name) or _INPUT.match(name))][-1:]
    wholes = tuple(name.rpartition(".")[0] + "." for name in last)
    others = [name for name in dumps.stages if name in last or name.startswith(wholes) or _OUTPUT.search(name)]
    if not any(map(_OUTPUT.search, last)):  # then only stages that are numbered with it are known to come before it
        is_numbered = any(map(_NUMBERED.search, last))
        others += [name for name in dumps.stages if not (is_numbered and _NUMBERED.search(name))]
    return [] if dumps.left_out else last, others


def departure_in_words(first: Comparison) -> str:
    return f"{first.name} is the first stage that differs: {first.reason}."


def _structure_findings(baseline: Trace, candidate: Trace) -> Iterator[Finding]:
    for side, other in ((candidate, baseline), (baseline, candidate)):
        if not side.failure and (lacking := [name for name in other.stages if name not in side.stages]):
            yield Finding(kind="missing_stage", message=f"The {side.role} lacks: {listing(lacking)}.")
    shared = [name for name in baseline.stages if name in candidate.stages]
    if not (baseline.is_dumps or candidate.is_dumps):
        theirs = (name for name in candidate.stages if name in baseline.stages)
        if swap := next(((old, new) for old, new in zip(shared, theirs, strict=True) if old != new), None):
            message = "The candidate gives {1} before {0}. Stages are paired by name, in the baseline's order."
            yield Finding(kind="order", message=message.format(*swap))
    pairs = [(baseline.stages[name], candidate.stages[name]) for name in shared]
    unlike = [(old, new) for old, new in pairs if (old.type, old.shape) != (new.type, new.shape)]
    if converted := [new.name for _, new in unlike if new.comparison and new.comparison.status.agrees]:
        yield Finding(kind="converted", message=f"Compared by value, across types or layouts: {listing(converted)}.")
    if unseen := [new.name for _, new in unlike if not new.comparison]:
        yield Finding(kind="reshaped", message=f"The type or shape changed in: {listing(unseen)}.")


def stage_order(baseline: Trace, candidate: Trace) -> list[str]:
    """The baseline's, with each stage that it lacks after the one that it follows in the candidate.

    File names say nothing of what was computed first, so against a folder it is the order in which the code ran.
    """
    if baseline.is_folder and not candidate.is_dumps:
        baseline, candidate = candidate, baseline
    following: dict[str | None, list[str]] = {}
    last = None
    for name in candidate.stages:
        if name in baseline.stages:
            last = name
        else:
            following.setdefault(last, []).append(name)
    return [*following.get(None, []), *(each for name in baseline.stages for each in (name, *following.get(name, [])))]


def comparisons_of(baseline: Trace, candidate: Trace) -> list[Comparison]:
    """A side that failed lacks nothing: it never got there."""
    found = []
    for name in stage_order(baseline, candidate):
        if (stage := candidate.stages.get(name)) and stage.comparison:
            found.append(stage.comparison)
        elif not stage and not candidate.failure and baseline.stages[name].is_real and candidate.computes is not False:
            found.append(lone_stage(baseline.stages[name], in_baseline=True))
    return found


def compare_stage(baseline: Stage, candidate: Stage, tolerance: Tolerance, convert: bool) -> Comparison:
    old, new = baseline.read(), candidate.read()
    if convert and (relaid := _relaid(new, old.shape)) is not None:
        new = relaid
    retyped = baseline.type != candidate.type
    common = common_type(old, new) if retyped else None
    if common and (convert or is_stand_in(baseline, candidate)):
        found, retyped = compare_as(common, baseline.name, old, new, tolerance), False
    else:
        found = compare_tensors(old, new, tolerance, name=baseline.name)
    if retyped:
        found.status, found.reason = Status.MISMATCH, f"the type changed from {baseline.type} to {candidate.type}"
        found.reason += _values_in_words(old.astype(common), new.astype(common)) if common else ""
    elif old.shape != new.shape and not convert and old.size == new.size:
        found.reason += "; --convert compares across layouts"
    found.dtype, found.candidate_dtype, found.candidate_shape = baseline.type, candidate.type, list(candidate.shape)
    return found


def lone_stage(stage: Stage, in_baseline: bool) -> Comparison:
    tensors = {stage.name: stage.read()}
    [found] = compare_named(tensors if in_baseline else {}, {} if in_baseline else tensors, lambda _: EXACT)
    return found.model_copy(update={"dtype" if in_baseline else "candidate_dtype": stage.type})


def is_stand_in(*stages: Stage) -> bool:
    """numpy lacks ttnn's short floats, so a float32 array is how their values are saved."""
    short = any(each.library == "ttnn" and each.type.startswith("bfloat") for each in stages)
    return short and any((each.library, each.type) == ("numpy", "float32") for each in stages)


def in_form_of(baseline: Stage, candidate: Stage, convert: bool) -> Array | None:
    """None where the two cannot stand for each other."""
    assert candidate.stored
    array: Array | None = baseline.read()
    if array is not None and array.shape != candidate.shape:
        array = _relaid(array, candidate.shape) if convert else None
    kind = candidate.stored.dtype
    if array is None or type_name(array) == "string":
        return None
    return array.astype(FORMATS[kind].dtype if kind in FORMATS else kind)


def _values_in_words(old: Array, new: Array) -> str:
    if old.shape != new.shape:
        return ""
    found = compare_tensors(old, new, EXACT)
    size = f" by up to {found.max_abs_error:.3g}" if found.max_abs_error else ""
    return f", and {found.differing:,} of {found.elements:,} values differ{size}; --convert compares across types"


def _relaid(array: Array, shape: tuple[int, ...]) -> Array | None:
    """torch has channels first, and ttnn has them last, often as [1, 1, N*H*W, C]. Anything else is a reshape."""
    if array.size != math.prod(shape):
        return None
    if _is_channels_last(shape, of=array.shape):
        return array.transpose(0, 2, 3, 1).reshape(shape)
    if _is_channels_last(array.shape, of=shape):
        batch, channels, height, width = shape
        return array.reshape(batch, height, width, channels).transpose(0, 3, 1, 2)
    return array.reshape(shape)


def _is_channels_last(shape: tuple[int, ...], of: tuple[int, ...]) -> bool:
    if len(of) != 4 or shape == of:
        return False
    batch, channels, height, width = of
    flat = (1, 1, batch * height * width, channels), (batch, 1, height * width, channels)
    return shape in ((batch, height, width, channels), *flat)

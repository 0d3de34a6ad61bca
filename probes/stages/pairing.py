"""Pairing the two sides' stages: their order, their comparisons, and the baseline's in the candidate's form."""

import math

from bitwatch.probes.numerics.compare import compare_as, compare_named, compare_tensors
from bitwatch.probes.numerics.formats import FORMATS, Array, common_type, type_name
from bitwatch.probes.numerics.tolerance import EXACT, Tolerance
from bitwatch.probes.result import Comparison, Status
from bitwatch.probes.stages.trace import Stage, Trace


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

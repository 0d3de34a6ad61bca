"""Single steps of a generation, run again as one-call cases: for the second look at rounding, and to find a cause."""

import math
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from bitwatch.probes.cases.case import Case
from bitwatch.probes.cases.stored import Spool, StoredTensors
from bitwatch.probes.errors import Failure
from bitwatch.probes.numerics.compare import compare_tensors
from bitwatch.probes.numerics.formats import Array
from bitwatch.probes.ort.feeds import Feeds
from bitwatch.probes.ort.generation.scores import errors_along
from bitwatch.probes.ort.generation.session import ENCODER, Generator, Trace
from bitwatch.probes.ort.plan import Plan
from bitwatch.probes.ort.side_run import run_side
from bitwatch.probes.ort.spec import OrtSpec
from bitwatch.probes.ort.verdict import judge_cell
from bitwatch.probes.result import Status

VISIBLE = 1e-4
"""A relative error above float32's rounding."""
USUAL_ERROR = 0.005
"""Added to a tensor's own typical error, so that one flipped bit in a quiet layer does not stand out."""
FAR_OUT = 6
"""A step whose error is this many times the usual is always run again."""
LEAST_FURTHER_STEPS, TOKENS_A_FURTHER_STEP = 4, 64


@dataclass(frozen=True)
class Step:
    prompt: int
    name: str
    """The prompt's."""
    number: int
    trace: Trace
    """Whose inputs both sides get."""
    standing_out: float = 0
    """Its error against that of the prompt's other steps. Infinite for one that has to be run again."""

    @property
    def label(self) -> str:
        return f"{self.name}, {step_in_words(self.number)}"


def step_in_words(number: int) -> str:
    return "encoder" if number == ENCODER else f"step {number + 1}"


def telling_steps(baseline: Trace, candidate: Trace, has_encoder: bool) -> dict[int, float]:
    """Those at which a fault would show, in order, and how far each stands out.

    The first takes the prompt, and the last the longest cache. The others are where the sides begin to differ, and
    where the logits and what is written to the cache differ most.
    """
    needed = {0, *([ENCODER] if has_encoder else []), *_overwriting(baseline, candidate)[:1]}
    steps = {len(candidate.fed) - 1: 0.0}
    for errors, standing_out in (_logit_errors(baseline, candidate), _cache_errors(baseline, candidate)):
        if errors.max() > VISIBLE:
            needed.add(int((errors > VISIBLE).argmax()))
            # The first is run again anyway, and has the worst of all the prompt's tokens.
            worst = int(standing_out[1:].argmax()) + 1
            steps[worst] = max(steps.get(worst, 0), float(standing_out[worst]))
    return dict(sorted((steps | dict.fromkeys(needed, math.inf)).items()))


def most_telling(steps: Sequence[Step]) -> list[Step]:
    """Of several prompts' steps. One costs as much as some twenty tokens, so a sound model gets only these."""
    if not steps:
        return []
    tokens = sum(len(step.trace.fed) for step in steps if step.number == 0)
    further = sorted((step for step in steps if step.standing_out < FAR_OUT), key=lambda step: -step.standing_out)
    longest = max(steps, key=lambda step: (step.number > 0, len(step.trace.start) + step.number))
    chosen = [longest, *further[: max(LEAST_FURTHER_STEPS, tokens // TOKENS_A_FURTHER_STEP)]]
    return [step for step in steps if step.standing_out >= FAR_OUT or step in chosen]


def first_difference(baseline: Trace, candidate: Trace) -> int | None:
    """The step at which logits or cache first differ by a good part of all that they ever do."""
    errors = np.maximum(_logit_errors(baseline, candidate)[0], _cache_errors(baseline, candidate)[0])
    if steps := _overwriting(baseline, candidate):
        errors = _logit_errors(baseline, candidate)[0]
        errors[steps] = np.inf
    return int((errors > min(VISIBLE, errors.max() / 2)).argmax()) if errors.max() else None


def _overwriting(baseline: Trace, candidate: Trace) -> list[int]:
    """The steps at which only the candidate changes what its cache already held."""
    return [
        step
        for step, caches in sorted(candidate.overwritten.items())
        if (caches.keys() & baseline.cache_axes.keys()) - baseline.overwritten.get(step, {}).keys()
    ]


def _logit_errors(baseline: Trace, candidate: Trace) -> tuple[Array, Array]:
    left, right = baseline.outputs["logits"], candidate.outputs["logits"]
    errors = errors_along(left, right, 0) if left.shape == right.shape else np.full(len(right), np.inf)
    return errors, _against_usual(errors)


def _cache_errors(baseline: Trace, candidate: Trace) -> tuple[Array, Array]:
    """For each step, the largest error of what it wrote: as it is, and against the usual error of the same tensor."""
    errors, standing_out = np.zeros((2, len(candidate.fed)))
    for name, axis in candidate.cache_axes.items():
        if name in baseline.outputs and baseline.outputs.files[name].shape == candidate.outputs.files[name].shape:
            by_position = errors_along(baseline.outputs[name], candidate.outputs[name], axis)
            # Counted from the end, which is where a cache that drops its oldest entries keeps the newest.
            ages = np.arange(len(by_position))[::-1]
            by_step = np.zeros(len(errors))
            np.maximum.at(by_step, np.maximum(len(errors) - 1 - ages, 0), by_position)
            errors, standing_out = np.maximum(errors, by_step), np.maximum(standing_out, _against_usual(by_step))
    return errors, standing_out


def _against_usual(errors: Array) -> Array:
    return errors / (float(np.median(np.minimum(errors, 1))) + USUAL_ERROR)


def step_plans(sides: Sequence[Generator], steps: Iterable[Step], scratch: Path) -> Iterator[tuple[Plan, list[Step]]]:
    """One for each pair of files that the steps run. Steps whose cache does not fit both models are left out."""
    groups: dict[tuple[str, ...], list[Step]] = defaultdict(list)
    for step in steps:
        groups[tuple(side.part_at(step.number) for side in sides)].append(step)
    for parts, group in groups.items():
        left, right = (side.model.parts[part] for side, part in zip(sides, parts, strict=True))
        folder = Path(tempfile.mkdtemp(dir=scratch))
        feeds, kept = Feeds((left.graph, right.graph), folder, Spool(folder), Spool(folder), []), []
        for step in group:
            try:
                inputs = [stored_inputs(step, side, folder) for side in sides[: 1 if left is right else 2]]
            except KeyError:
                continue
            feeds.baseline.append(inputs[0])
            feeds.candidate.append(inputs[-1])
            feeds.names.append(step.label)
            kept.append(step)
        if kept:
            setups = replace(sides[0].setup, model=left), replace(sides[1].setup, model=right)
            yield Plan(*setups, feeds).fed(feeds).timed_on(-1), kept


def stored_inputs(step: Step, side: Generator, folder: Path) -> StoredTensors:
    if step.number == ENCODER:
        return side.setup.cases[step.prompt]
    return Case(step.trace.inputs_at(step.number, side)).stored(folder)


def look_at(sides: Sequence[Generator], steps: Sequence[Step], spec: OrtSpec, scratch: Path) -> dict[int, str]:
    """For each prompt whose steps show more than rounding, or cannot show that they do not: why, in words."""
    objections: dict[int, str] = {}
    unchecked = {step.label: step for step in steps}
    for plan, own in step_plans(sides, steps, scratch):
        runs = run_side(plan.baseline, scratch), run_side(plan.candidate, scratch)
        verdict = judge_cell(*runs, plan.feeds.names, spec)
        for row in verdict.cases:
            step = unchecked.pop(row.name)
            if not row.status.agrees:
                said = verdict.notes.get(row.name, row.reason)
                again = f"Run again from one cache, {step_in_words(step.number)} fails too."
                objections.setdefault(step.prompt, f"{again} {said}")
        for step, outputs in zip(own, runs[1].outcomes, strict=True):
            if isinstance(outputs, Failure) or not _repeats(step, outputs, sides[1]):
                again = f"run again alone, the candidate does not repeat its {step_in_words(step.number)}"
                objections.setdefault(step.prompt, f"It may be only rounding, but that cannot be shown: {again}.")
    for step in unchecked.values():
        why = "one side's cache does not fit the other's model"
        objections.setdefault(step.prompt, f"It may be only rounding, but that cannot be shown: {why}.")
    return objections


def _repeats(step: Step, outputs: StoredTensors, side: Generator) -> bool:
    trace, wiring = step.trace, side.model.wiring
    if step.number == ENCODER:
        pairs = [(trace.outputs[name], outputs[name]) for name in wiring["from_encoder"] if name in outputs]
    else:
        logits = outputs[wiring["later" if step.number else "first"]["logits"]]
        pairs = [(trace.outputs["logits"][step.number], logits.reshape(-1, logits.shape[-1])[-1])]
        pairs += [(trace.state_before(step.number + 1, name), outputs[name]) for name in trace.cache_axes]
        pairs += [(trace.outputs[name], outputs[name]) for name in wiring["cross_caches"] if not step.number]
    return all(np.array_equal(*pair) or compare_tensors(*pair).status is not Status.MISMATCH for pair in pairs)

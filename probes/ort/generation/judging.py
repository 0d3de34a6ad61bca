"""From two sides' traces to a verdict, the texts, and how far apart the predictions are."""

import functools
import heapq
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from bitwatch.probes.errors import Failure
from bitwatch.probes.numerics.compare import DEFAULT, compare_as, compare_named
from bitwatch.probes.numerics.verdict import MOST_ROWS, Tally, Verdict, judge_failure
from bitwatch.probes.ort.generation.limits import Limits
from bitwatch.probes.ort.generation.prompts import Prompts
from bitwatch.probes.ort.generation.scores import Scores, has_lost_step, is_near_tie, joined, score
from bitwatch.probes.ort.generation.session import ENCODER, GenerationRun, Generator, Trace
from bitwatch.probes.ort.generation.steps import (
    Step,
    first_difference,
    look_at,
    most_telling,
    step_in_words,
    telling_steps,
)
from bitwatch.probes.ort.rounding.pins import may_be_rounding, rounds_coarsely
from bitwatch.probes.ort.spec import OrtSpec
from bitwatch.probes.result import Comparison, Finding, Status, TextPair

PROMPTS_AT_ONCE = 100
"""Their steps are run again together, and each has a row among the MOST_ROWS of that verdict."""


@dataclass
class _Prompt:
    number: int
    name: str
    traces: tuple[Trace, Trace]
    comparisons: list[Comparison]
    steps: list[Step] = field(default_factory=list)
    """To run again, if the sides may differ only by rounding."""


class GenerationJudge:
    def __init__(
        self, sides: Sequence[Generator], runs: Sequence[GenerationRun], prompts: Prompts, spec: OrtSpec, scratch: Path
    ) -> None:
        self._sides, self._runs, self._prompts, self._spec, self._scratch = sides, runs, prompts, spec, scratch
        self._has_encoder = prompts.start is not None
        self._scores: dict[int, Scores] = {}
        self._texts: list[tuple[tuple[bool, float, int], TextPair]] = []
        self._texts_changed = self._excused = self._steps_run = 0
        self._notes: dict[str, str] = {}
        """What more is known of a prompt that fails, by its name."""
        for number in range(len(prompts.names)):
            if traces := self.traces(number):
                self._score(number, *traces)
        self._limits = Limits(spec, self._scores)

    @property
    def measures(self) -> dict[str, float]:
        return joined(self._scores.values()).measures | {"texts_changed": self._texts_changed} if self._texts else {}

    @property
    def texts(self) -> list[TextPair]:
        """Those that changed first, and of those the furthest apart."""
        return [pair for _, pair in sorted(self._texts, reverse=True)]

    def traces(self, number: int) -> tuple[Trace, Trace] | None:
        left, right = self._outcomes(number)
        return (left, right) if isinstance(left, Trace) and isinstance(right, Trace) else None

    def _outcomes(self, number: int) -> list[Trace | Failure]:
        return [run.trace(number, side, self._prompts) for run, side in zip(self._runs, self._sides, strict=True)]

    def _score(self, number: int, baseline: Trace, candidate: Trace) -> None:
        prompts, skipped = self._prompts, len(self._prompts.forced)
        left, right = baseline.outputs["logits"], candidate.outputs["logits"]
        texts = [prompts.decoded(each.own[skipped:]) for each in (baseline, candidate)]
        pair = TextPair(prompt=prompts.text(number), baseline=texts[0], candidate=texts[1], case=prompts.names[number])
        if left.shape == right.shape:
            # A text of one token has a second step, the only one that reads the cache. Limits must cover it.
            has_limits = self._spec.max_kl is not None or self._spec.min_top1 is not None
            counted = slice(skipped, None if has_limits else len(baseline.own))
            self._scores[number] = score(left[counted], right[counted])
            measures = self._scores[number].measures
            pair.kl_mean, pair.top1_agreement = measures.get("kl_mean"), measures.get("top1_agreement")
        if changed := texts[0] != texts[1]:
            at = next(at for at, (a, b) in enumerate(zip(baseline.own, candidate.own, strict=False)) if a != b)
            pair.parts_at = max(0, at - skipped)
            pair.near_tie = left.shape == right.shape and is_near_tie(left[at], right[at])
        self._texts_changed += changed
        heapq.heappush(self._texts, ((changed, pair.kl_mean or 0, -number), pair))
        if len(self._texts) > MOST_ROWS:
            heapq.heappop(self._texts)

    def verdict(self, tf32: bool) -> Verdict:
        tally, count = Tally(), len(self._prompts.names)
        for start in range(0, count, PROMPTS_AT_ONCE):
            batch = list(self._compared(range(start, min(start + PROMPTS_AT_ONCE, count)), tally, tf32))
            self._look_again([each for each in batch if each.steps])
            for each in batch:
                self._add(each, tally)
        verdict = tally.verdict()
        verdict.annotate(self._notes)
        self._limits.tell(verdict)
        if self._excused and not verdict.status.fails:
            verdict.findings.insert(0, Finding(kind="rounding", message=self._rounding_in_words()))
        return verdict

    def _compared(self, numbers: range, tally: Tally, tf32: bool) -> Iterator[_Prompt]:
        for number in numbers:
            name = self._prompts.names[number]
            if not (traces := self.traces(number)):
                self._add_failure(number, tally)
                continue
            prompt = _Prompt(number, name, traces, self._comparisons(number, *traces, tf32))
            wrong = [each for each in prompt.comparisons if each.status is Status.MISMATCH]
            if wrong and not self._limits.are_set:
                if all(map(self._may_be_rounding, wrong)):
                    prompt.steps = self._telling_steps(number, *traces)
                elif (step := first_difference(*traces)) is not None:
                    self._notes[name] = f"The sides first differ at {step_in_words(step)}."
            yield prompt

    def _comparisons(self, number: int, baseline: Trace, candidate: Trace, tf32: bool) -> list[Comparison]:
        """The logits first. A cache that only one side has is that side's own affair."""
        logits, tolerance_for = self._sides[0].model.wiring["later"]["logits"], self._spec.tolerance_for
        shown = {"logits": logits} | {
            name: name for name in baseline.outputs if not name.startswith(("input ", "logits"))
        }
        found = []
        for name, label in shown.items():
            has_own_rule = tolerance_for(label) != DEFAULT
            if name not in candidate.outputs or (self._limits.are_set and not has_own_rule and name != "logits"):
                continue
            left, right = baseline.outputs[name], candidate.outputs[name]
            if self._limits.are_set and left.dtype != right.dtype:
                comparison = compare_as(np.result_type(left, right), label, left, right, tolerance_for(label))
            else:
                [comparison] = compare_named({label: left}, {label: right}, tolerance_for, tf32)
            if self._limits.are_set and name == "logits":
                comparison = self._limits.applied(number, comparison, has_own_rule)
            found.append(comparison.model_copy(update={"feed": self._prompts.names[number]}))
        return found

    def _may_be_rounding(self, each: Comparison) -> bool:
        is_alike = (each.dtype, each.shape) == (each.candidate_dtype, each.candidate_shape)
        if not is_alike or each.nonfinite_mismatches or self._spec.tolerance_for(each.name) != DEFAULT:
            return False
        return may_be_rounding(self._is_coarse, [each.error_size])

    @functools.cached_property
    def _is_coarse(self) -> list[bool]:
        return [any(map(rounds_coarsely, side.model.parts.values())) for side in self._sides]

    def _telling_steps(self, number: int, baseline: Trace, candidate: Trace) -> list[Step]:
        steps = telling_steps(baseline, candidate, self._has_encoder)
        return [Step(number, self._prompts.names[number], step, candidate, size) for step, size in steps.items()]

    def _look_again(self, prompts: Sequence[_Prompt]) -> None:
        steps = [step for prompt in prompts for step in prompt.steps]
        chosen = most_telling(steps)
        with tempfile.TemporaryDirectory(dir=self._scratch) as folder:
            objections = look_at(self._sides, chosen, self._spec, Path(folder))
            if objections:  # so the others may have the same fault, unseen
                rest = [step for step in steps if step.prompt not in objections and step not in chosen]
                objections |= look_at(self._sides, rest, self._spec, Path(folder))
        self._steps_run += len(chosen)
        for prompt in prompts:
            if objection := objections.get(prompt.number):
                self._notes[prompt.name] = objection
                continue
            self._excused += 1
            for each in (each for each in prompt.comparisons if each.status.fails):
                each.status, each.reason = Status.CLOSE, f"moves by up to {each.max_abs_error:.3g}, from rounding alone"

    def _add(self, prompt: _Prompt, tally: Tally) -> None:
        baseline, candidate = prompt.traces
        logits = prompt.comparisons[0]
        is_lost = logits.baseline_nonfinite and has_lost_step(baseline.outputs["logits"])
        if is_lost and not any(each.status.fails for each in prompt.comparisons):
            reason = f"With {prompt.name}, both sides' logits are NaN or infinite. Agreement on that proves nothing: "
            tally.add_obstacle(prompt.name, Verdict(Status.UNVERIFIED, f"{reason}check the model and its inputs."))
            return
        if candidate.own_has_nan and not logits.status.fails:
            reason = "the candidate's are NaN or infinite once it goes on from its own tokens"
            prompt.comparisons[0] = logits.model_copy(update={"status": Status.MISMATCH, "reason": reason})
        tally.add(prompt.name, prompt.comparisons, prompt.comparisons[:1])

    def _add_failure(self, number: int, tally: Tally) -> None:
        name, outcomes = self._prompts.names[number], self._outcomes(number)
        own = [None if isinstance(each, Failure) and each.case not in (None, number) else each for each in outcomes]
        if not any(isinstance(each, Failure) for each in own):
            role = next(each.role for each in outcomes if isinstance(each, Failure))
            tally.add_unchecked(name, f"The {role} died on another prompt.")
            return
        verdict = judge_failure(own[0], own[1], "check the prompts.")
        run = next(run for run in self._runs if verdict.failure and run.setup.role == verdict.failure.role)
        if number in run.failed_steps:
            verdict.reason = f"With {name}, {step_in_words(run.failed_steps[number])}: {verdict.reason}"
        tally.add_obstacle(name, verdict)

    def suspect_steps(self, name: str) -> list[Step]:
        """Where to seek the cause of a prompt's failure."""
        number = self._prompts.names.index(name)
        if traces := self.traces(number):
            return self._telling_steps(number, *traces)
        baseline, _ = self._outcomes(number)
        if isinstance(baseline, Failure):
            return []
        last = len(baseline.fed) - 1
        failed = self._runs[1].failed_steps.get(number)
        steps = [min(failed, last)] if failed is not None else [*([ENCODER] if self._has_encoder else []), 0, last]
        return [Step(number, name, step, baseline) for step in steps]

    def _rounding_in_words(self) -> str:
        measures, count = self.measures, len(self._prompts.names)
        message = (
            f"The sides differ in {self._excused:,} of {count:,} prompts only by rounding, which this model magnifies: "
            f"at {self._steps_run:,} steps that were run again from one cache, every layer agrees."
        )
        if "kl_mean" in measures:
            message += (
                f" End to end, the mean KL divergence is {measures['kl_mean']:.2g}, top-1 agreement is "
                f"{measures['top1_agreement']:.1%}, and {self._texts_changed:,} of {count:,} texts change."
            )
        return message

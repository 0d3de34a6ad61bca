"""`max_kl` and `min_top1`, which take the place of the default tolerance."""

from collections.abc import Mapping

import numpy as np

from bitwatch.probes.numerics.verdict import Verdict
from bitwatch.probes.ort.generation.scores import Scores, joined
from bitwatch.probes.ort.spec import OrtSpec
from bitwatch.probes.result import Comparison, Status

ONE_PROMPT = 10
"""The limits are on all tokens together. So that many sound prompts cannot hide one, none may be this much worse."""
MOST_MISSED = 0.75


class Limits:
    def __init__(self, spec: OrtSpec, scores: Mapping[int, Scores]) -> None:
        self._spec, self._scores = spec, scores
        self.are_set = spec.max_kl is not None or spec.min_top1 is not None
        self._overall = joined(scores.values()).measures
        self._broken = self._broken_by(self._overall)

    def _broken_by(self, measures: Mapping[str, float]) -> dict[str, str]:
        """In words, by key."""
        max_kl, min_top1, broken = self._spec.max_kl, self._spec.min_top1, {}
        if max_kl is not None and measures.get("kl_mean", 0) > max_kl:
            broken["max_kl"] = f"the mean KL divergence of {measures['kl_mean']:.3g} is over max_kl = {max_kl:g}"
        if min_top1 is not None and (top1 := measures.get("top1_agreement", 1)) < min_top1:
            broken["min_top1"] = f"the top-1 agreement of {top1:.3g} is under min_top1 = {min_top1:g}"
        return broken

    def _standing_out(self, scores: Scores) -> set[str]:
        """Over the tokens that were asked for, so that one odd token does not fail a text that ends early."""
        spec, keys = self._spec, set()
        count = spec.generate or 1
        if spec.max_kl is not None and np.nansum(scores.kl) / count > ONE_PROMPT * spec.max_kl:
            keys.add("max_kl")
        if spec.min_top1 is not None:
            share = ONE_PROMPT * (1 - spec.min_top1)
            if spec.min_top1 >= 1 / 2:  # a looser limit expects some prompts to miss nearly all
                share = min(share, MOST_MISSED)
            if (~scores.same_top).sum() > max(2, count * share, count / 2):
                keys.add("min_top1")
        return keys

    def applied(self, number: int, logits: Comparison, has_own_rule: bool) -> Comparison:
        """A prompt's logits, judged by the limits. A tolerance that the user set must hold too."""
        if number not in self._scores or logits.nonfinite_mismatches or (has_own_rule and logits.status.fails):
            return logits
        scores = self._scores[number]
        standing_out = self._standing_out(scores)
        words = [
            text if key in self._broken else f"{text}, by far more than one prompt may be"
            for key, text in self._broken_by(scores.measures).items()
            if key in self._broken or key in standing_out
        ]
        if words:
            return logits.model_copy(update={"status": Status.MISMATCH, "reason": ", and ".join(words)})
        if logits.status is Status.IDENTICAL:
            return logits
        return logits.model_copy(update={"status": Status.CLOSE, "reason": _in_words(scores.measures)})

    def tell(self, verdict: Verdict) -> None:
        if not self.are_set:
            return
        if self._broken and verdict.status is Status.MISMATCH:
            verdict.reason = f"Over all prompts, {', and '.join(self._broken.values())}. The worst is {verdict.reason}"
        elif verdict.status is Status.CLOSE:
            verdict.reason = f"Over all prompts, {_in_words(self._overall)}: within {limits_in_words(self._spec)}."
        if "kl_mean" not in self._overall:
            verdict.withhold_pass(f"No token was generated, so {limits_in_words(self._spec)} was not checked.")


def limits_in_words(spec: OrtSpec) -> str:
    limits = {"max_kl": spec.max_kl, "min_top1": spec.min_top1}
    return " and ".join(f"{key} = {value:g}" for key, value in limits.items() if value is not None)


def _in_words(measures: Mapping[str, float]) -> str:
    if "kl_mean" not in measures:
        return "no token was scored"
    return (
        f"the mean KL divergence is {measures['kl_mean']:.3g} and top-1 agreement is {measures['top1_agreement']:.3g}"
    )

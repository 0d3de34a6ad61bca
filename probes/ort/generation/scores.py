"""How far apart two sides' predictions are, as pure functions of their logits."""

import math
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from bitwatch.probes.numerics.formats import Array

NEAR_TIE = math.log(2)
"""The other side's token is at least half as likely as a side's own."""


@dataclass(frozen=True)
class Scores:
    """With a value for each step."""

    kl: Array
    """From the baseline's distribution to the candidate's, in nats. NaN where it has no finite value."""
    same_top: Array

    @property
    def measures(self) -> dict[str, float]:
        found = {"top1_agreement": float(self.same_top.mean())} if self.same_top.size else {}
        if (kl := self.kl[np.isfinite(self.kl)]).size:
            found |= {"kl_mean": float(kl.mean()), "kl_p99": float(np.quantile(kl, 0.99)), "kl_max": float(kl.max())}
        return found


def joined(scores: Collection[Scores]) -> Scores:
    return Scores(*(np.concatenate([[], *(getattr(each, name) for each in scores)]) for name in ("kl", "same_top")))


def score(baseline: Array, candidate: Array) -> Scores:
    """Each has a row for each step. They are read a row at a time, since a vocabulary can be large."""
    kl, same_top = np.full(len(baseline), np.nan), np.zeros(len(baseline), bool)
    for step, rows in enumerate(zip(baseline, candidate, strict=True)):
        left, right = (np.asarray(row, np.float64) for row in rows)
        if np.isfinite(left.max()) and np.isfinite(right.max()):
            same_top[step] = left.argmax() == right.argmax()
            kl[step] = 0 if np.array_equal(left, right) else _divergence(left, right)
    return Scores(kl, same_top)


def _divergence(left: Array, right: Array) -> float:
    log_p, log_q = (each - _log_sum_exp(each) for each in (left, right))
    possible = log_p > -np.inf
    if np.isinf(log_q[possible]).any():
        return math.nan
    return max(0.0, float((np.exp(log_p[possible]) * (log_p[possible] - log_q[possible])).sum()))


def _log_sum_exp(logits: Array) -> float:
    top = float(logits.max())
    return top + math.log(np.exp(logits - top).sum())


def has_lost_step(logits: Array) -> bool:
    """Whether some step predicts nothing. Minus infinity only rules a token out."""
    return not all(np.isfinite(row.max()) for row in logits)


def is_near_tie(baseline: Array, candidate: Array) -> bool:
    """Of the logits for the token at which two texts part."""
    left, right = baseline.astype(np.float64), candidate.astype(np.float64)
    with np.errstate(invalid="ignore"):
        return bool(left.max() - left[right.argmax()] <= NEAR_TIE and right.max() - right[left.argmax()] <= NEAR_TIE)


def errors_along(baseline: Array, candidate: Array, axis: int) -> Array:
    """For each index of an axis, the size of the difference over the size of the baseline's values. NaN is infinite."""
    errors = np.empty(baseline.shape[axis])
    rows = [np.moveaxis(each, axis, 0) for each in (baseline, candidate)]
    at_once = max(1, (1 << 20) * len(errors) // max(baseline.size, 1))
    for start in range(0, len(errors), at_once):
        left, right = (each[start : start + at_once].astype(np.float64) for each in rows)
        left, right = (each.reshape(len(each), -1) for each in (left, right))
        with np.errstate(all="ignore"):
            gap = np.where(left == right, 0, right - left)
            size = np.square(np.where(np.isfinite(left), left, 0)).sum(1)
            errors[start : start + at_once] = np.sqrt(np.square(gap).sum(1) / np.maximum(size, 1e-30))
    return np.nan_to_num(errors, nan=np.inf, posinf=np.inf)

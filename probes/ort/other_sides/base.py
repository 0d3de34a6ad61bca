"""What each of these sides implements, and how its outputs are made comparable with ONNX Runtime's."""

import abc
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from bitwatch.probes.cases.stored import Spool, StoredTensors, store
from bitwatch.probes.errors import Failure, listing
from bitwatch.probes.numerics.compare import DEFAULT
from bitwatch.probes.numerics.formats import FORMATS, converted
from bitwatch.probes.numerics.verdict import ToleranceKeys, Verdict
from bitwatch.probes.ort.session import Setup
from bitwatch.probes.ort.side_run import SideRun
from bitwatch.probes.result import Finding, Result, Status

Runs = tuple[SideRun, SideRun]
_CACHE_OUTPUT = re.compile(r"present(_key_values?)?[._].*\d")


class OtherSide(abc.ABC):
    """Made while its cell is planned, so that what is wrong with its files is known before any model runs."""

    @abc.abstractmethod
    def run(self, setup: Setup, scratch: Path) -> SideRun:
        """Its outputs have the ONNX model's names. Raises UserError for a mistake that only running could show."""

    @abc.abstractmethod
    def examine(self, setup: Setup, scratch: Path) -> str:
        """For `bitwatch doctor`: what was found. Raises Failure or UserError."""

    @abc.abstractmethod
    def review(self, verdict: Verdict, own: SideRun, other: SideRun) -> None:
        """Adds what only this kind of side can know, while both sides' outputs are still there."""

    def add_to(self, result: Result) -> None:  # noqa: B027 - most have nothing to add
        pass


class GivenRun(SideRun):
    def discard_outputs(self) -> None:
        """Its files are named by their content, so that cases, and cells, share them."""


def is_cache_output(name: str) -> bool:
    """Whoever saves a decoder's outputs keeps the logits, and not the KV cache."""
    return bool(_CACHE_OUTPUT.match(name))


class Pairing:
    """What was given up to compare two runs: precision that only one has, and a KV cache that only one gives."""

    def __init__(self, runs: Runs, partial: Sequence[bool], tolerances: ToleranceKeys, in_half: bool = False) -> None:
        """`partial` says of each side whether it may lack the cache. `in_half` takes float32 outputs for float16."""
        self._partial, self._tolerances, self._in_half = partial, tolerances, in_half
        self._rounded: dict[str, str] = {}
        self._left_out: dict[str, None] = {}
        folder = runs[1].folder
        paired = [Spool[StoredTensors | Failure](folder) for _ in runs]
        for left, right in zip(runs[0].outcomes, runs[1].outcomes, strict=True):
            if not isinstance(left, Failure) and not isinstance(right, Failure):
                left, right = self._pair(left, right, folder)
            paired[0].append(left)
            paired[1].append(right)
        self.runs = replace(runs[0], outcomes=paired[0]), replace(runs[1], outcomes=paired[1])

    def _pair(self, left: StoredTensors, right: StoredTensors, folder: Path) -> list[StoredTensors]:
        sides = [dict(left.files), dict(right.files)]
        for own, other, may_lack in zip(sides, sides[::-1], self._partial, strict=True):
            if may_lack and not any(map(is_cache_output, own)):
                for name in list(filter(is_cache_output, other)):
                    self._left_out[name] = None
                    del other[name]
        for name in sides[0].keys() & sides[1].keys():
            types, tolerance = [side[name].dtype for side in sides], self._tolerances.tolerance_for(name)
            common = _common_type(*types)
            if self._in_half and tolerance == DEFAULT and set(types) <= {"float32", "float64"}:
                common = "float16"
            if common is None or tolerance.exact:
                continue
            values = [cast for side in sides if (cast := converted(side[name].read(), common)) is not None]
            if len(values) == len(sides):
                sides[0][name], sides[1][name] = (store(each, folder) for each in values)
                self._rounded[name] = f"{name} ({' and '.join(dict.fromkeys(types))}, as {common})"
        return [StoredTensors(side) for side in sides]

    def review(self, verdict: Verdict) -> None:
        if self._left_out:
            message = f"Only one side has the KV cache, so these were not compared: {listing(self._left_out, 4)}."
            verdict.findings.append(Finding(kind="outputs", message=message))
        if self._rounded:
            why = "The model computes in half precision" if self._in_half else "The sides' types differ"
            message = f"{why}, so these were compared in one type: {listing(sorted(self._rounded.values()), 4)}."
            verdict.findings.append(Finding(kind="outputs", message=message))
            if verdict.status is Status.IDENTICAL:
                verdict.status, verdict.reason = Status.CLOSE, "The outputs are equal once they have one type."


def _common_type(left: str, right: str) -> str | None:
    """The coarser of two floats, whose tolerance can be met, or the wider of two integers."""
    if left == right or left not in FORMATS or right not in FORMATS:
        return None
    formats = {name: FORMATS[name] for name in (left, right)}
    if all(each.default_tolerance for each in formats.values()):
        return max(formats, key=lambda name: formats[name].default_tolerance or 0)
    if all("int" in name for name in formats):
        return max(formats, key=lambda name: formats[name].bits)
    return None

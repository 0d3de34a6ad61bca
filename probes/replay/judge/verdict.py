"""A launch's status, from its outputs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from bitwatch.probes.errors import listing
from bitwatch.probes.numerics.compare import overall
from bitwatch.probes.numerics.findings import tensor_findings
from bitwatch.probes.numerics.formats import FORMATS
from bitwatch.probes.numerics.tolerance import Tolerance
from bitwatch.probes.numerics.verdict import Verdict, worst
from bitwatch.probes.replay.judge.comparison import Judged, judge_elements
from bitwatch.probes.replay.judge.elements import Elements, changed_without_a_store, stored_elements
from bitwatch.probes.replay.judge.outputs import Output
from bitwatch.probes.replay.machine.doubt import Doubt
from bitwatch.probes.result import Finding, Status


@dataclass
class Judgement:
    verdict: Verdict
    parts: list[Judged]

    @property
    def doubts(self) -> Doubt:
        """Those that reached a store."""
        joined = Doubt(0)
        for part in self.parts:
            joined |= part.elements.doubts
        return joined

    @property
    def to_blame(self) -> list[Judged]:
        return [
            each for each in self.parts if each.comparison.status is self.verdict.status and each.blamed is not None
        ]


def judge_outputs(outputs: Sequence[Output], is_whole_grid: bool, tolerance: Tolerance | None) -> Judgement:
    parts, obstacles, findings = list[Judged](), list[str](), list[Finding]()
    for output in outputs:
        if output.after is None:
            if output.marks is not None:
                obstacles.append(f"The kernel writes {output.label}, but dump/ has no image of it after the launch.")
            continue
        groups = stored_elements(output)
        judged = [judge_elements(each, _name(each, len(groups)), tolerance) for each in groups]
        if is_whole_grid and (changed := changed_without_a_store(output)).count:
            judged += _unstored(changed, findings)
        if output.is_contended and not is_whole_grid and any(each.comparison.differing for each in judged):
            obstacles.append(f"Atomics update {output.label}, as the blocks left out may have too. Run the whole grid.")
        else:
            parts += judged
    comparisons = [part.comparison for part in parts]
    if inflated := [each.name for each in comparisons if each.tolerance_inflated]:
        why = f"A few huge values in {listing(inflated)} widen the default tolerance, so that gross errors pass it."
        obstacles.append(f"{why} Set rtol and atol.")
    verdicts = [Verdict(Status.UNVERIFIED, reason) for reason in obstacles]
    if comparisons:
        verdicts.append(Verdict(*overall(comparisons, "output")))
    elif not verdicts:
        who = "The launch stores" if is_whole_grid else "These blocks store"
        verdicts.append(Verdict(Status.UNVERIFIED, f"{who} nothing in the capture's memory, so nothing was compared."))
    verdict = worst(verdicts)
    verdict.comparisons = comparisons
    verdict.findings += findings + list(_gaps(outputs, parts, is_whole_grid))
    verdict.findings += tensor_findings([part.comparison for part in parts if part.elements.stored])
    return Judgement(verdict, parts)


def _name(elements: Elements, types: int) -> str:
    return elements.output.label + (f" as {elements.type_name}" if types > 1 else "")


def _unstored(changed: Elements, findings: list[Finding]) -> list[Judged]:
    label, count = changed.output.label, f"{changed.count:,} byte{'s' * (changed.count > 1)}"
    if changed.output.before is None:
        message = f"{label} holds {count} other than zero that no thread stores. They may be older: not compared."
        findings.append(Finding(kind="unwritten", message=message))
        return []
    judged = judge_elements(changed, f"{label}, not stored", None)
    judged.comparison.reason = f"only the captured launch changed {count}, from offset {changed.offset_of(0):,} on"
    return [judged]


def _gaps(outputs: Sequence[Output], parts: Sequence[Judged], is_whole_grid: bool) -> Iterator[Finding]:
    """What the capture leaves out, and what that costs."""
    untyped = [part for part in parts if part.elements.stored and not part.elements.output.dtype]
    if untyped:
        guesses = listing(f"{part.elements.output.label} as {part.elements.type_name}" for part in untyped)
        message = f"The manifest gives no dtype, so the type is that of the stores: {guesses}."
        if any(each.elements.tolerated and FORMATS[each.elements.type_name].kind != "float" for each in untyped):
            message += ' Integers get no default tolerance: if these are floats, add a line such as "dtype 0 f32".'
        yield Finding(kind="dtype", message=message)
    unseen = [each.label for each in outputs if each.after is None and each.marks is None]
    if unseen and is_whole_grid:
        message = f"dump/ has no image of {listing(unseen)}, so a change that only the GPU made there cannot be seen."
        yield Finding(kind="no_image", message=message)

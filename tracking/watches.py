"""What a result says on each topic, given what is remembered of its series. A topic left out is unknown tonight."""

from collections.abc import Collection
from dataclasses import dataclass

from bitwatch.probes.errors import listing
from bitwatch.probes.result import Result, Status
from bitwatch.tracking.facts import changed_facts
from bitwatch.tracking.memory import HardwareMemory, Problem, Seen, SeriesMemory
from bitwatch.tracking.records import digest

FAILURE, UNVERIFIED, SLOWDOWN = "failure", "unverified", "slowdown"
NOW_CLOSE, OUTPUTS_CHANGED, FALLBACK = "now_close", "outputs_changed", "fallback"
# A series that has never been verified may be waiting for its hardware, but must not wait for ever unseen.
NIGHTS_NEVER_VERIFIED = 3
_FINDINGS_THAT_EXPLAIN = ("parts_verdict", "all_zero", "all_nan", "nonfinite")


@dataclass(frozen=True)
class Clear:
    reason: str
    moot: bool = False
    """The question no longer applies, which is no recovery."""


Answer = Problem | Clear | None


def said(result: Result, kinds: Collection[str]) -> str:
    return " ".join(finding.message for finding in result.findings if finding.kind in kinds)


def failure(result: Result) -> Answer:
    """Only a check that ran and passed clears it: an unverified night leaves it open."""
    reason = f"{result.reason} {said(result, _FINDINGS_THAT_EXPLAIN)}".strip()
    if not result.status.fails:
        return Clear(reason) if result.status.agrees else None
    wrong = [each for each in result.comparisons if each.status is Status.MISMATCH]
    marks = {f"{each.name} differs" for each in wrong}
    marks |= {f"{each.name} is not finite" for each in wrong if each.nonfinite_mismatches}
    marks |= {
        f"{each.name} is reshaped"
        for each in wrong
        if (each.shape, each.dtype) != (each.candidate_shape, each.candidate_dtype)
    }
    if result.status is Status.CRASH:
        how = result.details.get("failure")
        marks.add(f"crash: {how.get('signal') if isinstance(how, dict) else None}")
    size = max((each.max_abs_error or 0 for each in wrong), default=0)
    return Problem(kind=result.status.value, reason=reason, size=size, marks=marks)


def unverified(result: Result, memory: SeriesMemory, was_verified: bool) -> Answer:
    memory.unverified_nights = memory.unverified_nights + 1 if result.status is Status.UNVERIFIED else 0
    if not memory.unverified_nights:
        return Clear(f"It is verified again, as {result.status}.")
    if was_verified or memory.unverified_nights >= NIGHTS_NEVER_VERIFIED:
        return Problem(kind=UNVERIFIED, reason=result.reason)
    return None


def now_close(result: Result, memory: SeriesMemory) -> Answer:
    if result.status is Status.IDENTICAL:
        memory.last_agreement = result.status
        return Clear(result.reason)
    if result.status is Status.CLOSE and memory.last_agreement is Status.IDENTICAL:
        return Problem(kind=NOW_CLOSE, reason=f"It was identical, and is now only close. {result.reason}")
    return None


def fallback(result: Result, memory: SeriesMemory) -> Answer:
    """What fell back on its first night is the normal, and so is whatever has since stopped doing so."""
    if result.fallbacks is None:
        return None
    tonight = set(result.fallbacks)
    memory.fallbacks = tonight if memory.fallbacks is None else memory.fallbacks & tonight
    if new := tonight - memory.fallbacks:
        reason = f"Newly fell back: {listing(sorted(new))}. {said(result, [FALLBACK])}"
        return Problem(kind=FALLBACK, reason=reason, marks=new)
    return Clear("No op falls back that did not before.")


def outputs_changed(result: Result, memory: HardwareMemory, night: str) -> Answer:
    """Two sides that change together still agree, so only the night before can tell."""
    if not result.status.agrees or not result.fingerprints:
        return None
    facts, reference = result.facts, memory.reference
    inputs = digest(*(f"{key}={facts[key]}" for key in sorted(facts) if key.endswith("_sha256") or key == "seed"))
    memory.latest_outputs = result.fingerprints
    changed = [role for role, value in result.fingerprints.items() if memory.outputs.get(role, value) != value]
    # A candidate that was changed on purpose has just been checked against a baseline that stayed put.
    if (
        reference
        and changed == ["candidate"]
        and any(change.startswith("candidate") for change in changed_facts(reference.facts, facts))
    ):
        changed = []
    if reference and inputs == memory.inputs and changed:
        whose = "Both sides' outputs" if len(changed) > 1 else f"The {changed[0]}'s outputs"
        reason = f"{whose} changed, for the same model and inputs, although the sides still agree."
        return Problem(kind=OUTPUTS_CHANGED, reason=reason)
    moot = inputs != memory.inputs
    memory.inputs, memory.outputs, memory.reference = inputs, result.fingerprints, Seen(night=night, facts=facts)
    return Clear("The model or its inputs changed." if moot else "The outputs are as they were.", moot)

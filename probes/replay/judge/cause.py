"""The cause of a launch's result, as data and as sentences."""

import hashlib
from collections.abc import Iterator

import numpy as np
from pydantic import JsonValue

from bitwatch.probes.errors import one_line
from bitwatch.probes.numerics.formats import FORMATS
from bitwatch.probes.numerics.tolerance import Tolerance
from bitwatch.probes.replay.judge.caveats import sources_of
from bitwatch.probes.replay.judge.comparison import Judged
from bitwatch.probes.replay.judge.culprit import Culprit, first_wrong_store
from bitwatch.probes.replay.judge.outputs import outputs_of
from bitwatch.probes.replay.judge.variants import better_variants, multiplies_floats
from bitwatch.probes.replay.judge.verdict import Judgement
from bitwatch.probes.replay.machine.doubt import TOLERATED, Doubt
from bitwatch.probes.replay.machine.faults import Site, Stop
from bitwatch.probes.replay.machine.regions import DOUBT_BITS
from bitwatch.probes.replay.simulation import Run
from bitwatch.probes.result import Status
from bitwatch.probes.runtimes.progress import progress
from bitwatch.probes.runtimes.time_limit import OutOfTime

Cause = dict[str, JsonValue]


def cause_of_stop(run: Run, stop: Stop) -> Cause:
    return _where(run, stop.site) | {"kind": stop.kind, "summary": [stop.message, f"The line is: {stop.site.ptx}"]}


def cause_of_difference(run: Run, judgement: Judgement, tolerance: Tolerance | None, on_gpu: bool = False) -> Cause:
    """With `on_gpu`, the judgement is of a GPU's bytes, and the run only tells who stores what."""
    cause: Cause = {}
    sentences: list[JsonValue] = []
    parts, status, culprit = judgement.to_blame, judgement.verdict.status, None
    stored = [each for each in parts if each.elements.stored]
    progress(f"{one_line(run.launch.kernel, 120)}: looking for the cause")
    try:
        if stored and (culprit := first_wrong_store(run, outputs_of(run), stored)):
            cause |= _where(run, culprit.site) | {"kind": "store"}
            sentences += _about_store(run, culprit, stored, cause, on_gpu)
        elif parts:
            sentences.append(_about_unstored(parts[0], cause))
        # No setting undoes an approximation or the order of atomics, so nothing could do better than close.
        hopeless = status is Status.CLOSE and judgement.doubts & (Doubt.APPROXIMATE | Doubt.FLOAT_ATOMIC)
        if culprit and not (on_gpu or hopeless):
            sentences.append(_about_settings(run, status, culprit, tolerance, cause))
    except OutOfTime as error:
        sentences.append(f"The search for the cause stopped: {error}")
    return cause | {"summary": sentences}


def _where(run: Run, site: Site) -> Cause:
    path = run.program.layout.module.path
    return {
        "ptx_file": str(path),
        "ptx_line": site.line,
        "ptx": site.ptx,
        "source_line": site.source,
        "block": list(site.block),
        "thread": list(site.thread),
        "key": hashlib.sha256(f"{run.launch.kernel} {site.line} {site.ptx}".encode()).hexdigest()[:16],
    }


def _about_store(run: Run, culprit: Culprit, parts: list[Judged], cause: Cause, on_gpu: bool) -> Iterator[str]:
    site, elements = (
        culprit.site,
        next(each.elements for each in parts if each.elements.holds(culprit.label, culprit.offset)),
    )
    output, number = elements.output, FORMATS[elements.type_name]
    size = number.dtype.itemsize
    offset = culprit.offset - (culprit.offset + (0 if output.dtype else output.base)) % size
    cause |= {"output": output.label, "offset": offset, "dtype": elements.type_name}
    words, images = {}, {"expected": output.expected, "actual": output.actual}
    if on_gpu:  # a third opinion, on which of the two is the odd one
        images["simulated"] = next(each.actual for each in outputs_of(run) if each.label == output.label)
    for side, data in images.items():
        element = data[offset : offset + size]
        cause[side] = str(element.view(number.dtype)[0])
        cause[f"{side}_bits"] = f"0x{element.tobytes()[::-1].hex()}"
        words[side] = f"{cause[side]} ({cause[f'{side}_bits']})"
    yield f"The first differing store is at {site.place}, by {site.who}: {one_line(site.ptx, 200)}"
    others = f"this GPU {words['actual']}, and" if on_gpu else "and"
    simulated = words.get("simulated", words["actual"])
    place = f"byte {offset:,} of {output.label}"
    yield f"At {place} the capture has {words['expected']}, {others} the simulator {simulated}."
    marks = 0 if output.marks is None else int(np.bitwise_or.reduce(output.marks[offset : offset + size]))
    if (doubts := Doubt(marks & DOUBT_BITS)) & Doubt.ORDER:
        yield "It depends on which thread came first to an atomic, so a GPU may rightly give any of several results."
    elif not doubts and (sources := sources_of(run, TOLERATED)):
        yield f"It is not computed from a value in doubt, but one may have steered a branch: {sources}."


def _about_unstored(part: Judged, cause: Cause) -> str:
    assert part.blamed is not None
    label, offset = part.elements.output.label, part.elements.offset_of(int(part.blamed.argmax()))
    cause |= {"kind": "not_stored", "output": label, "offset": offset}
    return (
        f"No simulated thread stores byte {offset:,} of {label}, which differs. Look for a store that is skipped "
        "here, PTX other than the one that ran, or other work on the GPU between the two images."
    )


def _about_settings(run: Run, status: Status, culprit: Culprit, tolerance: Tolerance | None, cause: Cause) -> str:
    better = better_variants(run, status, culprit.block, tolerance)
    cause["vanishes_with"] = [{key: value for key, value in vars(each).items() if value is not None} for each in better]
    if better:
        what = "vanishes" if Status.IDENTICAL in better.values() else "is within tolerance"
        reasons = {
            "the way in which the GPU's matrix unit rounds": any(each.mma for each in better),
            "FMA contraction, which ptxas did and this replay did not": any(each.fmad for each in better),
            "FMA contraction, which this replay did and ptxas did not": any(each.fmad is False for each in better),
        }
        why = ", and ".join(reason for reason, applies in reasons.items() if applies)
        return f"The difference {what} with {' or '.join(map(str, better))}. The likely cause is {why}."
    fusion = f"FMA contraction {'off' if run.fmad else 'on'}"
    tried = {"another MMA model": multiplies_floats(run), fusion: bool(run.program.fusable)}
    if not any(tried.values()):
        return "Neither an MMA model nor FMA contraction changes it: this replay found nothing that they apply to."
    return f"The difference does not vanish with {' or '.join(name for name, applies in tried.items() if applies)}."

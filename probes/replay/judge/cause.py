"""The cause of a launch's result, as data and as sentences.

The launch is run again to find the store that left a wrong value. Then the settings that PTX leaves open are tried: the
matrix unit, and whether multiplies fuse with adds.
"""

import contextlib
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from bitwatch.probes.errors import one_line
from bitwatch.probes.numerics.formats import Array
from bitwatch.probes.numerics.tolerance import Tolerance
from bitwatch.probes.replay.executor.simulation import Run, Settings, simulate_launch
from bitwatch.probes.replay.judge.elements import Elements, Output, outputs_of
from bitwatch.probes.replay.judge.verdict import Compared, Judgement, judge_outputs, sources_of
from bitwatch.probes.replay.machine.faults import Site, Stop
from bitwatch.probes.replay.machine.inexact import TOLERATED, Inexact
from bitwatch.probes.replay.machine.lanes import Batch
from bitwatch.probes.replay.machine.memory import INEXACT_BITS, Stores
from bitwatch.probes.replay.matrix.units import MMA_MODELS
from bitwatch.probes.replay.records import ReplayCause, Variant
from bitwatch.probes.result import Status
from bitwatch.probes.runtimes.progress import progress
from bitwatch.probes.runtimes.time_limit import OutOfTime

ORDER_OF_ATOMICS = (
    "It depends on which thread came first to an atomic, so a GPU may rightly give any of several results."
)


@dataclass(frozen=True)
class WrongStore:
    site: Site
    block: int
    """Its place in the grid."""
    label: str
    offset: int
    """Of the first wrong byte that it wrote."""


class _Found(Exception):
    pass


class _Search:
    def __init__(self, simulated: Sequence[Output], parts: Sequence[Compared]) -> None:
        self._final = {each.label: each.actual for each in simulated}
        self._wrong: dict[str, Array] = {}
        for part in parts:
            output = part.elements.output
            if part.blamed is not None:
                canvas = self._wrong.setdefault(output.label, np.zeros(len(output.actual), bool))
                part.elements.paint(part.blamed, canvas)
        self.first: WrongStore | None = None
        self._batch: Batch | None = None

    def observe(self, batch: Batch, stores: Stores) -> None:
        if self.first and batch is not self._batch:
            raise _Found
        if (wrong := self._wrong.get(label := stores.region.label)) is None:
            return
        written = np.ascontiguousarray(stores.words).view(np.uint8)
        places = stores.offsets[:, None] + np.arange(written.shape[1])
        if not (hits := wrong[places]).any():
            return
        # A value that is overwritten later does no harm.
        hits &= ((written == self._final[label][places]) | ~hits).all(axis=1, keepdims=True)
        first = self.first
        if first and first.label == label and len(again := np.flatnonzero((places == first.offset) & hits)):
            row, offset = int(again[-1]) // hits.shape[1], first.offset
        elif len(rows := np.flatnonzero(hits.any(axis=1))):
            row = int(rows[stores.threads[rows].argmin()])
            offset = int(places[row, hits[row].argmax()])
            if first and batch.blocks[stores.threads[row] // batch.padded_threads] >= first.block:
                return
        else:
            return
        thread = int(stores.threads[row])
        block = int(batch.blocks[thread // batch.padded_threads])
        self.first, self._batch = WrongStore(batch.site(stores.statement, thread), block, label, offset), batch


def _first_wrong_store(run: Run, parts: Sequence[Compared]) -> WrongStore | None:
    """In the lowest block that has one: the earliest, and of those the lowest thread's."""
    search = _Search(outputs_of(run), parts)
    with contextlib.suppress(_Found):
        simulate_launch(
            run.launch, run.program.layout.module, replace(run.settings, watch=(), hazards=False), search.observe
        )
    return search.first


def _multiplies_floats(run: Run) -> bool:
    spellings = ({each.statement.opcode, *each.statement.modifiers} for each in run.program.instructions)
    return any(words & {"mma", "mma_async"} and words & {"f16", "f32"} for words in spellings)


def better_variants(
    run: Run, status: Status, block: int | None, tolerance: Tolerance | None
) -> tuple[list[Variant], Status]:
    """Those that do best, if that is a pass and better than `status`, and the status that they come to.

    Two changes are tried unless one gives the same bits. Each is first tried on `block` alone, which has a difference.
    """
    models = [each for each in MMA_MODELS if each != run.program.linker.mma] if _multiplies_floats(run) else []
    fusions = [not run.fmad] if run.program.fusable else []
    singles = [*(Variant(fmad=fmad) for fmad in fusions), *(Variant(mma=mma) for mma in models)]
    pairs = [Variant(mma=mma, fmad=fmad) for mma in models for fmad in fusions]
    if len(run.blocks) == 1 or any(region.is_contended for region in run.state.memory.regions):
        block = None
    best: list[Variant] = []
    for variants in (singles, pairs):
        if status is not Status.IDENTICAL and (found := list(_passing(run, variants, status, block, tolerance))):
            status = min((reached for _, reached in found), key=lambda each: each.severity)
            best = [variant for variant, reached in found if reached is status]
    return best, status


def _passing(
    run: Run, variants: list[Variant], to_beat: Status, block: int | None, tolerance: Tolerance | None
) -> Iterator[tuple[Variant, Status]]:
    def beats(settings: Settings) -> Status | None:
        again = simulate_launch(run.launch, run.program.layout.module, settings)
        if again.stop:
            return None
        status = judge_outputs(outputs_of(again), again.is_whole_grid, tolerance).verdict.status
        return status if status.agrees and status.severity < to_beat.severity else None

    for variant in variants:
        settings = replace(run.settings, watch=(), hazards=False, **variant.model_dump())
        if (block is None or beats(replace(settings, blocks=(block,)))) and (status := beats(settings)):
            yield variant, status


def cause_of_stop(run: Run, stop: Stop) -> ReplayCause:
    return cause_at(run, stop.site, stop.kind, [stop.message, f"The line is: {stop.site.ptx}"])


def cause_of_difference(
    run: Run, judgement: Judgement, tolerance: Tolerance | None, on_gpu: bool = False
) -> ReplayCause:
    """With `on_gpu`, the judgement is of a GPU's bytes, and the run only tells who stores what."""
    cause, status = ReplayCause(summary=[]), judgement.verdict.status
    stored = [each for each in judgement.to_blame if each.elements.stored]
    progress(f"{one_line(run.launch.kernel, 120)}: looking for the cause")
    try:
        if not (stored and (wrong := _first_wrong_store(run, stored))):
            return _unstored_cause(judgement.to_blame[0])
        cause = _store_cause(run, wrong, stored, on_gpu)
        # No setting undoes an approximation or the order of atomics, so nothing could do better than close.
        hopeless = status is Status.CLOSE and judgement.flags & (Inexact.APPROXIMATE | Inexact.FLOAT_ATOMIC)
        if not (on_gpu or hopeless):
            cause.vanishes_with, reached = better_variants(run, status, wrong.block, tolerance)
            cause.summary.append(_about_settings(run, cause.vanishes_with, reached))
    except OutOfTime as error:
        cause.summary.append(f"The search for the cause stopped: {error}")
    return cause


def cause_at(run: Run, site: Site, kind: str, summary: list[str]) -> ReplayCause:
    return ReplayCause(
        kind=kind,
        summary=summary,
        key=hashlib.sha256(f"{run.launch.kernel} {site.line} {site.ptx}".encode()).hexdigest()[:16],
        ptx_file=str(run.program.layout.module.path),
        ptx_line=site.line,
        ptx=site.ptx,
        source_line=site.source,
        block=site.block,
        thread=site.thread,
    )


def describe_element(cause: ReplayCause, elements: Elements, offset: int) -> None:
    cause.output, cause.offset, cause.dtype = elements.output.label, offset, elements.type_name
    cause.expected, cause.expected_bits = _value_and_bits(elements.output.expected, elements, offset)
    cause.actual, cause.actual_bits = _value_and_bits(elements.output.actual, elements, offset)


def _value_and_bits(data: Array, elements: Elements, offset: int) -> tuple[str, str]:
    element = data[offset : offset + elements.dtype.itemsize]
    return str(element.view(elements.dtype)[0]), f"0x{element.tobytes()[::-1].hex()}"


def _store_cause(run: Run, wrong: WrongStore, parts: list[Compared], on_gpu: bool) -> ReplayCause:
    elements = next(each.elements for each in parts if each.elements.holds(wrong.label, wrong.offset))
    site, output, size = wrong.site, elements.output, elements.dtype.itemsize
    offset = wrong.offset - (wrong.offset + (0 if output.dtype else output.base)) % size
    first = f"The first differing store is at {site.place}, by {site.who}: {one_line(site.ptx, 200)}"
    cause = cause_at(run, site, "store", [first])
    describe_element(cause, elements, offset)
    others = f"and the simulator {cause.actual} ({cause.actual_bits})"
    if on_gpu:  # a third opinion, on which of the two is the odd one
        simulated = next(each.actual for each in outputs_of(run) if each.label == output.label)
        cause.simulated, cause.simulated_bits = _value_and_bits(simulated, elements, offset)
        others = f"this GPU {cause.actual} ({cause.actual_bits}), "
        others += f"and the simulator {cause.simulated} ({cause.simulated_bits})"
    place = f"byte {offset:,} of {output.label}"
    cause.summary.append(f"At {place} the capture has {cause.expected} ({cause.expected_bits}), {others}.")
    marks = 0 if output.marks is None else int(np.bitwise_or.reduce(output.marks[offset : offset + size]))
    if marks & Inexact.ORDER:
        cause.summary.append(ORDER_OF_ATOMICS)
    elif not marks & INEXACT_BITS and (sources := sources_of(run, TOLERATED)):
        cause.summary.append(f"It is not computed from an inexact value, but one may have steered a branch: {sources}.")
    return cause


def _unstored_cause(part: Compared) -> ReplayCause:
    assert part.blamed is not None
    label, offset = part.elements.output.label, part.elements.offset_of(int(part.blamed.argmax()))
    sentence = (
        f"No simulated thread stores byte {offset:,} of {label}, which differs. Look for a store that is skipped "
        "here, PTX other than the one that ran, or other work on the GPU between the two images."
    )
    return ReplayCause(kind="not_stored", output=label, offset=offset, summary=[sentence])


def _about_settings(run: Run, better: list[Variant], reached: Status) -> str:
    if better:
        what = "vanishes" if reached is Status.IDENTICAL else "is within tolerance"
        reasons = {
            "the way in which the GPU's matrix unit rounds": any(each.mma for each in better),
            "FMA contraction, which ptxas did and this replay did not": any(each.fmad for each in better),
            "FMA contraction, which this replay did and ptxas did not": any(each.fmad is False for each in better),
        }
        why = ", and ".join(reason for reason, applies in reasons.items() if applies)
        return f"The difference {what} with {' or '.join(map(str, better))}. The likely cause is {why}."
    fusion = f"FMA contraction {'off' if run.fmad else 'on'}"
    tried = {"another MMA model": _multiplies_floats(run), fusion: bool(run.program.fusable)}
    if not any(tried.values()):
        return "Neither an MMA model nor FMA contraction changes it: this replay found nothing that they apply to."
    return f"The difference does not vanish with {' or '.join(name for name, applies in tried.items() if applies)}."

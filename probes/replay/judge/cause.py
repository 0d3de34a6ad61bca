"""The cause of a launch's result, as data and as sentences.

The launch is run again to find the store that left a wrong value. Then the settings that PTX leaves open are tried: the
matrix unit, and whether multiplies fuse with adds.
"""

import contextlib
import hashlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from pydantic import JsonValue

from bitwatch.probes.errors import one_line
from bitwatch.probes.numerics.formats import FORMATS, Array
from bitwatch.probes.numerics.tolerance import Tolerance
from bitwatch.probes.replay.executor.simulation import Run, Settings, simulate_launch
from bitwatch.probes.replay.judge.elements import Output, outputs_of
from bitwatch.probes.replay.judge.verdict import Compared, Judgement, judge_outputs, sources_of
from bitwatch.probes.replay.machine.faults import Site, Stop
from bitwatch.probes.replay.machine.inexact import TOLERATED, Inexact
from bitwatch.probes.replay.machine.lanes import Batch
from bitwatch.probes.replay.machine.memory import INEXACT_BITS, Stores
from bitwatch.probes.replay.matrix.units import MMA_MODELS
from bitwatch.probes.result import Status
from bitwatch.probes.runtimes.progress import progress
from bitwatch.probes.runtimes.time_limit import OutOfTime

_MATRIX_PRODUCTS = ("mma", "wmma", "wgmma")

Cause = dict[str, JsonValue]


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
                part.elements.paint(
                    part.blamed, self._wrong.setdefault(output.label, np.zeros(len(output.actual), bool))
                )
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


def first_wrong_store(run: Run, simulated: Sequence[Output], parts: Sequence[Compared]) -> WrongStore | None:
    """In the lowest block that has one: the earliest, and of those the lowest thread's."""
    search = _Search(simulated, parts)
    with contextlib.suppress(_Found):
        simulate_launch(run.launch, run.program.layout.module, replace(run.settings, watch=()), search.observe)
    return search.first


@dataclass(frozen=True)
class Variant:
    """None keeps a setting as it was."""

    mma: str | None = None
    fmad: bool | None = None

    def __str__(self) -> str:
        fmad = None if self.fmad is None else "--fmad" if self.fmad else "--no-fmad"
        return " ".join(filter(None, [self.mma and f"--mma {self.mma}", fmad]))

    def of(self, settings: Settings) -> Settings:
        fmad = settings.fmad if self.fmad is None else self.fmad
        return replace(settings, mma=self.mma or settings.mma, fmad=fmad, watch=())


def multiplies_floats(run: Run) -> bool:
    statements = (each.statement for each in run.program.instructions)
    return any(
        each.opcode in _MATRIX_PRODUCTS
        and (each.opcode == "mma" or {"mma", "mma_async"} & set(each.modifiers))
        and {"f16", "f32"} & set(each.modifiers)
        for each in statements
    )


def better_variants(run: Run, status: Status, block: int | None, tolerance: Tolerance | None) -> dict[Variant, Status]:
    """Those that do best, if that is a pass and better than `status`. Two changes are tried only if one will not do.

    Each is first tried on `block` alone, in which a difference is known to arise.
    """
    models = [each for each in MMA_MODELS if each != run.program.linker.mma] * multiplies_floats(run)
    fusions = [not run.fmad] * bool(run.program.fusable)
    singles = [*(Variant(fmad=each) for each in fusions), *map(Variant, models)]
    pairs = list(itertools.starmap(Variant, itertools.product(models, fusions)))
    if len(run.blocks) == 1 or any(region.is_contended for region in run.state.memory.regions):
        block = None
    best: dict[Variant, Status] = {}
    for variants in (singles, pairs):
        found = dict(_passing(run, variants, status, block, tolerance))
        if found:
            status = min(found.values(), key=lambda each: each.severity)
            best = {variant: each for variant, each in found.items() if each is status}
    return best


def _passing(
    run: Run, variants: list[Variant], to_beat: Status, block: int | None, tolerance: Tolerance | None
) -> Iterator[tuple[Variant, Status]]:
    def beats(settings: Settings) -> Status | None:
        again = simulate_launch(run.launch, run.program.layout.module, settings)
        if again.stop:
            return None
        status = judge_outputs(outputs_of(again), again.is_whole_grid, tolerance).verdict.status
        return status if status.agrees and status.severity < to_beat.severity else None

    for variant in variants * (to_beat is not Status.IDENTICAL):
        settings = variant.of(run.settings)
        if (block is None or beats(replace(settings, blocks=(block,)))) and (status := beats(settings)):
            yield variant, status


def cause_of_stop(run: Run, stop: Stop) -> Cause:
    return _where(run, stop.site) | {"kind": stop.kind, "summary": [stop.message, f"The line is: {stop.site.ptx}"]}


def cause_of_difference(run: Run, judgement: Judgement, tolerance: Tolerance | None, on_gpu: bool = False) -> Cause:
    """With `on_gpu`, the judgement is of a GPU's bytes, and the run only tells who stores what."""
    cause: Cause = {}
    sentences: list[JsonValue] = []
    parts, status, wrong = judgement.to_blame, judgement.verdict.status, None
    stored = [each for each in parts if each.elements.stored]
    progress(f"{one_line(run.launch.kernel, 120)}: looking for the cause")
    try:
        if stored and (wrong := first_wrong_store(run, outputs_of(run), stored)):
            cause |= _where(run, wrong.site) | {"kind": "store"}
            sentences += _about_store(run, wrong, stored, cause, on_gpu)
        elif parts:
            sentences.append(_about_unstored(parts[0], cause))
        # No setting undoes an approximation or the order of atomics, so nothing could do better than close.
        hopeless = status is Status.CLOSE and judgement.flags & (Inexact.APPROXIMATE | Inexact.FLOAT_ATOMIC)
        if wrong and not (on_gpu or hopeless):
            sentences.append(_about_settings(run, status, wrong, tolerance, cause))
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


def _about_store(run: Run, wrong: WrongStore, parts: list[Compared], cause: Cause, on_gpu: bool) -> Iterator[str]:
    site, elements = (
        wrong.site,
        next(each.elements for each in parts if each.elements.holds(wrong.label, wrong.offset)),
    )
    output, number = elements.output, FORMATS[elements.type_name]
    size = number.dtype.itemsize
    offset = wrong.offset - (wrong.offset + (0 if output.dtype else output.base)) % size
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
    if (flags := Inexact(marks & INEXACT_BITS)) & Inexact.ORDER:
        yield "It depends on which thread came first to an atomic, so a GPU may rightly give any of several results."
    elif not flags and (sources := sources_of(run, TOLERATED)):
        yield f"It is not computed from an inexact value, but one may have steered a branch: {sources}."


def _about_unstored(part: Compared, cause: Cause) -> str:
    assert part.blamed is not None
    label, offset = part.elements.output.label, part.elements.offset_of(int(part.blamed.argmax()))
    cause |= {"kind": "not_stored", "output": label, "offset": offset}
    return (
        f"No simulated thread stores byte {offset:,} of {label}, which differs. Look for a store that is skipped "
        "here, PTX other than the one that ran, or other work on the GPU between the two images."
    )


def _about_settings(run: Run, status: Status, wrong: WrongStore, tolerance: Tolerance | None, cause: Cause) -> str:
    better = better_variants(run, status, wrong.block, tolerance)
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

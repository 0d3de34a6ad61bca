"""A launch's result, block by block. An element counts for the block that stored it last."""

from dataclasses import replace

import numpy as np

from bitwatch.probes.numerics.compare import DEFAULT, compare_tensors
from bitwatch.probes.numerics.formats import Array
from bitwatch.probes.replay.executor.simulation import Run, simulate_launch
from bitwatch.probes.replay.judge.verdict import Compared, Judgement
from bitwatch.probes.replay.machine.lanes import Batch
from bitwatch.probes.replay.machine.memory import Stores
from bitwatch.probes.replay.records import BlockResult
from bitwatch.probes.result import Status

MOST_BLOCKS = 1000


def block_results(run: Run, judgement: Judgement) -> list[BlockResult]:
    """The worst first, and no more than MOST_BLOCKS. It takes another run."""
    owners = _owners(run)
    parts = [(each, _owners_of(each, owners)) for each in judgement.parts if each.elements.stored]
    blocks = np.asarray(run.blocks)
    stored, differing, failing = np.zeros((3, len(blocks)), np.int64)
    for part, places in parts:
        elements, rows = part.elements, np.where(places < 0, len(blocks), blocks.searchsorted(places))
        differs = elements.words_in(elements.output.expected) != elements.words_in(elements.output.actual)
        stored += np.bincount(rows, minlength=len(blocks) + 1)[:-1]
        differing += np.bincount(rows[differs], minlength=len(blocks) + 1)[:-1]
        if part.comparison.status is Status.MISMATCH:
            failing += np.bincount(rows[part.blamed], minlength=len(blocks) + 1)[:-1]
    results = []
    for row in np.lexsort((blocks, -differing, failing == 0))[:MOST_BLOCKS].tolist():
        status = Status.MISMATCH if failing[row] else Status.CLOSE if differing[row] else Status.IDENTICAL
        z, y, x = map(int, np.unravel_index(blocks[row], run.launch.grid[::-1]))
        counts = {"elements": int(stored[row]), "differing": int(differing[row])}
        result = BlockResult(block=(x, y, z), status=status if stored[row] else None, **counts)
        if differing[row]:
            result.max_ulp = max(_largest_distance(part, places == blocks[row]) for part, places in parts)
        results.append(result)
    return results


def _owners(run: Run) -> dict[str, Array]:
    """For each byte, one more than the place of its block."""
    owners: dict[str, Array] = {}

    def observe(batch: Batch, stores: Stores) -> None:
        if stores.region.label not in owners:
            owners[stores.region.label] = np.zeros(len(stores.region.data), np.min_scalar_type(run.launch.block_count))
        places = stores.offsets[:, None] + np.arange(stores.words[0].nbytes)
        owners[stores.region.label][places] = batch.blocks[stores.threads // batch.padded_threads, None] + 1

    simulate_launch(run.launch, run.program.layout.module, replace(run.settings, watch=(), hazards=False), observe)
    return owners


def _owners_of(part: Compared, owners: dict[str, Array]) -> Array:
    """-1 for an element that only the other of two kernels stores."""
    elements = part.elements
    if elements.output.label not in owners:
        return np.full(elements.count, -1)
    places: Array = owners[elements.output.label][elements.offsets(np.ones(elements.count, bool))].astype(np.int64) - 1
    return places


def _largest_distance(part: Compared, chosen: Array) -> int:
    elements = part.elements
    left, right = (
        elements.words_in(each)[chosen].view(elements.dtype)
        for each in (elements.output.expected, elements.output.actual)
    )
    return compare_tensors(left, right, DEFAULT).max_ulp or 0

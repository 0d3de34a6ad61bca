"""Pairing the ops of two versions of a method, so that an inserted op leaves every other pair in place."""

from collections import Counter, deque
from collections.abc import Iterator, Sequence

import numpy as np

from bitwatch.probes.numerics.formats import Array
from bitwatch.probes.pte.diff.dataflow import Dataflow
from bitwatch.probes.pte.diff.op_names import family
from bitwatch.probes.pte.reader.program import Op

# Only ops of one family pair. Being paired at all outweighs having the same constants, so that two layers which
# exchanged weights stay where they are; among repeated layers, the constants then tell which one is new.
_WEIGHTS = np.array([6, 1, 1, 1, 1, 2, 1], np.int32)
# Layers with weights are the skeleton. Conversions and reshapes come and go between them.
_TIMES_FOR_A_LAYER = 3
_MOST_CELLS = 1 << 22
_NOTHING = 0

Pairs = dict[Op, Op]


def align(old: Dataflow, new: Dataflow, fixed: Pairs | None = None) -> Pairs:
    """The best pairing that keeps both orders, among the ops that `fixed` leaves."""
    pairs, taken = dict(fixed or {}), set((fixed or {}).values())
    left, right = [op for op in old.method.ops if op not in pairs], [op for op in new.method.ops if op not in taken]
    numbers: dict[object, int] = {(): _NOTHING}
    for i, j in _best_path(_features(left, old, numbers), _features(right, new, numbers)):
        pairs[left[i]] = right[j]
    return pairs


def same_histories(old: Dataflow, new: Dataflow) -> Pairs:
    """The ops that compute exactly what one op of the other side does, in whatever order."""
    left, right = old.histories(), new.histories()
    counts = Counter([*left.values(), *right.values()])
    by_history = {history: op for op, history in right.items() if counts[history] == 2}
    once = Counter(left.values())
    return {op: by_history[history] for op, history in left.items() if history in by_history and once[history] == 1}


def _features(ops: Sequence[Op], flow: Dataflow, numbers: dict[object, int]) -> Array:
    rows = []
    for op in ops:
        operands = flow.operands[op].values()
        constants = tuple(each.content for each in operands if each.content and not each.is_literal)
        features = (
            family(op),
            (op.name, op.backend),
            tuple(each.traits.get("shape") for each in op.outputs),
            tuple(each.content for each in operands if each.is_literal),
            tuple(each.source.op and family(each.source.op) for each in operands if each.source),
            constants[:1],
            constants,
        )
        rows.append([numbers.setdefault(feature, len(numbers)) for feature in features])
    return np.array(rows, np.int32).reshape(len(ops), len(_WEIGHTS))


def _best_path(left: Array, right: Array, top: int = 0, side: int = 0) -> list[tuple[int, int]]:
    """Hirschberg's halving keeps the memory linear. `top` and `side` are where these rows start in the whole."""
    shared = min(len(left), len(right))
    head = _leading_equal(left[:shared], right[:shared])
    tail = _leading_equal(left[::-1][: shared - head], right[::-1][: shared - head])
    path = [(top + at, side + at) for at in range(head)]
    ends = [(top + len(left) - back, side + len(right) - back) for back in range(tail, 0, -1)]
    left, right, top, side = left[head : len(left) - tail], right[head : len(right) - tail], top + head, side + head
    if len(left) * len(right) <= _MOST_CELLS or len(left) < 2:
        return path + [(top + i, side + j) for i, j in _traced(left, right)] + ends
    if np.array_equal(left[:, 0], right[:, 0]):  # as when a large model was only trained again
        return path + [(top + at, side + at) for at in range(len(left))] + ends
    half = len(left) // 2
    cut = int(np.argmax(_last_row(left[:half], right) + _last_row(left[half:][::-1], right[::-1])[::-1]))
    path += _best_path(left[:half], right[:cut], top, side)
    return path + _best_path(left[half:], right[cut:], top + half, side + cut) + ends


def _leading_equal(left: Array, right: Array) -> int:
    differs = (left != right).any(axis=1)
    return int(differs.argmax()) if differs.any() else len(differs)


def _rows(left: Array, right: Array) -> Iterator[Array]:
    """The best score of each start of `left` against every start of `right`."""
    columns, row = np.ascontiguousarray(right.T), np.zeros(len(right) + 1, np.int32)
    yield row
    for features in left:
        same = np.flatnonzero(columns[0] == features[0])
        weights = _WEIGHTS * (1 if features[-1] == _NOTHING else _TIMES_FOR_A_LAYER)
        scores = row[same] + weights @ (columns[:, same] == features[:, None])
        row = row.copy()
        row[same + 1] = np.maximum(row[same + 1], scores)
        yield np.maximum.accumulate(row, out=row)


def _last_row(left: Array, right: Array) -> Array:
    return deque(_rows(left, right), maxlen=1)[0]


def _traced(left: Array, right: Array) -> list[tuple[int, int]]:
    table, path, i, j = list(_rows(left, right)), [], len(left), len(right)
    while i and j:
        if table[i][j] == table[i - 1][j]:
            i -= 1
        elif table[i][j] == table[i][j - 1]:
            j -= 1
        else:
            i, j = i - 1, j - 1
            path.append((i, j))
    return path[::-1]

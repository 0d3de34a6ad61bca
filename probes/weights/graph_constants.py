"""The tensors of an ONNX file that belong to its graph, and are no weights."""

import re
from collections.abc import Mapping

import numpy as np

from bitwatch.probes.files.checkpoints.checkpoint import Checkpoint
from bitwatch.probes.weights.account import Account
from bitwatch.probes.weights.tensor import Tensor

Sides = Mapping[str, Checkpoint]
"""The baseline and then the candidate, by those words."""
_MOST_ELEMENTS = 8
_MADE_UP = re.compile(r"(val|scalar_tensor(_default)?)(_[0-9]+)*")  # as torch.onnx names the scalars of an expression


def is_graph_constant(tensor: Tensor) -> bool:
    return (tensor.in_node and tensor.array.size <= _MOST_ELEMENTS) or _is_no_weight(tensor)


def in_nodes(sides: Sides, tensors: Mapping[str, list[Tensor]]) -> dict[str, list[Tensor]]:
    """The shapes and scalars in a graph's nodes, which only another graph could have too."""
    weights = {each.name for side in sides.values() for each in side.tensors if not each.in_node}
    both = all(side.is_graph for side in sides.values())
    return {
        role: [
            each
            for each in side
            if each.in_node and not both and each.array.size <= _MOST_ELEMENTS and each.name not in weights
        ]
        for role, side in tensors.items()
    }


def without_constants(account: Account, sides: Sides, constants: Mapping[str, list[Tensor]]) -> Account:
    """Moves to `constants` the shapes, indices and scalars among a graph's initializers that have proved no weight."""
    if all(side.is_graph for side in sides.values()):
        return account
    entries = []
    for entry in account.entries:
        role, [tensor, *_] = ("baseline", entry.baseline) if entry.baseline else ("candidate", entry.candidate)
        alone = entry.status.fails and not (entry.baseline and entry.candidate) and not tensor.whole
        if alone and sides[role].is_graph and tensor.known_as == tensor.name and _is_no_weight(tensor):
            constants[role].append(tensor)
        else:
            entries.append(entry)
    return Account(entries, account.unconfirmed)


def _is_no_weight(tensor: Tensor) -> bool:
    array = tensor.array
    is_small = array.size <= _MOST_ELEMENTS
    if array.dtype.name in ("int32", "int64"):
        return is_small or np.array_equal(array.ravel(), np.arange(array.size))
    return is_small and bool(_MADE_UP.fullmatch(tensor.name))

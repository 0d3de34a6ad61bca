"""What a checkpoint's file holds."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from bitwatch.probes.numerics.formats import Array

NAMELESS = "tensor"


@dataclass(eq=False)
class StoredTensor:
    name: str
    array: Array
    memory: Hashable | None = None
    """The same for tensors that their file says are one."""
    inner_names: Sequence[str] = ()
    """Its names inside each of the containers that hold it."""
    in_node: bool = False
    """An ONNX node holds it, so it may be a part of the graph and no weight."""
    used_as: str | None = None
    """For a weight whose name an exporter made up, the name that it has by the node that reads it."""


class Contents:
    """What a reader found in one file."""

    def __init__(self, tensors: Iterable[StoredTensor] = (), is_graph: bool = False) -> None:
        self.tensors: dict[str, StoredTensor] = {}
        self.others: list[str] = []
        """The entries that are not tensors."""
        self.is_graph = is_graph
        for tensor in tensors:
            self.add(tensor)

    def add(self, tensor: StoredTensor) -> StoredTensor:
        """Two subgraphs may use one name, and so may `{"a.b": ...}` and `{"a": {"b": ...}}`."""
        written, count = tensor.name, 1
        while tensor.name in self.tensors:
            count += 1
            tensor.name = f"{written}#{count}"
        tensor.array = _plain(tensor.array)
        self.tensors[tensor.name] = tensor
        return tensor


def _plain(array: Array) -> Array:
    """One form for what files can spell in several ways: the native byte order, and strings as UTF-8."""
    if array.dtype.kind in "US":
        encoded = [each.encode() if isinstance(each, str) else each for each in array.flat]
        return np.array(encoded, "S").reshape(array.shape)
    if array.dtype.kind in "Mm" or array.dtype.type is np.void:
        raise ValueError(f"it holds an array of {array.dtype}, which is no type of weights")
    return array if array.dtype.isnative else array.byteswap().view(array.dtype.newbyteorder("="))

"""Sequence and map inputs. In a case they are plain tensors, named as outputs are: `x[0]`, `x.keys`, `x.values`."""

import itertools
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from bitwatch.probes.cases.stored import Stored, store, store_container
from bitwatch.probes.numerics.formats import Array
from bitwatch.probes.ort.graph import Port

GENERATED_ITEMS = 3


def item_ports(port: Port, names: Collection[str]) -> list[Port]:
    """The tensors that stand for an input, in a case whose tensors have these names."""
    if port.dtype != "sequence" or not port.items:
        return list(port.items) or [port]
    own = itertools.takewhile(names.__contains__, (f"{port.name}[{at}]" for at in itertools.count()))
    return [replace(port.items[0], name=name) for name in own]


def ports_to_generate(port: Port) -> list[Port]:
    if port.dtype == "map":
        return [replace(item, shape=(len(map_keys(port)),)) for item in port.items]
    return item_ports(port, [f"{port.name}[{at}]" for at in range(GENERATED_ITEMS)])


def map_keys(port: Port) -> Array:
    if port.items[0].dtype == "string":
        return np.array(port.usage.keys or [str(at) for at in range(GENERATED_ITEMS)], object)
    return np.array(port.usage.keys or range(GENERATED_ITEMS), np.int64)


def regrouped(tensors: Mapping[str, Array], ports: Iterable[Port]) -> dict[str, Array]:
    """A list of arrays of one shape looks just like one array, and only the model knows which was meant."""
    found = dict(tensors)
    for port in ports:
        if port.dtype == "sequence" and port.name in found and found[port.name].ndim:
            rows = found.pop(port.name)
            found |= {f"{port.name}[{at}]": np.asarray(row) for at, row in enumerate(rows)}
            found[f"{port.name}[length]"] = np.array(len(rows))
        elif not port.items and port.name not in found and f"{port.name}[0]" in found:
            names = [each.name for each in item_ports(replace(port, dtype="sequence", items=(port,)), found)]
            if len({found[name].shape for name in names}) == 1:
                found[port.name] = np.stack([found.pop(name) for name in names])
    return found


def is_given(port: Port, names: Collection[str]) -> bool:
    """An empty sequence is given by its length alone."""
    if port.dtype == "sequence":
        return f"{port.name}[0]" in names or f"{port.name}[length]" in names
    return all(each.name in names for each in item_ports(port, names))


def stored_input(port: Port, tensors: Mapping[str, Array], folder: Path) -> Stored:
    items = [store(tensors[each.name], folder) for each in item_ports(port, tensors)]
    return store_container(port.dtype, items, folder) if port.items else items[0]

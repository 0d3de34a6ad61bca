"""PyTorch checkpoints, in the zip format and the one before it, read without torch."""

import zipfile
from collections.abc import Mapping
from typing import Any

import numpy as np

from bitwatch.probes.numerics.formats import Array
from bitwatch.probes.weights.inert_pickle import Pickles
from bitwatch.probes.weights.mapping import MappedZip
from bitwatch.probes.weights.tensor import NAMELESS, Contents, Tensor
from bitwatch.probes.weights.torch_objects import KNOWN, Storage, View, storage_of

MAX_DEPTH = 32
MAX_ENTRIES = 1_000_000
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C


def pickle_in(archive: MappedZip) -> zipfile.ZipInfo | None:
    return next((each for each in archive.zip.infolist() if each.filename.partition("/")[2] == "data.pkl"), None)


def read_zipped(archive: MappedZip, pickle: zipfile.ZipInfo) -> Contents:
    archive.check(only=pickle)
    folder = pickle.filename.removesuffix("data.pkl")
    members = {each.filename.removeprefix(folder): archive[each] for each in archive.zip.infolist()}
    storages = {name.removeprefix("data/"): data for name, data in members.items() if name.startswith("data/")}
    byte_order = members["byteorder"][:8].tobytes().decode() if "byteorder" in members else "little"
    if byte_order not in ("little", "big"):
        raise ValueError("its record of the byte order is damaged")
    return _contents(Pickles(archive[pickle], KNOWN, storage_of).next(), storages, byte_order)


def read_legacy(data: Array) -> Contents:
    """Five pickles, of which the last lists the storages that follow, each after its count of elements."""
    declared: dict[str, Storage] = {}

    def declare(reference: Any) -> Storage:
        storage = storage_of(reference)
        declared.setdefault(storage.key, storage)
        return storage

    pickles = Pickles(data, KNOWN, declare)
    if type(magic := pickles.next()) is not int or magic != _LEGACY_MAGIC:
        raise ValueError("it is a pickle, but not one that torch.save wrote")
    _version, _machine, root, keys = (pickles.next() for _ in range(4))
    if not isinstance(keys, list) or not all(type(key) is str and key in declared for key in keys):
        raise ValueError("its list of storages is damaged")
    storages, at = {}, pickles.position
    for storage in (declared[key] for key in keys):
        start, end = at + 8, at + 8 + storage.elements * storage.dtype.itemsize
        if end > data.size or int.from_bytes(data[at:start].tobytes(), "little") != storage.elements:
            raise ValueError(f'it is cut short or damaged at the storage "{storage.key}"')
        storages[storage.key], at = data[start:end], end
    if at != data.size:
        raise ValueError(f"{data.size - at:,} more bytes follow the checkpoint")
    return _contents(root, storages, "little")


def _contents(root: object, storages: Mapping[str, Array], byte_order: str) -> Contents:
    contents, others = Contents(), dict[str, None]()
    for path, value in _leaves(root):
        name = ".".join(path) or NAMELESS
        if isinstance(value, Storage):
            value = View(value, value.dtype, 0, (value.elements,), (1,), False, False)
        if isinstance(value, View):
            storage, data = value.storage, storages.get(value.storage.key)
            if data is None or data.size != storage.elements * storage.dtype.itemsize:
                raise ValueError(f'it is damaged: the storage of "{name}" is missing or has another size')
            # A transposed view is the same weight; a slice of the same storage is another.
            layout = frozenset(zip(value.shape, value.strides, strict=True))
            memory = (id(data), value.dtype, value.offset, layout, value.negated, value.conjugated)
            inner = [".".join(path[depth:]) for depth in range(1, len(path))]
            contents.add(Tensor(name, value.over(data, byte_order), memory, inner))
        elif isinstance(value, np.ndarray):
            contents.add(Tensor(name, value))
        else:
            others[".".join(path[:2])] = None
    contents.others = list(others)
    return contents


def _leaves(root: object) -> list[tuple[tuple[str, ...], object]]:
    """Each with its path. A pickle can hold a container inside itself, or many times over."""
    leaves, count = [], 0
    waiting: list[tuple[tuple[str, ...], object]] = [((), root)]
    while waiting:
        path, value = waiting.pop()
        if not isinstance(value, dict | list | tuple):
            leaves.append((path, value))
            continue
        if len(path) >= MAX_DEPTH:
            raise ValueError(f"it is nested over {MAX_DEPTH} deep, which is the limit")
        if (count := count + len(value)) > MAX_ENTRIES:
            raise ValueError(f"it has over {MAX_ENTRIES:,} entries, which is the limit")
        if isinstance(value, dict) and any(isinstance(key, View) for key in value):
            raise ValueError("it uses a tensor as a key; save a state_dict()")
        items = value.items() if isinstance(value, dict) else enumerate(value)
        waiting += [((*path, str(key)[:1000]), item) for key, item in items][::-1]
    return leaves

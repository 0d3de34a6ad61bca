"""Tensors as the files in which they cross to and from a side's process."""

import hashlib
import json
import math
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar, cast, overload

import numpy as np

from bitwatch.probes.numerics.formats import FORMATS, Array, type_name

Item = TypeVar("Item")


@dataclass(frozen=True)
class Stored:
    dtype: str
    shape: tuple[int, ...]
    file: Path

    def read(self) -> Array:
        if self.dtype == "string":
            return np.array(json.loads(self.file.read_text()), dtype=object).reshape(self.shape)
        element = FORMATS[self.dtype].dtype if self.dtype in FORMATS else np.dtype(self.dtype)
        # A mapping holds a descriptor open, and a sequence output can have thousands of small tensors.
        data = np.memmap(self.file, np.uint8, "r") if self.file.stat().st_size > 1 << 22 else self.file.read_bytes()
        return np.ndarray(self.shape, element, data)

    def entry(self, name: str, folder: Path | None = None) -> dict[str, object]:
        """How an index in `folder` lists it."""
        file = self.file.name if self.file.parent == folder else str(self.file)
        return {"name": name, "dtype": self.dtype, "shape": list(self.shape), "file": file}


class StoredTensors(Mapping[str, Array]):
    """Reads each tensor only when it is asked for."""

    def __init__(self, files: Mapping[str, Stored]) -> None:
        self.files = dict(files)

    @classmethod
    def listed(cls, entries: list[dict[str, Any]], folder: Path) -> Self:
        return cls(
            {each["name"]: Stored(each["dtype"], tuple(each["shape"]), folder / each["file"]) for each in entries}
        )

    def entries(self, folder: Path | None = None) -> list[dict[str, object]]:
        return [stored.entry(name, folder) for name, stored in self.files.items()]

    @property
    def elements(self) -> int:
        return sum(math.prod(stored.shape) for stored in self.files.values())

    def sha256(self) -> str:
        digest = hashlib.sha256()
        for name, stored in self.files.items():
            digest.update(repr((name, stored.dtype, stored.shape)).encode())
            with stored.file.open("rb") as stream:
                hashlib.file_digest(stream, lambda: digest)
        return digest.hexdigest()

    def __getitem__(self, name: str) -> Array:
        return self.files[name].read()

    def __contains__(self, name: object) -> bool:
        return name in self.files

    def __iter__(self) -> Iterator[str]:
        return iter(self.files)

    def __len__(self) -> int:
        return len(self.files)


class Spool(Sequence[Item]):
    """A list that keeps its StoredTensors on disk, so that memory does not grow with the number of cases."""

    def __init__(self, folder: Path, items: Iterable[Item] = ()) -> None:
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
            self._file = Path(file.name)
        self._items: list[Item | int] = []  # a number is the offset of a line in the file
        for item in items:
            self.append(item)

    def append(self, item: Item) -> None:
        if not isinstance(item, StoredTensors):
            self._items.append(item)
            return
        with self._file.open("ab") as file:
            self._items.append(file.tell())
            file.write(json.dumps(item.entries()).encode() + b"\n")

    @overload
    def __getitem__(self, index: int) -> Item: ...
    @overload
    def __getitem__(self, index: slice) -> list[Item]: ...
    def __getitem__(self, index: int | slice) -> Item | list[Item]:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        item = self._items[index]
        if not isinstance(item, int):
            return item
        with self._file.open("rb") as file:
            file.seek(item)
            return cast(Item, StoredTensors.listed(json.loads(file.readline()), Path()))

    def __len__(self) -> int:
        return len(self._items)


def store(array: Array, folder: Path) -> Stored:
    """Files are named by their content, so sides and cells with equal inputs share them."""
    dtype = type_name(array)
    if dtype == "string":
        items = [item.decode(errors="replace") if isinstance(item, bytes) else str(item) for item in array.flat]
        data = json.dumps(items).encode()
    else:
        data = array.astype(array.dtype.newbyteorder("="), copy=False).tobytes()
    return Stored(dtype, array.shape, _saved(data, folder))


def store_container(kind: str, items: Sequence[Stored], folder: Path) -> Stored:
    """A `sequence` of tensors, or a `map` as its keys and its values. Only a side's process reads it."""
    index = json.dumps([each.entry("", folder) for each in items]).encode()
    return Stored(kind, (len(items),), _saved(index, folder))


def _saved(data: bytes, folder: Path) -> Path:
    file = folder / hashlib.sha256(data).hexdigest()
    if not file.exists():
        file.write_bytes(data)
    return file


def chained(earlier: str | None, digest: str) -> str:
    """One SHA-256 for a series of them. That of a single one is itself."""
    return hashlib.sha256(f"{earlier} {digest}".encode()).hexdigest() if earlier else digest

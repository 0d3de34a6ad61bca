"""Tensors as the files in which they cross to and from a side's process."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from bitwatch.probes.numerics.formats import FORMATS, Array, type_name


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


def store(array: Array, folder: Path) -> Stored:
    """Files are named by their content, so sides and cells with equal inputs share them."""
    dtype = type_name(array)
    if dtype == "string":
        items = [item.decode(errors="replace") if isinstance(item, bytes) else str(item) for item in array.flat]
        data = json.dumps(items).encode()
    else:
        data = array.astype(array.dtype.newbyteorder("="), copy=False).tobytes()
    file = folder / hashlib.sha256(data).hexdigest()
    if not file.exists():
        file.write_bytes(data)
    return Stored(dtype, array.shape, file)

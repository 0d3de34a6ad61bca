"""The bytes behind a program: its segments, its named data, and its .ptd files."""

import contextlib
import mmap
import re
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from bitwatch.probes.errors import UserError, one_line
from bitwatch.probes.files.flatbuffer import Damaged, Decoded, Table, decode, item, part
from bitwatch.probes.files.local import read_head
from bitwatch.probes.pte.reader.program import Blob, Opaque
from bitwatch.probes.pte.reader.schemas import FLAT_TENSOR, PROGRAM

_OTHER_KINDS = {
    rb"....ET\d\d": "an ExecuTorch program",
    rb"....FT\d\d": "an ExecuTorch data file",
    rb"....BP\d\d": "a bundled program, which wraps a .pte with test cases",
    rb"PK\x03\x04": "a zip archive, such as a .pt2, a checkpoint or an ETRecord",
    rb"\x1f\x8b": "compressed with gzip",
    rb"\s*<": "a web page or other markup",
    rb"\x08.\x12": "probably an ONNX model",
    rb'.{8}\{"': "probably a safetensors file",
}


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except Damaged as damage:
        raise UserError(f"{path} is cut short or damaged: {damage}. Export or copy it again.") from None


def _mapped(path: Path, identifier: bytes, suffix: str) -> memoryview:
    head = read_head(path, 64)
    if head[4:8] != identifier:
        if re.fullmatch(identifier[:2] + rb"\d\d", head[4:8]):
            raise UserError(
                f"{path} has the format {head[4:8].decode()}, and bitwatch reads {identifier.decode()}. "
                "Export it with another release of ExecuTorch, or update bitwatch."
            )
        kind = next((kind for start, kind in _OTHER_KINDS.items() if re.match(start, head, re.DOTALL)), None)
        why = f"it is {kind}" if kind else "it is cut short" if len(head) < 8 else "it does not start as one"
        raise UserError(f"{path} is not an ExecuTorch {suffix} file: {why}. Name the {suffix} file.")
    with path.open("rb") as file:
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def unknown_fields(decoded: Decoded, where: str, *more: bytes | memoryview) -> list[Opaque]:
    """`more` is whatever else such fields could refer to."""
    if not decoded.unknown:
        return []
    digest = " ".join([decoded.unknown_digest, *(Blob(memoryview(each), "").digest for each in more)])
    names = one_line(", ".join(sorted(decoded.unknown)), 200)
    return [Opaque(f"fields of a newer schema in {where} ({names})", digest)]


def longer_header(rest: memoryview, where: str) -> list[Opaque]:
    return [Opaque(f"fields of a newer schema in the header of {where}", Blob(rest, "").digest)] if any(rest) else []


@dataclass(frozen=True)
class Named:
    blob: Blob
    file: Path
    layout: Table | None = None


class Storage:
    """Remembers what was asked for, so that data which nothing known refers to can still be compared."""

    def __init__(self, path: Path, data_files: Sequence[Path]) -> None:
        self._path = path
        self.opaque: list[Opaque] = []
        self.missing: dict[str, Blob] = {}
        self.named: dict[str, Named] = {}
        self._claimed: set[int | str] = set()
        self._slices: dict[tuple[int, int, int], tuple[memoryview, Blob]] = {}
        data = _mapped(path, b"ET12", ".pte")
        with reading(path):
            self.root, self._segments = self._read_program(data)
            for entry in self.root["named_data"]:
                self._add(Named(Blob(self.segment(entry["segment"]), "named data", entry["key"]), path))
        for file in data_files:
            with reading(file):
                self._read_data_file(file)

    def segment(self, index: int) -> memoryview:
        self._claimed.add(index)
        segment: memoryview = item(self._segments, index, "segment")
        return segment

    def slice(self, whole: memoryview, start: int, size: int, stored: str) -> Blob:
        """One blob for the same bytes, so that they are counted and hashed once."""
        key = id(whole), start, size
        if key not in self._slices:  # `whole` is kept, or its id could pass to another
            self._slices[key] = whole, Blob(part(whole, start, size, "a constant"), stored)
        return self._slices[key][1]

    def by_key(self, key: str, least: int) -> Blob:
        self._claimed.add(key)
        if key not in self.named:
            return self.missing.setdefault(key, Blob(None, "missing", key))
        found = self.named[key]
        if found.blob.data is None or len(found.blob.data) < least:
            raise self.misfit(key, f"has fewer than the {least:,} bytes")
        return found.blob

    def misfit(self, key: str, how: str) -> UserError:
        return UserError(
            f'"{one_line(key, 80)}" in {self.named[key].file} {how} that {self._path} needs. '
            "One of them is damaged, or they are not from the same export."
        )

    def unclaimed(self, in_data_files: bool) -> list[Opaque]:
        """Several programs may share a .ptd, so its other entries count only where something unread may use them."""
        segments = [each for index, each in enumerate(self._segments) if index not in self._claimed and len(each)]
        return [
            *(Opaque("a segment that nothing known refers to", Blob(segment, "").digest) for segment in segments),
            *(
                Opaque(f'the named data "{one_line(key, 80)}"', f"{key} {entry.blob.digest}")
                for key, entry in sorted(self.named.items())
                if key not in self._claimed and (in_data_files or entry.file == self._path)
            ),
        ]

    def _read_program(self, data: memoryview) -> tuple[Table, list[memoryview]]:
        size, base, header = len(data), len(data), 0
        if bytes(data[8:12]) == b"eh00":
            header, size, base = struct.unpack("<IQQ", part(data, 12, 20, "its header"))
            self.opaque += longer_header(part(data, 8, header, "its header")[32:], "the program")
        self.decoded = decoded = decode(part(data, 0, size, "the program"), PROGRAM, 8 + header)
        if not decoded.root["plans"]:
            raise Damaged("it has no method")
        return decoded.root, _segments(data, base, decoded.root)

    def _read_data_file(self, file: Path) -> None:
        data = _mapped(file, b"FT01", ".ptd")
        magic, header, start, size, base = struct.unpack("<4sIQQQ", part(data, 8, 32, "its header"))
        if magic != b"FH01":
            raise Damaged("its header is not valid")
        decoded = decode(part(data, 0, start + size, "its index"), FLAT_TENSOR, 8 + header)
        self.opaque += longer_header(part(data, 8, header, "its header")[40:], "a .ptd")
        self.opaque += unknown_fields(decoded, "a .ptd")
        if version := decoded.root["version"]:
            self.opaque.append(Opaque("a .ptd of a newer version", str(version)))
        segments = _segments(data, base, decoded.root)
        for entry in decoded.root["named_data"]:
            blob = Blob(item(segments, entry["segment"], "segment"), file.name, entry["key"])
            self._add(Named(blob, file, entry["layout"]))

    def _add(self, entry: Named) -> None:
        earlier = self.named.setdefault(entry.blob.key, entry)
        if earlier is not entry and earlier.blob.digest != entry.blob.digest:
            raise UserError(
                f'"{one_line(entry.blob.key, 80)}" has one value in {earlier.file} and another in {entry.file}. '
                f"Name only the .ptd files that were exported with {self._path}."
            )


def _segments(data: memoryview, base: int, root: Table) -> list[memoryview]:
    return [
        part(data, base + each["offset"], each["size"], f"segment {index}") if each["size"] else data[:0]
        for index, each in enumerate(root["segments"])
    ]

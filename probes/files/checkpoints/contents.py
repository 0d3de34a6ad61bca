"""What a checkpoint's file holds, and its bytes or those of its zip members, mapped and not read into memory."""

import mmap
import shutil
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bitwatch.probes.numerics.formats import Array

NAMELESS = "tensor"
# A mapping holds a descriptor open, and an ONNX model can have thousands of small data files.
_MAPPED_ABOVE = 1 << 16
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_BEST_DEFLATE_RATIO = 1032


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


def bytes_of(path: Path) -> Array:
    with path.open("rb") as file:
        small = path.stat().st_size <= _MAPPED_ABOVE
        return np.frombuffer(file.read() if small else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)


class MappedZip:
    """Stored members are read where they lie. Compressed ones are unpacked into one temporary file."""

    def __init__(self, path: Path, scratch: Path) -> None:
        try:
            self.zip = zipfile.ZipFile(path)
        except zipfile.BadZipFile as error:
            raise ValueError(f"it is a zip archive that is cut short or damaged ({error})") from None
        with self.zip:
            data, members = bytes_of(path), self.zip.infolist()
            self._stored = {each: _in_place(data, each) for each in members if each.compress_type == zipfile.ZIP_STORED}
            self._unpacked = self._unpack([each for each in members if each not in self._stored], data.size, scratch)

    def __getitem__(self, member: zipfile.ZipInfo) -> Array:
        return self._stored[member] if member in self._stored else self._unpacked[member]

    def check(self, only: zipfile.ZipInfo | None = None) -> None:
        """Unpacking has checked the other members. torch can be told to write 0 in place of each checksum."""
        for member, data in self._stored.items():
            if only in (None, member) and member.CRC and zlib.crc32(data.data) != member.CRC:
                raise ValueError(f'it is damaged: its member "{member.filename}" fails its checksum')

    def _unpack(self, members: list[zipfile.ZipInfo], packed: int, scratch: Path) -> dict[zipfile.ZipInfo, Array]:
        if not members:
            return {}
        size = sum(member.file_size for member in members)
        if any(member.compress_type != zipfile.ZIP_DEFLATED for member in members):
            raise ValueError("it is damaged, or compressed by another method than deflate")
        if size > _BEST_DEFLATE_RATIO * packed:
            raise ValueError(f"it is damaged: {packed:,} bytes cannot unpack to {size:,}")
        if size > shutil.disk_usage(scratch).free // 2:
            raise ValueError(f"it unpacks to {size:,} bytes, over half of the free space in TMPDIR")
        spans = {}
        with tempfile.NamedTemporaryFile(dir=scratch) as file:
            for member in members:
                start = file.tell()
                with self.zip.open(member) as stream:
                    shutil.copyfileobj(stream, file)
                spans[member] = slice(start, file.tell())
                file.write(bytes(-file.tell() % 64))
            file.flush()
            data = bytes_of(Path(file.name))
        return {member: data[span] for member, span in spans.items()}


def _in_place(data: Array, member: zipfile.ZipInfo) -> Array:
    at = member.header_offset
    if 0 <= at <= data.size - _LOCAL_HEADER.size:
        signature, name_length, extra_length = _LOCAL_HEADER.unpack_from(data.data, at)
        at += _LOCAL_HEADER.size
        name = data[at : at + name_length].tobytes().decode("utf-8" if member.flag_bits & 0x800 else "cp437")
        start = at + name_length + extra_length
        whole = member.compress_size == member.file_size <= data.size - start
        if signature == b"PK\3\4" and name == member.orig_filename and whole:
            return data[start : start + member.file_size]
    raise ValueError(f'it is cut short or damaged at its member "{member.filename}"')

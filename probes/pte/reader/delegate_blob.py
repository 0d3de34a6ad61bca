"""The wrapping that Vulkan's and XNNPACK's blobs share: a header, a flatbuffer, and then the constants."""

import struct
from collections.abc import Mapping, Sequence

from bitwatch.probes.pte.reader.flatbuffer import Damaged, Schema, Table, decode, part
from bitwatch.probes.pte.reader.program import Blob, Op, Opaque, Value
from bitwatch.probes.pte.reader.storage import Storage, longer_header, unknown_fields
from bitwatch.probes.pte.reader.values import numbering

_HEADER = struct.Struct("<8xHIIIQ")


class DelegateBlob:
    def __init__(self, data: memoryview, magic: bytes, schema: Schema, backend: str, storage: Storage) -> None:
        self._storage, self._backend = storage, backend
        graph, self._constants, rest = data, data[:0], data[:0]
        if data[4:8] == magic:  # early releases wrote the bare flatbuffer
            length, start, size, constants_start, constants_size = _HEADER.unpack(part(data, 0, _HEADER.size, backend))
            graph, rest = part(data, start, size, f"{backend}'s graph"), data[_HEADER.size : length]
            self._constants = part(data, constants_start, constants_size, f"{backend}'s constants")
        self._decoded, self._header_rest = decode(graph, schema), rest
        self.graph = self._decoded.root

    def constant(self, entry: Table, least: int | None) -> Blob:
        if entry["size"] < (least or 0):
            raise Damaged(f"a constant of {self._backend} has {entry['size']:,} bytes, and its shape needs {least:,}")
        if entry["key"]:
            return self._storage.by_key(entry["key"], entry["size"])
        return self._storage.slice(self._constants, entry["offset"], entry["size"], "delegate")

    def opaque(self, values: Mapping[int, Value], ops: Sequence[Op]) -> list[Opaque]:
        found = longer_header(self._header_rest, self._backend)
        if self._decoded.unknown:
            found += unknown_fields(self._decoded, self._backend, self._constants, numbering(values, ops))
        return found

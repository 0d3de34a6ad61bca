"""Telling what kind of checkpoint a file is, by its content, and reading it."""

import json
from enum import Enum, auto
from pathlib import Path

from bitwatch.probes.errors import UserError
from bitwatch.probes.files import npy
from bitwatch.probes.files.checkpoints import torch_file
from bitwatch.probes.files.checkpoints.contents import NAMELESS, Contents, MappedZip, StoredTensor
from bitwatch.probes.files.local import read_head
from bitwatch.probes.files.tensors import index_safetensors

MAX_INDEX_BYTES = 64 << 20


class Kind(Enum):
    SAFETENSORS = auto()
    ZIP = auto()
    PICKLE = auto()
    NPY = auto()
    ONNX = auto()
    INDEX = auto()


_OTHER_KINDS = {
    b"GGUF": "a GGUF file",
    b"\x89HDF": "an HDF5 file",
    b"\x1f\x8b": "compressed with gzip",
    b"<": "a web page or XML, perhaps from a failed download",
}


def kind_of(path: Path, shown: str) -> Kind:
    head = read_head(path, 64)
    text = head.translate(None, b"\0\xef\xbb\xbf\xfe\xff").lstrip()  # in any Unicode encoding
    signs = {
        Kind.SAFETENSORS: head[4:9] == b"\0\0\0\0{",  # first, since its length may look like any signature
        Kind.ZIP: head.startswith((b"PK\3\4", b"PK\5\6")),
        Kind.NPY: head.startswith(npy.MAGIC),
        Kind.PICKLE: head[:2] in (b"\x80\2", b"\x80\3", b"\x80\4", b"\x80\5"),
        Kind.ONNX: head[0] == 8 and head[2:3] in b"\x12\x1a\x22\x28\x32\x3a\x42",
        Kind.INDEX: text.startswith(b"{"),
    }
    if kind := next((kind for kind, fits in signs.items() if fits), None):
        return kind
    known = (name for start, name in _OTHER_KINDS.items() if head.lstrip().startswith(start))
    raise UserError(
        f"{shown} is {next(known, 'damaged, or not a checkpoint')}. "
        "The kinds that can be read are safetensors, PyTorch, ONNX, .npz, .npy and an index of shards."
    )


def read_index(path: Path) -> dict[str, str]:
    """The shard of each tensor."""
    if path.stat().st_size > MAX_INDEX_BYTES:
        raise ValueError(f"it is over the limit of {MAX_INDEX_BYTES >> 20} MiB for an index of shards")
    try:
        shards = json.loads(path.read_bytes()).get("weight_map")
    except (ValueError, AttributeError, RecursionError) as error:
        raise ValueError(f"it is cut short or is not JSON ({error})") from None
    if not isinstance(shards, dict) or not all(isinstance(shard, str) for shard in shards.values()):
        raise ValueError('it is JSON, but no index of shards, whose "weight_map" names a file for each tensor')
    return shards


def read_safetensors(path: Path) -> Contents:
    loaders, metadata = index_safetensors(path)
    contents = Contents(StoredTensor(name, load(), memory=object()) for name, load in loaders.items())
    # safetensors.torch.save_model stores tied weights once, and notes each name that it left out.
    for name, kept in sorted(metadata.items()):
        if kept in loaders and name not in loaders and name != "format":
            contents.add(StoredTensor(name, contents.tensors[kept].array, contents.tensors[kept].memory))
    return contents


def read_npy(path: Path) -> Contents:
    return Contents([StoredTensor(NAMELESS, npy.read_npy(path, None))])


def read_archive(archive: MappedZip) -> Contents:
    if pickle := torch_file.pickle_in(archive):
        return torch_file.read_zipped(archive, pickle)
    members = npy.arrays_of(archive.zip).items()
    return Contents(StoredTensor(name, npy.array_in(archive[member], None)) for name, member in members)

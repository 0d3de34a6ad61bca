"""Which files of a folder are its checkpoint."""

import re
from collections.abc import Collection

from bitwatch.probes.errors import UserError, listing

_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".npz", ".onnx", ".index.json")
# In the order in which transformers looks for them.
_USUAL = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_SHARD = re.compile(r"(.*)-\d+-of-(\d+)(\.\w+)")


def choose(names: Collection[str], shown: str) -> tuple[list[str], list[str]]:
    """The files to read, and the other checkpoints that are there."""
    found = sorted(name for name in names if name.lower().endswith(_SUFFIXES) and not name.startswith("."))
    shards = {name: match for name in found if (match := _SHARD.fullmatch(name))}
    whole = [name for name in found if name not in shards]
    indexes = [name for name in whole if name.endswith(".index.json")]
    if usual := [name for name in _USUAL if name in whole]:
        return usual[:1], [name for name in whole if name != usual[0]]
    if len(indexes) == 1:
        return indexes, [name for name in whole if name != indexes[0]]
    if len(whole) == 1 and not shards:
        return whole, []
    if len(sets := {match.groups() for match in shards.values()}) == 1 and not whole:
        [(_, count, _)] = sets
        if len(shards) != int(count):
            raise UserError(f"{shown} has {len(shards)} of {int(count)} shards: {listing(shards)}. Copy it again.")
        return list(shards), []
    what = f"several checkpoints: {listing(found)}" if found else f"no file that ends in {listing(_SUFFIXES)}"
    raise UserError(f"{shown} holds {what}. Name the file itself.")

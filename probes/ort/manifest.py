"""manifest.json, which lists the parts of a model that is split over several ONNX files."""

import json
from dataclasses import dataclass, fields
from pathlib import Path, PurePosixPath

from bitwatch.probes.errors import UserError
from bitwatch.probes.files.local import read_text

MANIFEST = "manifest.json"


@dataclass(frozen=True)
class Hints:
    """What a manifest may say of a part, to help in generating its inputs."""

    hidden_size: int | None = None
    num_kv_heads: int | None = None
    head_dim: int | None = None
    vocab_size: int | None = None
    num_codebooks: int | None = None
    sample_rate: int | None = None


@dataclass(frozen=True)
class Part:
    filename: str
    hints: Hints


def read_manifest(path: Path, shown: str) -> dict[str, Part]:
    def without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
        # JSON keeps the last of two equal keys, and the part that it drops would never be checked.
        table = dict(pairs)
        if repeated := next((key for key, value in pairs if table[key] is not value and table[key] != value), None):
            raise UserError(f'{shown}: the key "{repeated}" is there twice. Remove or rename one.')
        return table

    try:
        manifest = json.loads(read_text(path), object_pairs_hook=without_repeats)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{shown} is not valid JSON: {error}. Correct it there.") from None
    entries = manifest.get("sub_models") if isinstance(manifest, dict) else None
    if not isinstance(entries, dict) or not entries:
        raise UserError(f'{shown} lists no parts. It needs "sub_models": {{"NAME": {{"filename": "FILE.onnx"}}}}.')
    return {name: _part(entry, f'{shown}, part "{name}"') for name, entry in entries.items()}


def _part(entry: object, place: str) -> Part:
    if not isinstance(entry, dict) or not isinstance(entry.get("filename"), str) or not entry["filename"]:
        raise UserError(f'{place}: "filename" is missing or is not text. Name the part\'s ONNX file.')
    hints = {}
    for key in (field.name for field in fields(Hints) if entry.get(field.name) is not None):
        text = str(entry[key]).removesuffix(".0")
        if not text.isdecimal() or not int(text):
            raise UserError(f'{place}: "{key}" must be a whole number above 0. Correct or remove it.')
        hints[key] = int(text)
    return Part(str(PurePosixPath(entry["filename"].replace("\\", "/"))), Hints(**hints))

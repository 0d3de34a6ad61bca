"""Turning a probe's model, one file or several parts, into checked files that every release will load."""

import hashlib
import json
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from pathlib import Path, PurePosixPath

from bitwatch.probes.errors import UserError, listing
from bitwatch.probes.family import Context
from bitwatch.probes.files.local import link_or_copy, read_head, read_text
from bitwatch.probes.files.location import Location
from bitwatch.probes.ort.graph import Graph, read_graph
from bitwatch.probes.ort.ort_format import ORT_SUFFIX, is_ort_format, read_ort_format

MANIFEST = "manifest.json"
USUAL_FOLDER = "onnx"  # where a repository on the hub keeps its exports, below its tokenizer
WHOLE = ""  # the name of the only part of a model that is one file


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
    for key in (hint.name for hint in fields(Hints) if entry.get(hint.name) is not None):
        text = str(entry[key]).removesuffix(".0")
        if not text.isdecimal() or not int(text):
            raise UserError(f'{place}: "{key}" must be a whole number above 0. Correct or remove it.')
        hints[key] = int(text)
    return Part(str(PurePosixPath(entry["filename"].replace("\\", "/"))), Hints(**hints))


@dataclass(frozen=True)
class Source:
    """Where one ONNX file is."""

    location: Location
    hints: Hints = field(default=Hints())


@dataclass(frozen=True)
class Model:
    path: Path
    graph: Graph
    sha256: str
    """Of the file, followed by its external data files in name order."""
    hints: Hints
    ort_file: Path | None = None
    """For a model in ORT format. `path` is then the same graph as an ONNX file."""

    @property
    def shipped(self) -> Path:
        return self.ort_file or self.path

    @property
    def size(self) -> int:
        """In bytes, with its external data."""
        return self.path.stat().st_size + sum(self.graph.external_sizes.values())


def list_parts(location: Location, context: Context) -> dict[str, Source]:
    if location.address.lower().endswith((".onnx", ORT_SUFFIX)) and not Path(location.address).is_dir():
        return {WHOLE: Source(location)}
    if location.address.endswith("/" + MANIFEST):
        location = location.parent
    elif location.on_hub:
        return _parts_on_hub(location, context)
    if not location.on_hub:
        path = location.fetch(context)
        location = Location(str(path))
        if not path.is_dir():
            return {WHOLE: Source(location)}
        if not (path / MANIFEST).exists():
            return {part: Source(location / name) for part, name in models_in(path).items()}
    return _parts_by_manifest(location, (location / MANIFEST).fetch(context))


def _parts_by_manifest(folder: Location, manifest: Path) -> dict[str, Source]:
    parts = read_manifest(manifest, (folder / MANIFEST).address)
    return {name: Source(folder / part.filename, part.hints) for name, part in parts.items()}


def _parts_on_hub(location: Location, context: Context) -> dict[str, Source]:
    try:
        paths = location.list_hub(context)
    except UserError as unlisted:  # a mirror may serve files, and list none
        try:
            manifest = (location / MANIFEST).fetch(context)
        except UserError:
            raise unlisted from None
        return _parts_by_manifest(location, manifest)
    if paths is None:
        return {WHOLE: Source(location)}
    if MANIFEST in paths:
        return _parts_by_manifest(location, (location / MANIFEST).fetch(context))
    return {part: Source(location / name) for part, name in _models_among(paths, location.address).items()}


def models_in(folder: Path) -> dict[str, str]:
    """The files of a folder that has no manifest, by part: as optimum exports a model, or as MLflow logs one."""
    files = [*folder.glob("*"), *(folder / USUAL_FOLDER).glob("*")]
    return _models_among([file.relative_to(folder).as_posix() for file in files], str(folder))


def _models_among(paths: Iterable[str], shown: str) -> dict[str, str]:
    visible = [path for path in sorted(map(Path, paths)) if path.name[0] != "."]
    # A converter leaves its .ort files beside the .onnx files that they came from.
    onnx_files, ort_files = (
        [path for path in visible if path.suffix.lower() == each] for each in (".onnx", ORT_SUFFIX)
    )
    models = onnx_files or ort_files
    for folder in (Path(), Path(USUAL_FOLDER)):
        if files := [model for model in models if model.parent == folder]:
            parts = by_stem(Path(shown, file) for file in files)
            return {WHOLE if len(files) == 1 else stem: str(folder / file.name) for stem, file in parts.items()}
    below = f" There are some in {listing(dict.fromkeys(model.parent for model in models), 6)}." if models else ""
    raise UserError(
        f"{shown} has no {MANIFEST} and no .onnx file. Name an ONNX file, or the folder that holds it.{below}"
    )


def by_stem(files: Iterable[Path]) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for file in files:
        if (other := found.setdefault(file.stem, file)) != file:
            raise UserError(f'{other} and {file.name} are both named after the part "{file.stem}". Keep one of them.')
    return found


def open_model(source: Source, context: Context) -> Model:
    shown, path = source.location.address, source.location.fetch(context)
    graph = read_graph(path, shown)
    data_files = {}
    for name, size in sorted(graph.external_sizes.items()):
        try:
            data_files[name] = (source.location.parent / name).fetch(context)
            read_head(data_files[name], 64)
        except UserError as error:
            raise UserError(f"{shown} keeps its weights in external data, and {error}") from None
        if (found := data_files[name].stat().st_size) < size:
            raise UserError(
                f"{shown}: its external data {name} is cut short, at {found:,} of {size:,} bytes. Copy it again."
            )
    digest = hashlib.sha256()
    for file in (path, *data_files.values()):
        with file.open("rb") as stream:
            hashlib.file_digest(stream, lambda: digest)
    if is_ort_format(path):
        # ONNX Runtime may go by a file's suffix, and the hub's cache has none.
        folder = Path(tempfile.mkdtemp(dir=context.scratch))
        twin, ort_file = folder / f"{path.stem}.onnx", folder / f"{path.stem}{ORT_SUFFIX}"
        twin.write_bytes(read_ort_format(path, shown).SerializeToString())
        link_or_copy(path, ort_file)
        return Model(twin, graph, digest.hexdigest(), source.hints, ort_file)
    return Model(_gathered(path, data_files, context.scratch), graph, digest.hexdigest(), source.hints)


def _gathered(path: Path, data_files: dict[str, Path], scratch: Path) -> Path:
    """The model with its data really beside it. Newer releases refuse the links that the hub's cache is made of."""
    folder = path.parent.resolve()
    files = {path.name: path, **data_files}
    if not data_files or all(file.resolve() == folder / name for name, file in files.items()):
        return path
    folder = Path(tempfile.mkdtemp(dir=scratch))
    for name, file in files.items():
        link_or_copy(file, folder / name)
    return folder / path.name

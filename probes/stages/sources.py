"""What a side's text names on this machine: code to run, or dumps to read."""

import ast
import os
import re
import unicodedata
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from bitwatch.probes.errors import UserError, listing
from bitwatch.probes.family import Context, Job
from bitwatch.probes.files.local import read_head, sha256_of
from bitwatch.probes.files.location import Location
from bitwatch.probes.files.ordering import natural_key
from bitwatch.probes.files.tensors import SUFFIXES, TensorFile
from bitwatch.probes.numerics.formats import Array
from bitwatch.probes.stages.spec import Side, StagesSpec

MOST_STAGES = 20_000
TENSORBIN = ".tensorbin"
TORCH_SUFFIXES = (".pt", ".pth")
_MOST_CODE_BYTES = 1 << 24
_IN_MODULE = re.compile(r"(?P<module>[^\W\d][\w.]*):(?P<name>[\w.]+)")


@dataclass(frozen=True)
class Code:
    file: Path | None
    module: str | None
    name: str | None
    """None for a file that torch saved."""
    imports: frozenset[str] = frozenset()
    """What the file imports at its top."""

    @property
    def sha256(self) -> str | None:
        return sha256_of(self.file) if self.file else None


@dataclass(frozen=True)
class Dumps:
    path: Path
    tensors: dict[str, Path | Callable[[], Array]]
    """In stage order. A path is a .tensorbin, which only ttnn can read."""
    passed_over: list[str]


def find_source(side: Side, job: Job[StagesSpec], context: Context) -> Code | Dumps:
    location = Location.in_job(job, side.source)
    path = location.fetch(context)
    if side.function or (path.suffix.lower() == ".py" and not path.is_dir()):
        return _code_in(path, side.function)
    if path.is_dir():
        return _folder_of_dumps(path)
    if not path.exists() and (found := _IN_MODULE.fullmatch(side.source)):
        return Code(None, found["module"], found["name"])
    if not path.exists():
        raise UserError(f"{path}: no such file or folder. A side is FILE.py:FUNCTION, or a folder of dumps.")
    if path.suffix.lower() in TORCH_SUFFIXES:
        read_head(path, 64)
        if not location.is_local:
            raise UserError(f"{side.source} is a pickle, which runs code when loaded. Download it, and name the file.")
        return Code(path, None, None, frozenset({"torch"}))
    return Dumps(path, _tensors_in(path, path.stem, alone=True), [])


def _code_in(path: Path, function: str | None) -> Code:
    if len(text := read_head(path, _MOST_CODE_BYTES + 1)) > _MOST_CODE_BYTES:
        raise UserError(f"{path} is over the limit of {_MOST_CODE_BYTES >> 20} MiB for code. Check the path.")
    try:
        with warnings.catch_warnings(action="ignore"):
            body = ast.parse(text).body
    except (SyntaxError, ValueError, RecursionError):  # the side's own Python, which may be newer, has the last word
        body = []
    if function is None:
        names = [each.name for each in body if isinstance(each, ast.FunctionDef | ast.ClassDef)]
        public = [name for name in names if not name.startswith("_")]
        if "stages" not in public and len(public) != 1:
            raise UserError(f"{path}: name the function too, as in {path.name}:NAME. It defines: {listing(public)}.")
        function = "stages" if "stages" in public else public[0]
    imports = [alias.name for each in body if isinstance(each, ast.Import) for alias in each.names]
    imports += [each.module for each in body if isinstance(each, ast.ImportFrom) and each.module and not each.level]
    return Code(path, None, function, frozenset(name.partition(".")[0] for name in imports))


def files_in(folder: Path) -> list[Path]:
    def fail(error: OSError) -> None:
        raise UserError(f"{error.filename} cannot be read: {error.strerror}. Check its permissions.")

    files: list[Path] = []
    for parent, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        here = Path(parent)
        above = {each.resolve() for each in (here, *here.parents)}  # a link to one of these would never end
        folders[:] = [name for name in folders if not _is_litter(name) and (here / name).resolve() not in above]
        files += [here / name for name in names if not _is_litter(name)]
        if len(files) > MOST_STAGES:
            raise UserError(f"{folder} holds over {MOST_STAGES:,} files. Name a folder with only one side's dumps.")
    return files


def _is_litter(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "Thumbs.db")


def _folder_of_dumps(folder: Path) -> Dumps:
    tensors: dict[str, Path | Callable[[], Array]] = {}
    passed_over = []
    # macOS stores accents decomposed.
    stems = {
        file: unicodedata.normalize("NFC", str(file.relative_to(folder).with_suffix(""))) for file in files_in(folder)
    }
    for file in sorted(stems, key=lambda file: natural_key(stems[file])):
        if file.suffix.lower() not in (*SUFFIXES, TENSORBIN):
            passed_over.append(str(file.relative_to(folder)))
            continue
        for name, tensor in _tensors_in(file, stems[file], alone=False).items():
            if name in tensors:
                raise UserError(f'{folder} has two dumps of the stage "{name}", such as {file.name}. Remove one.')
            tensors[name] = tensor
    if not tensors:
        raise UserError(f"{folder} holds no dumps. Save each stage there as NAME.npy or NAME{TENSORBIN}.")
    return Dumps(folder, tensors, passed_over)


def _tensors_in(file: Path, stem: str, alone: bool) -> dict[str, Path | Callable[[], Array]]:
    if file.suffix.lower() == TENSORBIN:
        read_head(file, 64)
        return {stem: file}
    opened = TensorFile(file)
    if opened.single or (len(opened) == 1 and not alone):
        return {stem: partial(read_tensor, file, None)}
    # An .npz keeps the order in which it was written, and a .safetensors does not.
    names = sorted(opened, key=natural_key) if file.suffix.lower() == ".safetensors" else list(opened)
    if alone:
        return {name: partial(opened.__getitem__, name) for name in names}
    return {f"{stem}.{name}": partial(read_tensor, file, name) for name in names}


def read_tensor(file: Path, name: str | None) -> Array:
    """Opens the file anew: thousands cannot all stay open, and a mapping that stays keeps its pages."""
    opened = TensorFile(file)
    return opened[next(iter(opened)) if name is None else name]

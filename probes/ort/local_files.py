"""The files on this machine that an `ort` probe reads."""

from pathlib import Path

from bitwatch.probes.files.location import local_path
from bitwatch.probes.files.tensors import SUFFIXES
from bitwatch.probes.ort.graph import read_graph
from bitwatch.probes.ort.manifest import MANIFEST, read_manifest
from bitwatch.probes.ort.model import models_in
from bitwatch.probes.ort.spec import OrtSpec


def local_files(spec: OrtSpec, folder: Path) -> dict[str, list[Path]]:
    models = [spec.model, *(side.model for side in (spec.baseline, *spec.candidates) if side.model)]
    files = {written: _model_files(path) for written in models if (path := local_path(written, folder))}
    if spec.inputs and (path := local_path(spec.inputs, folder)):
        in_folder = [file for file in sorted(path.glob("*")) if file.suffix.lower() in SUFFIXES]
        files[spec.inputs] = in_folder if path.is_dir() else [path]
    return files


def _model_files(path: Path) -> list[Path]:
    manifest = path if path.name == MANIFEST else path / MANIFEST
    if manifest.is_file():
        parts = read_manifest(manifest, str(manifest)).values()
        return [manifest, *(file for part in parts for file in _with_its_data(manifest.parent / part.filename))]
    models = [path / name for name in models_in(path).values()] if path.is_dir() else [path]
    return [file for model in models for file in _with_its_data(model)]


def _with_its_data(model: Path) -> list[Path]:
    return [model, *(model.parent / name for name in read_graph(model, str(model)).external_sizes)]

"""The side `outputs=PATH`: what something else once made of the same inputs."""

import re
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath

import numpy as np
import onnx

from bitwatch.probes.cases.stored import Spool, StoredTensors, store
from bitwatch.probes.errors import Failure, UserError, listing, one_line, suggestion
from bitwatch.probes.files.ordering import natural_key
from bitwatch.probes.files.tensors import SUFFIXES, TensorFile
from bitwatch.probes.numerics.formats import FORMATS, Array, converted, type_name
from bitwatch.probes.numerics.verdict import Verdict
from bitwatch.probes.ort.graph import Graph
from bitwatch.probes.ort.model import WHOLE
from bitwatch.probes.ort.other_sides.base import GivenRun, OtherSide, is_cache_output
from bitwatch.probes.ort.session import Setup
from bitwatch.probes.ort.side_run import SideRun
from bitwatch.probes.result import Finding

_ONNX_TEST_FILE = re.compile(r"(input|output)_(\d+)\.pb")  # as in the test_data_set_N folders of ONNX's model zoo
_ITEM = re.compile(r"(\[(\d+|length)\]|\.keys|\.values)+$")  # of a sequence or a map
_ROLE_WORD = re.compile(r"(in|out)(puts?)?|expected|results?")
_REMEDY = "Name the inputs that they were made from, or save the outputs again."


class StoredOutputs(OtherSide):
    def __init__(self, path: Path, part: str, setup: Setup, names: Sequence[str | None], scratch: Path) -> None:
        """`names` are those of the setup's cases."""
        self._path = path if part == WHOLE else _file_of_part(path, part)
        self._folder = Path(tempfile.mkdtemp(dir=scratch))
        self._places, by_order = _places_for(self._path, names)
        self._findings = []
        if by_order:
            message = f"The files of {self._path} are not named after the cases, so they were paired in order."
            self._findings.append(Finding(kind="outputs", message=message))
        self._outcomes = Spool[StoredTensors | Failure](self._folder)
        for place, inputs in zip(self._places, setup.cases, strict=True):
            arrays = _outputs_at(place, setup.model.graph, inputs)
            self._outcomes.append(StoredTensors({name: store(each, self._folder) for name, each in arrays.items()}))

    def run(self, setup: Setup, scratch: Path) -> SideRun:
        run = GivenRun(setup, self._folder, self._outcomes)
        run.facts = {"outputs_sha256": run.fingerprint or ""}
        return run

    def examine(self, setup: Setup, scratch: Path) -> str:
        return f"{self._path} holds the model's outputs for each case ({len(self._places):,})."

    def review(self, verdict: Verdict, own: SideRun, other: SideRun) -> None:
        """A shape is the stored outputs' mistake where the model declares one. Elsewhere it may be the runtime's."""
        verdict.findings += self._findings
        if not any(each.shape != each.candidate_shape for each in verdict.comparisons):
            return
        model, is_reshaped = own.setup.model, False
        declared = _declared_shapes(model.path)
        for place, inputs, stored, given in zip(
            self._places, own.setup.cases, own.outcomes, other.outcomes, strict=True
        ):
            if isinstance(stored, Failure) or isinstance(given, Failure):
                continue
            for name in (name for name in stored if name in given):
                saved, made = stored.files[name].shape, given.files[name].shape
                is_reshaped |= saved != made
                expected = _expected_shape(declared.get(name), model.graph, inputs)
                if _has_shape(made, expected) and not _has_shape(saved, expected):
                    raise UserError(
                        f'{place}: "{name}" has the shape {list(saved)}, and for these inputs the model gives '
                        f"{list(made)}. So they are the outputs of other inputs, or of another model. {_REMEDY}"
                    )
        if is_reshaped:
            message = f"An output's shape differs, so {self._path} may hold the outputs of other inputs. {_REMEDY}"
            verdict.findings.append(Finding(kind="outputs", message=message))


def stored_files(path: Path) -> list[Path]:
    """Those that a worker needs."""
    return [file for entry in _entries(path) for file in _files_of_case(entry)] if path.is_dir() else [path]


def _listed(folder: Path) -> list[Path]:
    visible = (each for each in folder.glob("[!.]*") if each.name != "__MACOSX")
    return sorted(visible, key=lambda each: natural_key(each.name))


def _files_of_case(place: Path) -> list[Path]:
    if not place.is_dir():
        return [place]
    return [each for each in _listed(place) if each.suffix.lower() in SUFFIXES and not each.is_dir()]


def _entries(folder: Path) -> list[Path]:
    return [each for each in _listed(folder) if (_files_of_case(each) if each.is_dir() else _is_tensor_file(each.name))]


def _is_tensor_file(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def _stem(name: str) -> str:
    return PurePosixPath(name).stem if _is_tensor_file(name) else name


def _file_of_part(folder: Path, part: str) -> Path:
    found = [each for each in _entries(folder) if _stem(each.name) == part]
    if len(found) != 1:
        raise UserError(f"for a model with parts, outputs= is a folder with one {part}.npz, which {folder} is not.")
    return found[0]


def _places_for(path: Path, names: Sequence[str | None]) -> tuple[list[Path], bool]:
    """The file or folder of each case, and whether only their order paired them."""
    entries = _entries(path) if path.is_dir() else [path]
    if not entries:
        raise UserError(f"{path} holds no outputs. Save them there as tensor files ({', '.join(SUFFIXES)}).")
    are_files = not any(each.is_dir() for each in entries)
    if are_files and (len(names) == 1 or all(_ONNX_TEST_FILE.fullmatch(each.name) for each in entries)):
        entries = [path]
    if len(entries) != len(names):
        raise UserError(
            f"{path} holds outputs for {_cases(len(entries))}, and the inputs have {_cases(len(names))}. "
            f"Stored outputs are a folder with a file for each case. {_REMEDY}"
        )
    if len(names) == 1:
        return entries, False
    # "a.npz" and "a_out.npy" belong together, and so do "input_3" and "output_3".
    saved, wanted = [_key(each.name) for each in entries], [_key(str(name).rpartition(", ")[2]) for name in names]
    if max(Counter(wanted).values()) > 1 or not set(saved) & set(wanted):
        return entries, True
    by_key = dict(zip(saved, entries, strict=True))
    if lacking := [name for name, key in zip(names, wanted, strict=True) if key not in by_key]:
        raise UserError(
            f"{path} has files named after some of the cases, and none for {listing(lacking, 4)}. So they are the "
            f"outputs of other inputs. {_REMEDY}"
        )
    return [by_key[key] for key in wanted], False


def _cases(count: int) -> str:
    return f"{count:,} case{'s' if count != 1 else ''}"


def _key(name: str) -> tuple[str, ...]:
    words = re.findall(r"\d+|[^\W\d_]+", _stem(name).lower())
    return tuple(word.lstrip("0") if word.isdecimal() else word for word in words if not _ROLE_WORD.fullmatch(word))


def _outputs_at(place: Path, graph: Graph, inputs: StoredTensors) -> dict[str, Array]:
    """Under the model's names. Any inputs that were saved with them are checked against those that are fed."""
    named, unnamed = dict[str, Array](), list[Array]()
    fed = [name for name, port in graph.inputs.items() if not port.optional]
    for file in _files_of_case(place):
        tensors, numbered = TensorFile(file), _ONNX_TEST_FILE.fullmatch(file.name)
        for name, array in tensors.items():
            # Such a file with no name of its own gets the file's, and a model's output_1 may be its first.
            if numbered and numbered[1] == "input":
                by_place = fed[int(numbered[2])] if int(numbered[2]) < len(fed) else name
                _check_input(file, name if name in fed and name != file.stem else by_place, array, inputs)
            elif numbered and name == file.stem:
                unnamed.append(array)
            elif _output_of(name, graph):
                if named.setdefault(name, array) is not array:
                    raise UserError(f'{place} has "{name}" twice, so it holds several cases, for one input. {_REMEDY}')
            elif _ITEM.sub("", name) in graph.inputs or name in graph.inputs:
                _check_input(file, name, array, inputs)
            elif tensors.single and len(fed) == 1 and name.lower() in ("input", "inputs"):
                _check_input(file, fed[0], array, inputs)
            elif tensors.single or re.fullmatch(r"arr_\d+", name):
                unnamed.append(array)
            else:
                raise UserError(
                    f'{file}: the model has no output "{one_line(name, 80)}". {suggestion(name, graph.outputs)} '
                    "Save each output under its name, or all of them in order with no names."
                )
    have = {_output_of(name, graph) for name in named}
    lacking = [name for name in graph.outputs if name not in have]
    if len(unnamed) != len(lacking) and not any(map(is_cache_output, named)):
        lacking = [name for name in lacking if not is_cache_output(name)]
    if unnamed and len(unnamed) != len(lacking):
        raise UserError(
            f"{place} holds {len(named) + len(unnamed)} tensors for one case, and the model's outputs are "
            f"{listing(graph.outputs, 6)}. Save each output under its name. {_REMEDY}"
        )
    if not unnamed and (lacking or not named):
        raise UserError(f"{place} lacks {listing(lacking or graph.outputs, 6)}. Save every output under its name.")
    found = dict(_with_lengths(named | dict(zip(lacking, unnamed, strict=True)), graph))
    position = {name: number for number, name in enumerate(graph.outputs)}
    return dict(sorted(found.items(), key=lambda item: position[_output_of(item[0], graph) or ""]))


def _output_of(name: str, graph: Graph) -> str | None:
    return next((each for each in (name, _ITEM.sub("", name)) if each in graph.outputs), None)


def _with_lengths(tensors: Mapping[str, Array], graph: Graph) -> Iterator[tuple[str, Array]]:
    """ONNX Runtime's side gives a sequence's length beside its items, which nobody would think to save."""
    for output in graph.outputs:
        count = 0
        while any(f"{output}[{count}]{item}" in tensors for item in ("", ".keys")):
            count += 1
        if count:
            yield f"{output}[length]", np.array(count, np.int64)
    yield from tensors.items()


def _check_input(file: Path, name: str, saved: Array, inputs: StoredTensors) -> None:
    if name not in inputs or inputs.files[name].dtype in ("sequence", "map"):
        return
    fed = inputs[name]
    if type_name(fed) not in FORMATS:
        is_same = np.array_equal(saved.astype(str), fed.astype(str))
    else:
        cast = converted(saved, type_name(fed))
        is_same = cast is not None and cast.shape == fed.shape and cast.tobytes() == fed.tobytes()
    if not is_same:
        raise UserError(
            f'{file} holds the input "{name}" too, and it differs from the one that is fed. So these are the outputs '
            f"of other inputs. {_REMEDY}"
        )


def _declared_shapes(model: Path) -> dict[str, list[int | str]]:
    outputs = onnx.load_model(model, format="protobuf", load_external_data=False).graph.output
    return {
        each.name: [dim.dim_value if dim.HasField("dim_value") else dim.dim_param for dim in shape.dim]
        for each in outputs
        if each.type.tensor_type.HasField("shape") and (shape := each.type.tensor_type.shape) is not None
    }


def _expected_shape(declared: list[int | str] | None, graph: Graph, inputs: StoredTensors) -> list[int | None] | None:
    """None for a size that the inputs' shapes do not settle."""
    sizes = {
        dim: size
        for name, stored in inputs.files.items()
        if name in graph.inputs
        for dim, size in zip(graph.inputs[name].shape or (), stored.shape, strict=False)
    }
    return None if declared is None else [dim if isinstance(dim, int) else sizes.get(dim) for dim in declared]


def _has_shape(shape: Sequence[int], expected: Sequence[int | None] | None) -> bool:
    if expected is None:
        return True
    return len(shape) == len(expected) and all(want in (None, size) for size, want in zip(shape, expected, strict=True))

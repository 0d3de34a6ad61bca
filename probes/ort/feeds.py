"""The inputs of a cell: read or generated once, then written for each side with the same values."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from bitwatch.probes.cases.stored import StoredTensors, store
from bitwatch.probes.errors import UserError, listing, suggestion
from bitwatch.probes.files.tensors import TensorFile
from bitwatch.probes.numerics.formats import FORMATS, Array, converted, type_name
from bitwatch.probes.ort.dimensions import choose_layouts, fits
from bitwatch.probes.ort.generate import generate
from bitwatch.probes.ort.graph import Graph, Port
from bitwatch.probes.ort.model import Model
from bitwatch.probes.ort.roles import Role, role_of
from bitwatch.probes.ort.spec import OrtSpec
from bitwatch.probes.result import Finding

_FEEDABLE = {name for name, number in FORMATS.items() if number.bits >= 8} | {"string"}


@dataclass(frozen=True)
class FeedFiles:
    """One side's inputs on disk. The index lists, for each feed, each input's name, type and file."""

    index: Path
    sha256: str

    def read(self) -> list[StoredTensors]:
        return [StoredTensors.listed(entries, self.index.parent) for entries in json.loads(self.index.read_text())]


@dataclass(frozen=True)
class Feeds:
    """One or more sets of inputs. A model with a KV cache gets two, each with a name."""

    names: list[str | None]
    shapes: list[dict[str, list[int]]]
    baseline: FeedFiles
    candidate: FeedFiles
    findings: list[Finding]


def prepare_feeds(baseline: Model, candidate: Model, file: Path | None, spec: OrtSpec, scratch: Path) -> Feeds:
    graphs = baseline.graph, candidate.graph
    ports, findings = _shared_ports(*graphs)
    feeds: dict[str | None, dict[str, Array]]
    if file:
        feeds = {None: _read(file, ports, findings)}
    else:
        needed = [port for port in ports.values() if not port.optional]
        caches = [port.name for port in needed if role_of(port) is Role.CACHE]
        if any(name not in graph.inputs for name in caches for graph in graphs):
            # A filled cache would give one side a history that the other never sees.
            spec = spec.model_copy(update={"kv_cache": "empty"})
            findings.append(Finding(kind="inputs", message="Only one side takes a KV cache, so it was fed empty."))
        elif caches and spec.kv_cache == "both" and _one_side_branches(needed, graphs):
            # With an empty cache, a merged decoder takes the branch that the other side does not have.
            spec = spec.model_copy(update={"kv_cache": "filled"})
            findings.append(
                Finding(kind="inputs", message="Only one side can do without its cache, so it was fed filled.")
            )
        layouts = choose_layouts(needed, spec, baseline.hints)
        feeds = {layout.name: generate(needed, layout, spec, baseline.hints) for layout in layouts}
    for arrays in feeds.values():
        # Passing through each side's type leaves values that both can hold, as for a float16 build.
        for graph in graphs:
            for name in arrays.keys() & graph.inputs.keys():
                arrays[name] = _converted(arrays[name], graph.inputs[name], str(file or "the generated inputs"))
    shapes = [{name: list(array.shape) for name, array in arrays.items()} for arrays in feeds.values()]
    files = [_write(list(feeds.values()), graph, scratch) for graph in graphs]
    return Feeds(list(feeds), shapes, files[0], files[1], findings)


def _one_side_branches(ports: Sequence[Port], graphs: Sequence[Graph]) -> bool:
    return any(role_of(port) is Role.USE_CACHE and port.name not in graph.inputs for port in ports for graph in graphs)


def _shared_ports(baseline: Graph, candidate: Graph) -> tuple[dict[str, Port], list[Finding]]:
    """The inputs of both sides' models, each with the shape that suits both."""
    ports = candidate.inputs | {
        name: _merged(port, candidate.inputs.get(name, port)) for name, port in baseline.inputs.items()
    }
    for port in ports.values():
        if port.dtype not in _FEEDABLE and not port.optional:
            raise UserError(
                f'the input "{port.name}" is of type {port.dtype}, which cannot be fed. Export it as a tensor.'
            )
    only_baseline, only_candidate = (
        [name for name, port in one.inputs.items() if not port.optional and name not in other.inputs]
        for one, other in ((baseline, candidate), (candidate, baseline))
    )
    if only_baseline and only_candidate:
        raise UserError(
            f"the two models cannot get the same inputs: only the baseline has {listing(only_baseline)}, and only the "
            f"candidate has {listing(only_candidate)}. Export them with the same input names."
        )
    side, extra = ("baseline", only_baseline) if only_baseline else ("candidate", only_candidate)
    return ports, [
        Finding(kind="inputs", message=f"Only the {side}'s model takes {listing(extra, 4)}.")
    ] if extra else []


def _merged(port: Port, other: Port) -> Port:
    shape = port.shape if port.shape is not None else other.shape
    if port.shape is not None and other.shape is not None:
        pairs = list(zip(port.shape, other.shape, strict=False))
        if len(port.shape) != len(other.shape) or any(type(a) is type(b) is int and a != b for a, b in pairs):
            raise UserError(
                f"the two models cannot get the same inputs: the baseline takes {port.described} and the candidate "
                f"{other.described}. Export them with shapes that agree."
            )
        shape = tuple(b if isinstance(b, int) else a for a, b in pairs)
    return replace(port, shape=shape, optional=port.optional and other.optional)


def _read(path: Path, ports: Mapping[str, Port], findings: list[Finding]) -> dict[str, Array]:
    file = TensorFile(path)
    arrays = dict(file)
    needed = [port for port in ports.values() if not port.optional]
    takes = f"The model takes {listing(port.described for port in needed)}."
    if file.single and len(needed) == 1:
        arrays = {needed[0].name: next(iter(arrays.values()))}
    for name in arrays:
        if name not in ports:
            raise UserError(f'{path}: the model has no input "{name}". {suggestion(name, ports)} {takes}')
    if missing := [port.name for port in needed if port.name not in arrays]:
        raise UserError(f"{path} lacks {listing(missing)}. Save every input under its name. {takes}")
    for name, array in arrays.items():
        if not fits(ports[name], array.shape):
            raise UserError(
                f'{path}: "{name}" has the shape {list(array.shape)}, but the model takes {ports[name].described}. '
                "Save it with that shape."
            )
        if type_name(array) != ports[name].dtype:
            message = f'"{name}" was converted from {type_name(array)} to the model\'s {ports[name].dtype}.'
            findings.append(Finding(kind="inputs", message=message))
    return arrays


def _converted(array: Array, port: Port, source: str) -> Array:
    if port.dtype == type_name(array) == "string":
        return array
    if (cast := converted(array, port.dtype)) is not None:
        return cast
    raise UserError(
        f'{source}: "{port.name}" has {type_name(array)} values that the input {port.described} cannot hold. '
        f"Give it {port.dtype} values."
    )


def _write(feeds: Sequence[Mapping[str, Array]], graph: Graph, scratch: Path) -> FeedFiles:
    folder = scratch / "inputs"
    folder.mkdir(exist_ok=True)
    index = [
        [
            store(_converted(arrays[name], port, "the inputs"), folder).entry(name, folder)
            for name, port in graph.inputs.items()
            if name in arrays
        ]
        for arrays in feeds
    ]
    text = json.dumps(index)
    digest = hashlib.sha256(text.encode()).hexdigest()
    (folder / f"{digest}.json").write_text(text)
    return FeedFiles(folder / f"{digest}.json", digest)

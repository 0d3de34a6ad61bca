"""The input cases of a cell: read or generated once, then written for each side with the same values."""

import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import ml_dtypes
import numpy as np

from bitwatch.probes.cases.case import GENERATED, Case, Values, read_case, stream_for
from bitwatch.probes.cases.stored import StoredTensors
from bitwatch.probes.errors import UserError, listing, suggestion
from bitwatch.probes.numerics.formats import FORMATS, Array, converted, type_name
from bitwatch.probes.ort.dimensions import SAMPLE_RATE, Layout, Role, choose_layouts, fits, role_of
from bitwatch.probes.ort.graph import Graph, Port
from bitwatch.probes.ort.model import Hints, Model
from bitwatch.probes.ort.spec import OrtSpec
from bitwatch.probes.result import Finding

_FEEDABLE = {name for name, number in FORMATS.items() if number.bits >= 8} | {"string"}
MAX_GENERATED_ELEMENTS = 2**28
UNKNOWN_VOCABULARY = 100
_WORDS = np.array(["the", "quick", "model", "ran", "twice", "today"], dtype=object)


@dataclass(frozen=True)
class Feeds:
    """A cell's cases, on disk in each side's types. A model with a KV cache gets two, each with a name."""

    names: list[str | None]
    shapes: list[dict[str, list[int]]]
    baseline: list[StoredTensors]
    candidate: list[StoredTensors]
    findings: list[Finding]

    @property
    def sha256(self) -> str:
        """Of the baseline's. Their files are named by their content."""
        index = [[each.entry(name, each.file.parent) for name, each in case.files.items()] for case in self.baseline]
        return hashlib.sha256(json.dumps(index).encode()).hexdigest()


def prepare_feeds(baseline: Model, candidate: Model, file: Path | None, spec: OrtSpec, scratch: Path) -> Feeds:
    graphs = baseline.graph, candidate.graph
    ports, findings = _shared_ports(*graphs)
    if file:
        cases = [_read(file, ports, findings)]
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
        cases = [_generate(needed, each, spec, baseline.hints) for each in choose_layouts(needed, spec, baseline.hints)]
    # Passing through each side's type leaves values that both can hold, as for a float16 build.
    cases = [_in_types_of(graphs[1], _in_types_of(graphs[0], case)) for case in cases]
    left, right = ([_stored_for(graph, case, scratch) for case in cases] for graph in graphs)
    return Feeds([case.name for case in cases], [case.shapes for case in cases], left, right, findings)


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


def _read(path: Path, ports: Mapping[str, Port], findings: list[Finding]) -> Case:
    needed = [port for port in ports.values() if not port.optional]
    case = read_case(path, str(path), lone_name=needed[0].name if len(needed) == 1 else None)
    arrays, takes = case.tensors, f"The model takes {listing(port.described for port in needed)}."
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
    return case


def _converted(array: Array, port: Port, source: str) -> Array:
    if port.dtype == type_name(array) == "string":
        return array
    if (cast := converted(array, port.dtype)) is not None:
        return cast
    raise UserError(
        f'{source}: "{port.name}" has {type_name(array)} values that the input {port.described} cannot hold. '
        f"Give it {port.dtype} values."
    )


def _in_types_of(graph: Graph, case: Case) -> Case:
    source = "the generated inputs" if case.origin == GENERATED else case.origin
    own = {
        name: _converted(case.tensors[name], port, source)
        for name, port in graph.inputs.items()
        if name in case.tensors
    }
    return replace(case, tensors={**case.tensors, **own})


def _stored_for(graph: Graph, case: Case, scratch: Path) -> StoredTensors:
    tensors = _in_types_of(graph, case).tensors
    return Case({name: tensors[name] for name in graph.inputs if name in tensors}).stored(scratch)


def _generate(ports: list[Port], layout: Layout, spec: OrtSpec, hints: Hints) -> Case:
    """Values in a wide type of the right kind, which are then narrowed to each side's."""
    total = sum(math.prod(max(size, 1) for size in shape) for shape in layout.shapes.values())
    if total > MAX_GENERATED_ELEMENTS:
        raise UserError(
            f"the inputs would have {total:,} elements, over the limit of {MAX_GENERATED_ELEMENTS:,} for generated "
            "ones. Set smaller dims, or give inputs in a file."
        )
    return Case({port.name: _values(port, layout, spec, hints) for port in ports}, name=layout.name)


def _values(port: Port, layout: Layout, spec: OrtSpec, hints: Hints) -> Array:
    random, shape, role = stream_for(port.name, spec.seed), layout.shapes[port.name], role_of(port)
    if port.dtype == "string":
        return np.asarray(_WORDS[Values(shape, (0, len(_WORDS) - 1), np.int64).draw(random)], dtype=object)
    is_float = FORMATS[port.dtype].kind == "float"
    if between := spec.ranges.get(port.name):
        return (Values(shape, between) if is_float else _integers(port, *between, shape)).draw(random)
    if (constant := _constant(role, layout, hints)) is not None:
        return np.full(shape, constant, FORMATS[port.dtype].dtype)
    if role is Role.POSITIONS and shape:
        return np.broadcast_to(layout.past + np.arange(shape[-1]), shape)
    if role is Role.WAVEFORM:
        return Values(shape, (-0.5, 0.5)).draw(random)
    return (Values(shape) if is_float else _integers(port, *_default_range(port, role, hints), shape)).draw(random)


def _constant(role: Role, layout: Layout, hints: Hints) -> int | None:
    total = layout.past + layout.sequence
    return {
        Role.MASK: 1,
        Role.PADDING_MASK: 0,
        Role.FACTOR: 1,
        Role.USE_CACHE: int(layout.past > 0),
        Role.LENGTH: layout.sequence,
        Role.PAST_LENGTH: layout.past,
        Role.TOTAL_LENGTH: total,
        Role.LAST_POSITION: total - 1,
        Role.SAMPLE_RATE: hints.sample_rate or SAMPLE_RATE,
    }.get(role)


def _default_range(port: Port, role: Role, hints: Hints) -> tuple[int, int]:
    least, most = _type_range(port)
    limits = [limit for limit in (port.usage.index_limit, hints.vocab_size if role is Role.TOKENS else None) if limit]
    if limits:
        return 0, min(most, min(limits) - 1)
    if role in (Role.TOKEN_TYPES, Role.POSITIONS):
        return 0, 0
    if role is Role.TOKENS:
        return 0, UNKNOWN_VOCABULARY - 1
    # Bytes are pixels or quantised values. A wider integer may be a divisor or a count, so it is small and not 0.
    return (least, most) if most < 256 else (1, 7)


def _type_range(port: Port) -> tuple[int, int]:
    if port.dtype == "bool":
        return 0, 1
    limits = ml_dtypes.iinfo(FORMATS[port.dtype].dtype)
    return int(limits.min), int(limits.max)


def _integers(port: Port, low: float, high: float, shape: tuple[int, ...]) -> Values:
    least, most = _type_range(port)
    first, last = math.ceil(low), math.floor(high)
    if not least <= first <= last <= most:
        raise UserError(f"the range [{low}, {high}] does not fit the input {port.described}. Correct it.")
    return Values(shape, (first, last), np.uint64 if port.dtype == "uint64" else np.int64)

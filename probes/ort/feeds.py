"""The input cases of a cell: read or generated once, then written for each side with the same values."""

import functools
import hashlib
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from bitwatch.probes.cases.case import GENERATED, Case
from bitwatch.probes.cases.sets import EvaluationSet
from bitwatch.probes.cases.stored import Spool, StoredTensors
from bitwatch.probes.errors import UserError, listing
from bitwatch.probes.numerics.formats import FORMATS, Array, converted, type_name
from bitwatch.probes.ort.containers import is_given, item_ports, map_keys, ports_to_generate, stored_input
from bitwatch.probes.ort.dimensions import (
    DEFAULT_SIZE,
    Layout,
    Role,
    choose_layouts,
    implied_layout,
    main_input,
    prefill_layouts,
    role_of,
    sequence_axis,
)
from bitwatch.probes.ort.generated import generate_case, padded
from bitwatch.probes.ort.given import GivenCases
from bitwatch.probes.ort.graph import Graph, Port
from bitwatch.probes.ort.model import Hints, Model
from bitwatch.probes.ort.spec import MOST_SIZES, OrtSpec
from bitwatch.probes.result import Dataset, Finding

_FEEDABLE = {name for name, number in FORMATS.items() if number.bits >= 8} | {"string"}
LONGEST_GENERATED = 1100
"""Tokens. The logits of a longer prompt run to gigabytes."""


@dataclass
class Feeds:
    """A cell's cases, on disk in each side's types."""

    graphs: tuple[Graph, Graph]
    folder: Path
    baseline: Spool[StoredTensors]
    candidate: Spool[StoredTensors]
    findings: list[Finding]
    names: list[str | None] = field(default_factory=list)
    shapes: list[dict[str, list[int]]] = field(default_factory=list)
    """Of the first cases, and of every size of a sweep."""
    texts: dict[str, str] = field(default_factory=dict)
    """By the case's name."""
    timed: list[int] = field(default_factory=list)
    """The numbers of the cases to time. The last gives the cell's timings."""
    prefills: dict[int, list[StoredTensors]] = field(default_factory=dict)
    """For each case whose KV cache is still random: the baseline's calls that would fill it."""
    dataset: Dataset | None = None

    @functools.cached_property
    def sha256(self) -> str:
        """Of the baseline's, as one JSON list. Their files are named by their content."""
        digest = hashlib.sha256(b"[")
        for number, case in enumerate(self.baseline):
            digest.update(f"{', ' if number else ''}{json.dumps(case.entries(self.folder))}".encode())
        digest.update(b"]")
        return digest.hexdigest()

    def stored(self, case: Case) -> tuple[StoredTensors, StoredTensors]:
        # Passing through each side's type leaves values that both can hold, as for a float16 build.
        case = _in_types_of(self.graphs[1], _in_types_of(self.graphs[0], case))
        left = _stored_for(self.graphs[0], case, self.folder)
        return left, left if self.graphs[0] is self.graphs[1] else _stored_for(self.graphs[1], case, self.folder)

    def add(self, case: Case) -> None:
        left, right = self.stored(case)
        self.baseline.append(left)
        self.candidate.append(right)
        self.names.append(case.name)
        if len(self.shapes) < MOST_SIZES:
            self.shapes.append(case.shapes)
        if case.name and case.text is not None:
            self.texts[case.name] = " / ".join(filter(None, [case.text, case.text_pair]))


def prepare_feeds(
    baseline: Model, candidate: Model, given: EvaluationSet | None, spec: OrtSpec, scratch: Path
) -> Feeds:
    ports, findings = _shared_ports(baseline.graph, candidate.graph)
    feeds = Feeds((baseline.graph, candidate.graph), scratch, Spool(scratch), Spool(scratch), findings)
    if given is None:
        _add_generated(feeds, [port for port in ports.values() if not port.optional], baseline, spec)
        return feeds
    cases, sizes, longest = GivenCases(given, ports, baseline, candidate), [], 0
    for case in cases:
        feeds.add(case)
        sizes.append(sum(array.size for array in case.tensors.values()))
        longest = max(longest, cases.tokens_in(case))
    findings += [*cases.findings, *_unreached_window(feeds.graphs, longest + (spec.generate or 0))]
    feeds.timed = [sorted(range(len(sizes)), key=sizes.__getitem__)[len(sizes) // 2]]
    types = {name: stored.dtype for name, stored in feeds.baseline[0].files.items()}
    feeds.dataset = given.dataset(feeds.sha256, len(sizes), types)
    return feeds


def _add_generated(feeds: Feeds, needed: Sequence[Port], baseline: Model, spec: OrtSpec) -> None:
    spec, hints = _with_shared_cache(spec, needed, feeds), baseline.hints
    ports = [each for port in needed for each in ports_to_generate(port)]
    keys = {port.items[0].name: map_keys(port) for port in needed if port.dtype == "map"}
    layouts = choose_layouts(ports, spec, hints)
    for layout in layouts:
        case = generate_case(ports, layout, spec, hints)
        case = replace(case, tensors={**case.tensors, **keys})
        extra = padded(case, ports, layout) if not layout.is_swept and _may_lose_mask(spec, feeds.graphs) else None
        if layout.is_swept or layout is layouts[-1]:
            feeds.timed.append(len(feeds.names))
        calls = prefill_layouts(ports, layout, hints) if spec.baseline.is_onnx_runtime else []
        prefill = list(_prefill_calls(feeds, ports, calls, spec, baseline))
        for each in filter(None, [case, extra]):
            if prefill:
                feeds.prefills[len(feeds.names)] = prefill
            feeds.add(each)
    longest, window = max(each.past + each.sequence for each in layouts), _changed_window(feeds.graphs)
    long = _lengthened(ports, layouts[0], window + DEFAULT_SIZE, hints) if window and not spec.swept else None
    if long and window and longest - 1 <= window < LONGEST_GENERATED:
        feeds.add(generate_case(ports, long, spec, hints))
    else:
        feeds.findings += _unreached_window(feeds.graphs, longest)


def _changed_window(graphs: Sequence[Graph]) -> int | None:
    """The length past which two exports' attention windows make them differ."""
    left, right = (Counter(graph.windows) for graph in graphs)
    return min((left - right) + (right - left), default=None)


def _lengthened(ports: Sequence[Port], layout: Layout, tokens: int, hints: Hints) -> Layout | None:
    main = main_input(ports)
    if layout.past or not (main and main.shape and isinstance(main.shape[axis := sequence_axis(main)], str)):
        return None
    shape = [tokens if at == axis else size for at, size in enumerate(layout.shapes[main.name])]
    return replace(implied_layout(ports, {main.name: shape}, hints), name="long prompt")


def _unreached_window(graphs: Sequence[Graph], longest: int) -> list[Finding]:
    window = _changed_window(graphs)
    if window is None or longest > window + 1:
        return []
    message = (
        f"The exports' attention windows differ past {window:,} tokens, and no case is that long. Add one that is."
    )
    return [Finding(kind="interface", message=message)]


def _prefill_calls(
    feeds: Feeds, ports: Sequence[Port], layouts: Sequence[Layout], spec: OrtSpec, baseline: Model
) -> Iterator[StoredTensors]:
    """Only the first has a KV cache, which is empty. Each of the others gets what the one before it gives."""
    uncached = [port for port in ports if role_of(port) is not Role.CACHE]
    for number, layout in enumerate(layouts):
        own = spec.model_copy(update={"seed": spec.seed + number})  # or every token would be the same
        yield feeds.stored(generate_case(uncached if number else ports, layout, own, baseline.hints))[0]


def _may_lose_mask(spec: OrtSpec, graphs: Sequence[Graph]) -> bool:
    """Whether the probe compares exports. GroupQueryAttention only counts a mask, and cannot skip cached tokens."""
    sides = [spec.baseline, *spec.candidates]
    return (
        len({side.model or spec.model for side in sides}) > 1
        and all(side.is_onnx_runtime for side in sides)
        and not any("GroupQueryAttention" in graph.op_counts for graph in graphs)
    )


def _with_shared_cache(spec: OrtSpec, needed: Sequence[Port], feeds: Feeds) -> OrtSpec:
    one_sided = {role_of(port) for port in needed if any(port.name not in graph.inputs for graph in feeds.graphs)}
    if Role.CACHE in one_sided:
        # A filled cache would give one side a history that the other never sees.
        state, why = "empty", "takes a KV cache"
    elif Role.USE_CACHE in one_sided and spec.kv_cache == "both" and Role.CACHE in map(role_of, needed):
        # With an empty cache, a merged decoder takes the branch that the other side does not have.
        state, why = "filled", "can do without its cache"
    else:
        return spec
    feeds.findings.append(Finding(kind="inputs", message=f"Only one side {why}, so it was fed {state}."))
    return spec.model_copy(update={"kv_cache": state})


def _shared_ports(baseline: Graph, candidate: Graph) -> tuple[dict[str, Port], list[Finding]]:
    """The inputs of both sides' models, each with the shape that suits both."""
    ports = candidate.inputs | {
        name: _merged(port, candidate.inputs.get(name, port)) for name, port in baseline.inputs.items()
    }
    for port in ports.values():
        if any(each.dtype not in _FEEDABLE for each in port.items or [port]) and not port.optional:
            raise UserError(
                f'the input "{port.name}" is of type {" of ".join(each.dtype for each in (port, *port.items[-1:]))}, '
                "which cannot be fed. Export it as a tensor."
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
    if len(port.items) != len(other.items):
        raise UserError(
            f'the two models cannot get the same inputs: "{port.name}" is of type {port.dtype} on the baseline and '
            f"{other.dtype} on the candidate. Export them with types that agree."
        )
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
    ports = [each for port in graph.inputs.values() for each in item_ports(port, case.tensors)]
    own = {port.name: _converted(case.tensors[port.name], port, source) for port in ports if port.name in case.tensors}
    return replace(case, tensors={**case.tensors, **own})


def _stored_for(graph: Graph, case: Case, scratch: Path) -> StoredTensors:
    tensors = _in_types_of(graph, case).tensors
    ports = [port for port in graph.inputs.values() if is_given(port, tensors)]
    return StoredTensors({port.name: stored_input(port, tensors, scratch) for port in ports})

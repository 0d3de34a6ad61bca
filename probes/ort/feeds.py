"""The input cases of a cell: read or generated once, then written for each side with the same values."""

import contextlib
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
from bitwatch.probes.ort.dimensions import Layout, Role, choose_layouts, prefill_layouts, role_of
from bitwatch.probes.ort.generated import generate_case
from bitwatch.probes.ort.given import GivenCases
from bitwatch.probes.ort.graph import Graph, Port
from bitwatch.probes.ort.model import Model
from bitwatch.probes.ort.session import Kind
from bitwatch.probes.ort.spec import MOST_SIZES, OrtSpec
from bitwatch.probes.ort.variants.axes import Axes, layout_of
from bitwatch.probes.ort.variants.choice import choose_variants
from bitwatch.probes.ort.variants.maker import Maker, Variant
from bitwatch.probes.ort.variants.ordinary import RIGHT_PADDING
from bitwatch.probes.result import Dataset, Finding

_FEEDABLE = {name for name, number in FORMATS.items() if number.bits >= 8} | {"string"}
MOST_PREFILL_CALLS = 150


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
    added: dict[int, Kind] = field(default_factory=dict)
    """The variants, by their numbers. They come after the cell's own cases."""

    @functools.cached_property
    def sha256(self) -> str:
        """Of the baseline's own cases, as one JSON list. Their files are named by their content.

        Variants are left out, so that a series goes on unbroken when there are more of them, or others.
        """
        digest = hashlib.sha256(b"[")
        for number, case in enumerate(self.baseline):
            if number not in self.added:
                digest.update(f"{', ' if number else ''}{json.dumps(case.entries(self.folder))}".encode())
        digest.update(b"]")
        return digest.hexdigest()

    @property
    def key(self) -> str:
        """The same only if the variants are, too."""
        return hashlib.sha256(
            repr([self.sha256, *(self.baseline[at].entries() for at in self.added)]).encode()
        ).hexdigest()

    def only(self, numbers: Sequence[int]) -> "Feeds":
        """These cases, as if the user had given them."""
        left, right = (Spool(self.folder, (side[at] for at in numbers)) for side in (self.baseline, self.candidate))
        return Feeds(self.graphs, self.folder, left, right, [], [self.names[at] for at in numbers], timed=[0])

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
    needed = [port for port in ports.values() if not port.optional]
    if given is None:
        _add_generated(feeds, needed, baseline, candidate, spec)
        return feeds
    cases, sizes, longest, first = GivenCases(given, ports, baseline, candidate), [], 0, None
    for case in cases:
        feeds.add(case)
        first = first or case
        sizes.append(sum(array.size for array in case.tensors.values()))
        longest = max(longest, cases.tokens_in(case))
    feeds.timed = [sorted(range(len(sizes)), key=sizes.__getitem__)[len(sizes) // 2]]
    types = {name: stored.dtype for name, stored in feeds.baseline[0].files.items()}
    feeds.dataset = given.dataset(feeds.sha256, len(sizes), types)
    if first and (spec.adds_ordinary_cases(has_inputs=True) or spec.adds_edge_cases(has_inputs=True)):
        tensors = [port for port in needed if not port.items]
        layout = layout_of(first.shapes, tensors)
        longest = max(longest, _add_variants(feeds, tensors, [first], layout, (baseline, candidate), spec))
    is_padded = any(feeds.names[number] == RIGHT_PADDING for number in feeds.added)
    findings += [*cases.findings(is_padded), *_unreached_window(feeds.graphs, longest + (spec.generate or 0))]
    return feeds


def _add_generated(feeds: Feeds, needed: Sequence[Port], baseline: Model, candidate: Model, spec: OrtSpec) -> None:
    spec, hints = _with_shared_cache(spec, needed, feeds), baseline.hints
    ports = [each for port in needed for each in ports_to_generate(port)]
    keys = {port.items[0].name: map_keys(port) for port in needed if port.dtype == "map"}
    layouts, own = choose_layouts(ports, spec, hints), list[Case]()
    for layout in layouts:
        case = generate_case(ports, layout, spec, hints)
        case = replace(case, tensors={**case.tensors, **keys})
        if layout.is_swept or layout is layouts[-1]:
            feeds.timed.append(len(feeds.names))
        _add_with_prefill(feeds, case, ports, prefill_layouts(ports, layout, hints), spec, baseline)
        own += [case] if len(own) < 2 else []
    varied = [port for port in ports if port.name not in keys]
    longest = _add_variants(feeds, varied, own, layouts[0], (baseline, candidate), spec)
    feeds.findings += _unreached_window(feeds.graphs, max(longest, *(each.past + each.sequence for each in layouts)))


def _add_variants(
    feeds: Feeds, ports: Sequence[Port], own: Sequence[Case], first: Layout, models: tuple[Model, Model], spec: OrtSpec
) -> int:
    """Returns the most tokens in any of them."""
    baseline, candidate = models
    # They have any shape that the baseline takes, so a re-export that takes fewer fails.
    declared = {name: port.shape for name, port in baseline.graph.inputs.items() if port.shape is not None}
    ports = [replace(port, shape=declared.get(port.name, port.shape)) for port in ports]
    axes = Axes(ports, first, {*spec.dims, *spec.shapes}, baseline.hints)
    maker = Maker(axes, own[0], baseline.graph, spec, baseline.hints, is_given=feeds.dataset is not None)
    choice = choose_variants(maker, own, baseline, candidate, spec)
    feeds.findings += choice.findings
    kinds: list[tuple[Variant, Kind]] = [(each, "ordinary") for each in choice.ordinary]
    kinds += [(each, "edge") for each in choice.edges]
    for variant, kind in kinds:
        calls = [] if maker.is_given and first.past else prefill_layouts(axes.ports, variant.layout, baseline.hints)
        if len(calls) <= MOST_PREFILL_CALLS:
            with contextlib.suppress(UserError):  # one side's types cannot hold its values
                _add_with_prefill(feeds, variant.case, axes.ports, calls, spec, baseline)
                feeds.added[len(feeds.names) - 1] = kind
    return max((each.layout.past + each.layout.sequence for each in choice.ordinary), default=0)


def _add_with_prefill(
    feeds: Feeds, case: Case, ports: Sequence[Port], calls: Sequence[Layout], spec: OrtSpec, baseline: Model
) -> None:
    prefill = list(_prefill_calls(feeds, ports, calls, spec, baseline)) if spec.baseline.is_onnx_runtime else []
    feeds.add(case)
    if prefill:
        feeds.prefills[len(feeds.names) - 1] = prefill


def _unreached_window(graphs: Sequence[Graph], longest: int) -> list[Finding]:
    """Past the shortest window that only one of them has, two exports differ."""
    left, right = (Counter(graph.windows) for graph in graphs)
    window = min((left - right) + (right - left), default=None)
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

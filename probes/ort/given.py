"""The user's cases as a model's inputs: tokenized, checked against the graph, and with what it implies filled in."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from bitwatch.probes.cases.case import Case
from bitwatch.probes.cases.sets import EvaluationSet
from bitwatch.probes.errors import UserError, listing, suggestion
from bitwatch.probes.numerics.formats import Array, type_name
from bitwatch.probes.ort.containers import is_given, item_ports, regrouped
from bitwatch.probes.ort.dimensions import Role, fits, role_of
from bitwatch.probes.ort.graph import Port
from bitwatch.probes.ort.implied import ImpliedInputs
from bitwatch.probes.ort.model import Model
from bitwatch.probes.ort.tokens import TextEncoder
from bitwatch.probes.result import Finding


class GivenCases:
    def __init__(self, given: EvaluationSet, ports: Mapping[str, Port], baseline: Model, candidate: Model) -> None:
        """`ports` are the inputs of both sides' models."""
        self._given, self._ports, self._model = given, ports, baseline
        self._needed = [port for port in ports.values() if not port.optional]
        self._implied = ImpliedInputs(self._needed, baseline.hints)
        self._encoder: TextEncoder | None = None
        self._notes: dict[str, None] = {}
        self._masks = [
            port.name for port in self._needed if role_of(port) is Role.MASK and port.name in self._implied.names
        ]
        self._idle_masks = self._masks if baseline.sha256 != candidate.sha256 else []

    def findings(self, is_padded: bool) -> list[Finding]:
        """Complete once the cases have been read. `is_padded` says that a variant of them has padding."""
        notes = list(self._notes)
        if self._idle_masks and not is_padded:
            notes.append(
                f"No case has a 0 in {listing(self._idle_masks)}, so an export that ignores it would pass. "
                "Add a padded case, or set variants (--variants 20)."
            )
        return [*self._given.findings, *(Finding(kind="inputs", message=note) for note in notes)]

    def __iter__(self) -> Iterator[Case]:
        for case in self._given:
            if case.text is not None:
                self._encoder = self._encoder or TextEncoder(self._given, self._model, self._needed, case)
                case = self._encoder.encode(case)
            tensors = regrouped(self._named(case), self._ports.values())
            self._check_given(case, tensors)
            if (implied := self._implied.missing_from(tensors)) and case.text is None:
                self._notes[f"These inputs were filled in: {listing(implied, 4)}."] = None
            tensors |= implied
            if missing := [port.name for port in self._needed if not is_given(port, tensors)]:
                lacks = listing([name for name in missing if name not in self._implied.names] or missing)
                remedy = (
                    "Save every input under its name."
                    if case.text is None
                    else "Text alone cannot feed it: give tensors."
                )
                raise UserError(f"{case.origin} lacks {lacks}. {remedy} {self._takes()}")
            self._idle_masks = [name for name in self._idle_masks if tensors[name].all()]
            yield replace(case, tensors=tensors)

    def tokens_in(self, case: Case) -> int:
        """Those in its cache too."""
        masks = [name for name in self._masks if case.tensors[name].ndim]
        return max((case.tensors[name].shape[-1] for name in masks), default=0)

    def _named(self, case: Case) -> Mapping[str, Array]:
        """Tensors with no names of their own go to the model's inputs in order."""
        if case.is_unnamed and (len(self._needed) == 1 or not case.tensors.keys() <= self._ports.keys()):
            for ports in (self._needed, [port for port in self._needed if port.name not in self._implied.names]):
                if len(ports) == len(case.tensors):
                    return {port.name: array for port, array in zip(ports, case.tensors.values(), strict=True)}
        return case.tensors

    def _check_given(self, case: Case, tensors: Mapping[str, Array]) -> None:
        known = {each.name: each for port in self._ports.values() for each in item_ports(port, tensors)}
        for name, array in tensors.items():
            if name not in known:
                if name.removesuffix("[length]") in self._ports and name not in self._ports:
                    continue
                advice = f"{suggestion(name, known or self._ports)} {self._takes()}"
                raise UserError(f'{case.origin}: the model has no input "{name}". {advice}')
            port = known[name]
            if not fits(port, array.shape):
                raise UserError(
                    f'{case.origin}: "{name}" has the shape {list(array.shape)}, but the model takes {port.described}. '
                    "Save it with that shape."
                )
            if type_name(array) != port.dtype and case.text is None:
                self._notes[f'"{name}" was converted from {type_name(array)} to the model\'s {port.dtype}.'] = None
        for keys, values in (port.items for port in self._ports.values() if port.dtype == "map"):
            if keys.name in tensors and values.name in tensors and len(tensors[keys.name]) != len(tensors[values.name]):
                raise UserError(
                    f"{case.origin}: {keys.name} and {values.name} differ in length. Give a value for each key."
                )

    def _takes(self) -> str:
        return f"The model takes {listing(port.described for port in self._needed)}."

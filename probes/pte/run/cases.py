"""Which methods each case of an evaluation set is for. Their inputs have no names, so that goes by shapes."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from bitwatch.probes.cases.case import GENERATED, Case
from bitwatch.probes.cases.sets import EvaluationSet
from bitwatch.probes.cases.stored import chained
from bitwatch.probes.errors import UserError, one_line
from bitwatch.probes.numerics.formats import type_name
from bitwatch.probes.pte.reader.program import Method
from bitwatch.probes.pte.run import feeds
from bitwatch.probes.result import Dataset


@dataclass(frozen=True)
class MethodsCase:
    name: str | None
    feeds: Mapping[str, feeds.Feed | None]
    """For each method that it runs. With None, the method gets examples or generated inputs."""


class Cases:
    def __init__(self, given: EvaluationSet | None, methods: Mapping[str, Sequence[Method]]) -> None:
        """`methods` are each side's, by name. Every case is read once here, so that bad input is found at once."""
        self._given, self._methods = given, methods
        self.dataset: Dataset | None = None
        self._unsuited, self._given_count = dict.fromkeys(methods), 0
        sha256, types = "", dict[str, str]()
        for case in given.of_numbers() if given else ():
            self._given_count += 1
            for name, feed in self._feeds_from(case).items():
                if feed.case.tensors:
                    self._unsuited.pop(name, None)
            sha256 = chained(sha256, feeds.Feed(case, []).sha256)
            types = types or {name: type_name(array) for name, array in case.tensors.items()}
        if given:
            self.dataset = given.dataset(sha256, self._given_count, types)
        if self._given_count > 1 and len(self._unsuited) == len(methods) and not self._unlike():
            raise UserError("no method takes a tensor, so the cases would go unchecked. Remove inputs.")

    def __len__(self) -> int:
        return self._given_count + bool(self._unsuited) if self._given_count > 1 else 1

    def __iter__(self) -> Iterator[MethodsCase]:
        """Methods that no case suits are run with a lone case, and after several as a case of their own."""
        if self._given is None:
            yield MethodsCase(None, self._unsuited)
            return
        for case in self._given.of_numbers():
            found = self._feeds_from(case)
            if self._given_count == 1:
                yield MethodsCase(case.name, {name: found.get(name) for name in self._methods})
            else:
                yield MethodsCase(case.name, {name: feed for name, feed in found.items() if feed.case.tensors})
        if self._given_count > 1 and self._unsuited:
            yield MethodsCase(GENERATED, self._unsuited)

    def _feeds_from(self, case: Case) -> dict[str, feeds.Feed]:
        """A case need not suit every method, but one that suits none is a mistake."""
        case, found, misfits, unlike = feeds.in_order(case), {}, [], self._unlike()
        for name, methods in self._methods.items():
            if name not in unlike:
                try:
                    found[name] = feeds.from_case(case, methods)
                except feeds.DoesNotFit as misfit:
                    misfits.append(f"{one_line(name, 80)} {misfit}")
        if misfits and not any(feed.case.tensors for feed in found.values()):
            raise UserError(f"{misfits[0]}. Save the method's inputs in their order.")
        return found

    def _unlike(self) -> set[str]:
        """The methods that cannot be fed the same on both sides, which running them reports."""
        found = set(self._methods)
        for name, methods in self._methods.items():
            with contextlib.suppress(feeds.DoesNotFit):
                feeds.check_alike(methods)
                found.remove(name)
        return found

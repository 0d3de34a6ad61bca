"""The side `reference`: onnx's reference evaluator, which answers the same requests as ONNX Runtime's process."""

import contextlib
import math
import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from bitwatch.probes.cases.stored import StoredTensors
from bitwatch.probes.errors import Failure, listing
from bitwatch.probes.ort.session import SCRIPT, OrtSession, Setup, Variant
from bitwatch.probes.ort.side import REFERENCE, Side
from bitwatch.probes.result import Result, Status, Summary
from bitwatch.probes.runtimes.environments import Runtime
from bitwatch.probes.runtimes.session import Message


def session_for(setup: Setup, scratch: Path) -> OrtSession:
    return ReferenceSession(setup, scratch) if setup.side.is_reference else OrtSession(setup, scratch)


class ReferenceSession(OrtSession):
    """Its setup's runtime is the ONNX Runtime that lends a kernel for each node that onnx cannot run."""

    script = SCRIPT.with_name("serve_reference.py")

    def __init__(self, setup: Setup, scratch: Path) -> None:
        super().__init__(replace(setup, runtime=Runtime((sys.executable,), None, "Reinstall onnx.")), scratch)
        self._lender_setup = replace(setup, side=Side(version="installed", opt="off"))
        self._lender: OrtSession | None = None
        self._stack = contextlib.ExitStack()
        self._inspected: Variant | None = None
        self._has_run = False

    def __exit__(self, *arguments: object) -> None:
        with self._stack:
            super().__exit__(*arguments)

    def prepare(self) -> None:
        self.facts = {"onnx": self.hello("importing onnx")["onnx"]}

    def load(self, profile: Path | None) -> None:
        if self._setup.model.graph.is_random:
            raise self.unavailable("cannot check a model that draws random numbers, since it draws others")
        self.open(Variant(self._setup.model.path))

    def open(self, variant: Variant, profile: Path | None = None) -> float:
        self._inspected = variant
        if not variant.only_to_inspect:
            self.ask("loading the model", "load", model=str(variant.model))
        return 0.0

    def output_types(self) -> dict[str, tuple[str, list[int | str | None]]]:
        assert self._inspected
        self._borrowed_session().open(self._inspected)
        return self._borrowed_session().output_types()

    def run(self, doing: str = "running the model", /, **_: object) -> StoredTensors:
        folder = self.new_folder()
        return StoredTensors.listed(
            self.follow(lambda: doing, self._lend, "run", folder=str(folder))["outputs"], folder
        )

    def outputs_for(self, inputs: StoredTensors, **_: object) -> StoredTensors | Failure:
        """A case on which onnx fails at a further node checks less than the first did, and is given up."""
        before, is_first = dict(self.borrowed), not self._has_run
        outcome, self._has_run = super().outputs_for(inputs), True
        further = [node for node in self.borrowed if node not in before]
        if is_first or not further:
            return outcome
        self.borrowed = before
        return Failure(self.role, "unavailable", f"cannot run {listing(further, 4)} on this case")

    def _lend(self, event: Message) -> Message:
        try:
            lender = self._borrowed_session()
            lender.open(Variant(Path(event["model"])))
            lender.feed([])
            outputs = lender.run()
        except Failure as failure:
            if failure.kind == "died":
                self._lender = None
            return {"error": failure.message}
        self.borrowed[event["node"]] = None
        return {"outputs": outputs.entries()}

    def _borrowed_session(self) -> OrtSession:
        self._lender = self._lender or self._stack.enter_context(OrtSession(self._lender_setup, self.scratch))
        self._lender.scratch = self.scratch
        return self._lender


def nearest_to_reference(results: Sequence[Result]) -> list[Summary]:
    """For each part that several candidates ran against the reference, with other results: which of them is nearer."""
    by_part: dict[str, dict[str, float]] = defaultdict(dict)
    for result in results:
        if result.facts.get("baseline_setup") == REFERENCE and result.comparisons:
            error = math.inf if result.status is Status.CRASH else max(each.error_size for each in result.comparisons)
            by_part[result.cell_parts.get("part", "")][result.cell] = error
    summaries = []
    for errors in (each for each in by_part.values() if len(set(each.values())) > 1):
        cells = sorted(errors, key=errors.__getitem__)
        figures = listing(f"{cell}: {errors[cell]:.2g}" for cell in cells)
        message = (
            f"{cells[0]} is nearest to the reference. The largest errors, over their tensors' sizes, are {figures}."
        )
        summary = Summary(
            probe=results[0].probe, kind="nearest", message=message, cells=[], details={"nearest": cells[0]}
        )
        summaries.append(summary)
    return summaries

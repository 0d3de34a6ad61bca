"""The inputs that both sides get, for one case."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from bitwatch.probes.cases.case import GENERATED, Case, Values, check_shape, generate_case
from bitwatch.probes.cases.stored import StoredTensors
from bitwatch.probes.errors import UserError, listing
from bitwatch.probes.numerics.formats import type_name
from bitwatch.probes.result import Finding

DEFAULT_SHAPE = [1, 3, 224, 224]


class Inputs:
    """Unless the probe gives them, they are settled by the first side that asks for some."""

    def __init__(self, folder: Path, seed: int) -> None:
        self._folder, self._seed = folder, seed
        self.stored = StoredTensors({})
        self.origin = "none"
        self.findings: list[Finding] = []

    @property
    def is_a_guess(self) -> bool:
        return self.origin == "guessed"

    def in_words(self) -> str:
        return listing(f"{each.dtype} {list(each.shape)}" for each in self.stored.files.values())

    @staticmethod
    def checked(case: Case) -> Case:
        for name, array in case.tensors.items():
            if type_name(array) == "string":
                raise UserError(f'the input "{name}" of {case.origin} holds text. Inputs are tensors of numbers.')
        return case

    def adopt(self, case: Case) -> None:
        self.checked(case)
        self.stored, self.origin = case.stored(self._folder), case.origin if case.tensors else "none"

    def answer(self, role: str, request: Mapping[str, Any]) -> list[dict[str, object]]:
        if "examples" in request:
            self._offer(role, StoredTensors.listed(request["examples"], self._folder))
        elif not self.stored:
            guess = request["guess"] or {"shape": DEFAULT_SHAPE}
            try:
                shape = tuple(check_shape(guess["shape"]))
            except ValueError as error:
                raise UserError(f"the {role} asks for the shape {guess['shape']}, but {error}") from None
            values = Values(shape, (0, guess["below"] - 1), np.int64) if guess.get("below") else Values(shape)
            wanted = {str(at): values for at in range(request["count"])}
            self.adopt(generate_case(wanted, self._seed, GENERATED if guess.get("declared") else "guessed"))
            if self.is_a_guess:
                self._note(f"No input was given, so it is a seeded {self.in_words()}. Set --shape or --inputs.")
        return self.stored.entries()

    def _offer(self, role: str, examples: StoredTensors) -> None:
        if not self.stored:
            self.adopt(Case(examples, f"the {role}'s examples"))
        elif self.origin.endswith("examples") and examples.sha256() != self.stored.sha256():
            self._note(f"The {role} has other example inputs. It was given {self.origin} in their place.")

    def _note(self, message: str) -> None:
        if (finding := Finding(kind="inputs", message=message)) not in self.findings:
            self.findings.append(finding)

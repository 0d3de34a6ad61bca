"""The one set of inputs that both sides get."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from bitwatch.probes.cases.stored import Stored, StoredTensors, store
from bitwatch.probes.errors import UserError, listing
from bitwatch.probes.numerics.formats import Array, type_name
from bitwatch.probes.result import Finding
from bitwatch.probes.stages.spec import check_shape

DEFAULT_SHAPE = [1, 3, 224, 224]


class Inputs:
    """Unless the probe gives them, they are settled by the first side that asks for some."""

    def __init__(self, folder: Path, seed: int) -> None:
        self._folder, self._seed = folder, seed
        self._stored: dict[str, Stored] = {}
        self.origin = "none"
        self.findings: list[Finding] = []

    def __bool__(self) -> bool:
        return bool(self._stored)

    @property
    def sha256(self) -> str:
        return StoredTensors(self._stored).sha256()

    @property
    def is_a_guess(self) -> bool:
        return self.origin == "guessed"

    def in_words(self) -> str:
        return listing(f"{each.dtype} {list(each.shape)}" for each in self._stored.values())

    def adopt(self, arrays: Mapping[str, Array], origin: str) -> None:
        self._stored, self.origin = {}, origin
        for name, array in arrays.items():
            if type_name(array) == "string":
                raise UserError(f'the input "{name}" holds text. Inputs are tensors of numbers.')
            self._stored[name] = store(array.astype(array.dtype.newbyteorder("="), copy=False), self._folder)

    def generate(self, shapes: list[list[int]], origin: str, below: int | None = None) -> None:
        """A standard normal in float32, or ids from 0 up to `below`."""
        random = np.random.default_rng(self._seed)
        arrays = [
            random.integers(below, size=each) if below else random.standard_normal(each, np.float32) for each in shapes
        ]
        self.adopt({str(number): array for number, array in enumerate(arrays)}, origin)

    def answer(self, role: str, request: Mapping[str, Any]) -> list[dict[str, object]]:
        if "examples" in request:
            self._offer(role, StoredTensors.listed(request["examples"], self._folder))
        elif not self:
            guess = request["guess"] or {"shape": DEFAULT_SHAPE}
            try:
                shapes = [check_shape(guess["shape"])] * request["count"]
            except ValueError as error:
                raise UserError(f"the {role} asks for the shape {guess['shape']}, but {error}") from None
            self.generate(shapes, "generated" if guess.get("declared") else "guessed", guess.get("below"))
            if self.is_a_guess:
                self._note(f"No input was given, so it is a seeded {self.in_words()}. Set --shape or --inputs.")
        return [stored.entry(name) for name, stored in self._stored.items()]

    def _offer(self, role: str, examples: StoredTensors) -> None:
        if not self:
            self.adopt(examples, f"the {role}'s examples")
        elif self.origin.endswith("examples") and examples.sha256() != self.sha256:
            self._note(f"The {role} has other example inputs. It was given {self.origin} in their place.")

    def _note(self, message: str) -> None:
        if (finding := Finding(kind="inputs", message=message)) not in self.findings:
            self.findings.append(finding)

"""A tensor of a checkpoint, a part of one, and a pair of them."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from bitwatch.probes.files.checkpoints.contents import StoredTensor
from bitwatch.probes.numerics.formats import Array
from bitwatch.probes.weights import values
from bitwatch.probes.weights.names import Label, label_of


@dataclass(eq=False)
class Tensor(StoredTensor):
    position: int = 0
    """Its place in its file."""
    whole: "Tensor | None" = None
    place: tuple[int, ...] = ()
    """Which part of `whole` it is. A part of a part has two numbers."""

    @cached_property
    def known_as(self) -> str:
        """The name by which it is paired. A baseline's tensor may be given the one expected in the candidate."""
        return f"{self.whole.known_as}{list(self.place)}" if self.whole else self.name

    @cached_property
    def label(self) -> Label:
        return self.whole.label.of_part(self.place) if self.whole else label_of(self.known_as)

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        """Its shape, in a form that transposing keeps."""
        return tuple(sorted(self.array.shape))

    @cached_property
    def sample(self) -> Array:
        return values.diagonal(self.array)

    @cached_property
    def is_uniform(self) -> bool:
        """Such values say nothing about which tensor it is."""
        return values.is_uniform(self.array)

    @cached_property
    def digest(self) -> str:
        digest = hashlib.sha256(f"{self.array.dtype} {self.array.shape}".encode())
        for chunk in values.rows(self.array):
            digest.update(chunk.tobytes())
        return digest.hexdigest()


@dataclass(eq=False)
class Link:
    """Two tensors that stand for each other."""

    baseline: Tensor
    candidate: Tensor
    axes: values.Axes | None
    """The order of the baseline's axes that gives the candidate's values. None if no order does."""
    found_in: Tensor | None = None
    """Where the baseline's values are, if they are under the wrong name."""

    @property
    def leaves(self) -> tuple[str, str]:
        return self.baseline.label.leaf, self.candidate.label.leaf


def for_matching(stored: Sequence[StoredTensor]) -> list[Tensor]:
    return [Tensor(**vars(each), position=position) for position, each in enumerate(stored)]

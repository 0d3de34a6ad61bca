"""The candidate's outputs that mismatch, kept so that accepting an alert accepts those outputs and no others."""

import contextlib
import hashlib
import shutil
import zipfile
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path

import numpy as np

from bitwatch.probes.numerics.formats import FORMATS, Array, NumberFormat, type_name
from bitwatch.probes.numerics.tolerance import Tolerance
from bitwatch.probes.result import KeptOutput, Result, Status

ARCHIVE = "mismatched.npz"
MOST_BYTES = 64 << 20
"""Of one result's values. Past it, an output is known only by its hash."""
MOST_SCRATCH_BYTES = 1 << 30
"""More, since a second look lets many of the tensors pass that mismatch at first."""


class Keeper:
    def __init__(self, folder: Path) -> None:
        self._folder, self._values, self._bytes = folder, folder / "values", 0

    def keep(self, candidate: Array, tolerance: Tolerance, precision: NumberFormat | None) -> KeptOutput:
        name = type_name(candidate)
        hashed = hashlib.sha256(repr((name, candidate.shape)).encode())
        if name == "string":
            hashed.update(ascii(candidate.tolist()).encode())
            return KeptOutput(sha256=hashed.hexdigest())
        values = np.ascontiguousarray(candidate, candidate.dtype.newbyteorder("=")).reshape(candidate.shape)
        hashed.update(values.reshape(-1).view("u1").data)
        kept = KeptOutput(sha256=hashed.hexdigest())
        has_default = values.dtype.kind == "c" or (name in FORMATS and FORMATS[name].default_tolerance)
        if tolerance.has_limits or (has_default and not tolerance.exact):
            kept.tolerance = tolerance.model_dump(exclude_defaults=True)
            kept.precision = precision.dtype.name if precision else None
            if values.nbytes <= min(MOST_BYTES, MOST_SCRATCH_BYTES - self._bytes):
                self._bytes += values.nbytes
                self._save(values, self._values / f"{kept.sha256}.npy")
        return kept

    def attach_to(self, result: Result) -> None:
        """A full disk costs only the values, without which an acceptance covers just the same bits."""
        for each in result.comparisons:
            each.kept = each.kept if each.status is Status.MISMATCH else None
        named = {self._values / f"{each.kept.sha256}.npy" for each in result.comparisons if each.kept}
        if sizes := {file: file.stat().st_size for file in named if file.exists()}:
            archive, room = self._folder / f"{result.id}.npz", MOST_BYTES
            with contextlib.suppress(OSError):
                with zipfile.ZipFile(archive, "w") as packed:
                    for file in sorted(sizes, key=lambda file: (sizes[file], file)):
                        room -= sizes[file]
                        if room >= 0:
                            packed.write(file, file.name)
                result.attachments[ARCHIVE] = archive
        shutil.rmtree(self._values, ignore_errors=True)
        self._bytes = 0

    @staticmethod
    def _save(values: Array, file: Path) -> None:
        with contextlib.suppress(OSError):
            file.parent.mkdir(parents=True, exist_ok=True)
            is_numpys_own = values.dtype.type.__module__ == "numpy"  # its files have no name for types such as bfloat16
            plain = values if is_numpys_own else values.view(f"V{values.itemsize}")
            np.save(partial := file.with_name("partial.npy"), plain)
            partial.replace(file)


_KEEPER: ContextVar[Keeper | None] = ContextVar("keeper_of_mismatches", default=None)


@contextlib.contextmanager
def keeping(keeper: Keeper | None) -> Iterator[None]:
    """Every comparison within the block gives it its mismatches, so that no family can forget to."""
    token = _KEEPER.set(keeper)
    try:
        yield
    finally:
        _KEEPER.reset(token)


def kept_output(candidate: Array, tolerance: Tolerance, precision: NumberFormat | None) -> KeptOutput | None:
    keeper = _KEEPER.get()
    return keeper.keep(candidate, tolerance, precision) if keeper else None

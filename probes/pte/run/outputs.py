"""Comparing one method's outputs."""

from collections.abc import Collection, Mapping

import numpy as np

from bitwatch.probes.errors import one_line
from bitwatch.probes.numerics.compare import compare_named
from bitwatch.probes.numerics.formats import FORMATS, Array, type_name
from bitwatch.probes.numerics.tolerance import Tolerance
from bitwatch.probes.result import Comparison, Finding


def compare_outputs(
    method: str, old: Mapping[str, Array], new: Mapping[str, Array], tolerance: Tolerance, bridged: Collection[str]
) -> tuple[list[Comparison], list[Finding]]:
    """Across the kinds of change in `bridged`, which are judged elsewhere, the values are still compared."""
    comparisons, findings = [], []
    for number in dict.fromkeys([*old, *new]):
        name = f"{one_line(method, 80)}[{number}]"
        sides = [{name: side[number]} if number in side else {} for side in (old, new)]
        own = tolerance
        if all(sides):
            left, right = sides[0][name], sides[1][name]
            was = f"{type_name(left)} {list(left.shape)}", f"{type_name(right)} {list(right.shape)}"
            if "shape" in bridged and left.squeeze().shape == right.squeeze().shape:
                right = right.reshape(left.shape)
            if "precision" in bridged and left.dtype != right.dtype:
                left, right, own = _widened(left, right, tolerance)
            if was[0] != was[1] and (left.dtype, left.shape) == (right.dtype, right.shape):
                message = f"{name} is {was[0]} on the baseline and {was[1]} on the candidate. Its values were compared."
                findings.append(Finding(kind="outputs", message=message))
            sides = [{name: left}, {name: right}]
        comparisons += compare_named(sides[0], sides[1], {name: own}.__getitem__)
    return comparisons, findings


def _widened(left: Array, right: Array, tolerance: Tolerance) -> tuple[Array, Array, Tolerance]:
    """In a type that holds both, under the default tolerance of the coarser."""
    limits = [
        FORMATS[type_name(each)].default_tolerance if type_name(each) in FORMATS else None for each in (left, right)
    ]
    if not all(limits):
        return left, right, tolerance
    wide = np.float64 if max(left.itemsize, right.itemsize) == 8 else np.float32
    left, right = left.astype(wide), right.astype(wide)
    if tolerance == Tolerance():
        limit, finite = max(filter(None, limits)), left[np.isfinite(left)].astype(np.float64)
        tolerance = Tolerance(rtol=limit, atol=limit * float(np.sqrt(np.mean(finite**2))) if finite.size else 0.0)
    return left, right, tolerance

"""What the conv should give, worked out in floats on the host."""

import math
from collections.abc import Callable

import numpy as np

from bitwatch.probes.grid.conv import Conv
from bitwatch.probes.grid.details import ReferenceCheck
from bitwatch.probes.grid.spec import Activation, GridSpec
from bitwatch.probes.numerics.formats import Array

# These catch a wrong conv, not a rounding: a card multiplies with fewer bits, and by default sums in bfloat16.
LIMIT, COARSE_LIMIT = 0.1, 0.2
ONE_ELEMENT = 4
"""How many times the limit any one element may be off, against its size plus that of its channel's sums."""


def _sigmoid(values: Array) -> Array:
    result: Array = (1 + np.tanh(values / 2)) / 2
    return result


ACTIVATIONS: dict[Activation, Callable[[Array], Array]] = {
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: np.clip(x, 0, 6),
    "gelu": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "silu": lambda x: x * _sigmoid(x),
    "sigmoid": _sigmoid,
    "tanh": np.tanh,
    "none": lambda x: x,
}


def reference_sums(conv: Conv) -> Array:
    """Before the activation. It goes by image and tap, so that nothing larger than the output is held."""
    geometry = conv.geometry
    _, height, width, channels = geometry.output_shape
    (down, across), groups = geometry.stride, geometry.groups
    taps = conv.weight.reshape(groups, channels // groups, -1, *geometry.kernel).transpose(3, 4, 0, 2, 1).copy()
    output = np.zeros(geometry.output_shape, np.float32)
    for image, result in zip(conv.input, output, strict=True):
        padded = np.pad(image, (geometry.padding[:2], geometry.padding[2:], (0, 0)))
        for row, column in np.ndindex(*geometry.kernel):
            seen = padded[row * geometry.dilation[0] :: down, column * geometry.dilation[1] :: across][:height, :width]
            products = seen.reshape(height * width, groups, -1).transpose(1, 0, 2) @ taps[row, column]
            result += products.transpose(1, 0, 2).reshape(result.shape)
        result += 0 if conv.bias is None else conv.bias
    return output


def check_against(conv: Conv, output: Array, spec: GridSpec) -> ReferenceCheck | None:
    """None if the right output is all zeros, which any device could give."""
    is_coarse = spec.fidelity == "LoFi" or "bfloat8_b" in (spec.dtype, spec.weights_dtype)
    limit = spec.max_reference_error or (COARSE_LIMIT if is_coarse else LIMIT)
    wrong, whole, largest, gross = 0.0, 0.0, 0.0, 0
    with np.errstate(all="ignore"):
        for sums, actual in zip(reference_sums(conv), output, strict=True):
            expected = ACTIVATIONS[spec.activation](sums.astype(np.float64))
            error = np.abs(actual.astype(np.float64) - expected)
            squares = np.square(sums, dtype=np.float64).mean((0, 1))
            sizes = np.abs(expected) + np.sqrt(np.maximum(squares, squares.mean()))
            gross += int(np.count_nonzero(error > ONE_ELEMENT * limit * sizes))
            wrong, whole = wrong + np.square(error).sum(), whole + np.square(expected).sum()
            largest = max(largest, float(error.max()))
        if not whole:
            return None
        relative = float(np.sqrt(wrong / whole))
    if not math.isfinite(relative):
        return ReferenceCheck(relative_error=None, max_abs_error=None, limit=limit, gross_errors=gross, passes=False)
    ok = relative <= limit and not gross
    return ReferenceCheck(relative_error=relative, max_abs_error=largest, limit=limit, gross_errors=gross, passes=ok)

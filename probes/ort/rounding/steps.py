"""What rounding may do to equal inputs, and inputs that leave a quantiser no choice."""

import math

import numpy as np

from bitwatch.probes.numerics.compare import DEFAULT, compare_tensors
from bitwatch.probes.numerics.formats import FORMATS, Array, NumberFormat, type_name
from bitwatch.probes.numerics.tolerance import judge
from bitwatch.probes.ort.rounding.pins import WHOLE_TENSOR
from bitwatch.probes.result import Status

FEW = 0.01
"""The share of values that may be a step apart in any direction."""
RARE = 2e-4
"""The share that last bits alone move across a step, where no value lies on a tie."""
MANY = 0.25
"""The share that may be if they amount to no factor, as where an average or a sum often lands on an exact tie."""
LEAST_FACTOR = 0.01
"""The integer kernel of Softmax is itself off by 1/255."""
CHANCE = 4
"""Standard deviations."""
NEAR_TIE = 1e-3
FLOAT32_LAYER = 1e-5
"""The RMS error, over the values' own, that one layer may make in a model with no coarser rounding."""
FEW_VALUES = 32
_OPENVINO_GROUP = 32
_ONE_STEP = 1.25  # levels that are held in float16 are not evenly spaced


def same_bits(left: Array, right: Array) -> bool:
    number = FORMATS.get(type_name(left))
    if number is None or left.dtype != right.dtype:
        return False
    return np.array_equal(left.view(number.unsigned), right.view(number.unsigned))


def difference(left: Array, right: Array, precision: NumberFormat | None, step: float | None = None) -> str | None:
    """How two tensors differ, if by more than one layer's rounding."""
    number = FORMATS.get(type_name(left))
    if number and (left.dtype, left.shape) == (right.dtype, right.shape):
        if step is not None and (how := beyond_a_step(left, right, step)) is None:
            return None
        if number.default_tolerance:
            is_coarser = precision and (precision.default_tolerance or 0) > number.default_tolerance
            found, broken = judge(left, right, DEFAULT, precision if is_coarser else None)
            if found.nonfinite_mismatches:
                return f"{found.nonfinite_mismatches:,} values differ in being NaN or infinite"
            if broken is None:
                return None
            if step is not None:
                return how
            return f"by up to {found.max_abs_error:.3g}, in values of about {found.baseline_mean_abs:.3g}"
    comparison = compare_tensors(left, right)
    return comparison.reason if comparison.status is Status.MISMATCH else None


def beyond_last_bits(left: Array, right: Array, step: float | None) -> str | None:
    """How two tensors differ, if by more than float32's rounding could make them."""
    if step is None:
        return difference(left.astype(np.float32), right.astype(np.float32), None)
    count = np.count_nonzero(left != right)
    return None if count <= RARE * left.size else f"{count:,} of {left.size:,} quantised values differ"


def relative_errors(baseline: Array, candidate: Array, least_size: float = 0) -> tuple[float, float]:
    """The RMS error and the largest, over the RMS of the values that differ. Masks are equal, and so do not count."""
    differs = (baseline != candidate) & ~(np.isnan(baseline) & np.isnan(candidate))
    if not differs.any():
        return 0, 0
    values = baseline[differs].astype(np.float64)
    with np.errstate(all="ignore"):
        errors = np.abs(candidate[differs] - values) / max(np.sqrt(np.square(values).mean()), least_size)
        return float(np.sqrt(np.square(errors).mean())), float(errors.max())


def is_noise_of(precision: NumberFormat, baseline: Array, candidate: Array) -> bool:
    """After many layers in half precision, a few values may move by far more than its tolerance, but no more do."""
    # A few logits may all be near zero, and then say nothing of the size of the terms that were summed.
    rms, largest = relative_errors(baseline, candidate, least_size=1 if baseline.size <= FEW_VALUES else 0)
    return rms <= (precision.default_tolerance or 0) / 2 and largest <= 0.5


def beyond_a_step(baseline: Array, candidate: Array, step: float) -> str | None:
    """How a static quantiser's results differ, if it is not as last bits in its input would make them."""
    differs = baseline != candidate
    values = baseline[differs].astype(np.float64)
    moves = (candidate[differs] - values) / step
    count = f"{moves.size:,} of {baseline.size:,} quantised values differ"
    if not (largest := np.abs(moves).max(initial=0)) <= _ONE_STEP:
        return f"{count}, by up to {largest:.3g} steps"
    if moves.size <= max(1, FEW * baseline.size):
        return None
    if moves.size > MANY * baseline.size:
        return count
    middle = float(np.median(baseline))
    pulls = moves * step * (values - middle)
    is_chance = abs(np.sign(pulls).sum()) <= CHANCE * math.sqrt(moves.size)
    is_slight = abs(pulls.sum()) <= LEAST_FACTOR * np.square(baseline.astype(np.float64) - middle).sum()
    return None if is_chance or is_slight else f"{count}, mostly in one direction"


def off_the_ties(values: Array, block_size: int) -> Array:
    """Nearly the same values, which every sound kernel quantises alike."""
    if not values.size or not values.ndim or not np.isfinite(values).all():
        return values
    return _nudged(values) if block_size == WHOLE_TENSOR else _on_levels(values, block_size)


def _nudged(values: Array) -> Array:
    """One kernel divides by the scale and another multiplies by its inverse, so a near tie may go either way."""
    low, high = min(float(values.min()), 0), max(float(values.max()), 0)
    scale = (high - low) / 255 or 1
    near = (np.abs(values.astype(np.float64) / scale % 1 - 0.5) < NEAR_TIE) & (values != low) & (values != high)
    return np.where(near, values - np.sign(values) * 4 * NEAR_TIE * scale, values).astype(values.dtype)


def _on_levels(values: Array, block_size: int) -> Array:
    """MatMulNBits may compute in int8 and need not. On values that int8 holds exactly, that makes no difference."""
    width, group = values.shape[-1], min(block_size, _OPENVINO_GROUP)
    rows = np.pad(values.reshape(-1, width).astype(np.float64), ((0, 0), (0, -width % block_size)))
    blocks = rows.reshape(-1, block_size)
    scales = np.abs(blocks).max(axis=1, keepdims=True) / 127
    groups = np.rint(blocks / np.where(scales > 0, scales, 1)).reshape(-1, group)
    # With a full-scale value in each, a kernel that takes smaller groups finds the same scale.
    peaks = np.arange(len(groups)), np.abs(groups).argmax(axis=1)
    groups[peaks] = 127 * np.sign(groups[peaks])
    levels: Array = groups.reshape(blocks.shape) * scales
    return levels.reshape(rows.shape)[:, :width].reshape(values.shape).astype(values.dtype)

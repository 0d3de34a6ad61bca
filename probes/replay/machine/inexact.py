"""Why a value may rightly differ from a GPU's. These flags follow each value through registers and memory."""

import enum

import numpy as np

from bitwatch.probes.numerics.formats import Array


class Inexact(enum.IntFlag):
    APPROXIMATE = 1
    FLOAT_ATOMIC = 2
    MATRIX_UNIT = 4
    ORDER = 8
    """It depends on which thread came first. Such values differ by any amount, so this earns no tolerance."""


TOLERATED = Inexact.APPROXIMATE | Inexact.FLOAT_ATOMIC | Inexact.MATRIX_UNIT

EXACT: Array = np.zeros(1, np.uint8)
"""No flag in any thread. It is told by identity, which keeps the usual case free."""
EXACT.flags.writeable = False


def either(first: Array, second: Array) -> Array:
    if first is EXACT or first is second:
        return second
    return first if second is EXACT else first | second

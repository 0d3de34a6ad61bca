"""A decoder's inputs for one step. bitwatch builds them with this code too, when it runs a step again by itself."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

import numpy as np


def decoder_inputs(
    inputs: Mapping[str, Mapping[str, Any]], tokens: Sequence[int], past: int, state: Mapping[str, Any]
) -> dict[str, Any]:
    """`inputs` says what each one is. The cache holds `past` of the tokens, and `state` what earlier calls gave."""
    return {name: np.asarray(_value(port, tokens, past, state), port["dtype"]) for name, port in inputs.items()}


def _value(port: Mapping[str, Any], tokens: Sequence[int], past: int, state: Mapping[str, Any]) -> Any:
    role, shape, total = port["role"], port["shape"], len(tokens)
    if role in ("CACHE", "CROSS_CACHE") and not past:
        return np.zeros(shape)
    if port["source"]:
        return state[port["source"]]
    rows = {
        "TOKENS": tokens[past:],
        "POSITIONS": range(past, total),
        "TOKEN_TYPES": [0] * (total - past),
        "MASK": [1] * total,
    }
    if role in rows:
        return np.tile(rows[role], [*shape[:-1], 1])
    numbers = {
        "USE_CACHE": past > 0,
        "PAST_LENGTH": past,
        "TOTAL_LENGTH": total,
        "LAST_POSITION": total - 1,
        "LOGITS_TO_KEEP": 1,
    }
    return np.full(shape, numbers[role])

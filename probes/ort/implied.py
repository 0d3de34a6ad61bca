"""Inputs that a case need not give, since the graph implies them: an empty cache, positions, a mask, token types."""

import functools
import re
from collections.abc import Mapping, Sequence

import numpy as np

from bitwatch.probes.numerics.formats import FORMATS, Array
from bitwatch.probes.ort.dimensions import Layout, Role, cache_axis, covers_cache, implied_layout, main_input, role_of
from bitwatch.probes.ort.graph import Port
from bitwatch.probes.ort.model import Hints

_COUNTED = (Role.USE_CACHE, Role.POSITIONS, Role.PAST_LENGTH, Role.TOTAL_LENGTH, Role.LAST_POSITION)


def bookkeeping(role: Role, layout: Layout) -> int | None:
    """The value of an input that only says how long the others are, or that all of them count."""
    total = layout.past + layout.sequence
    return {
        Role.MASK: 1,
        Role.PADDING_MASK: 0,
        Role.USE_CACHE: int(layout.past > 0),
        Role.LENGTH: layout.sequence,
        Role.PAST_LENGTH: layout.past,
        Role.TOTAL_LENGTH: total,
        Role.LAST_POSITION: total - 1,
    }.get(role)


class ImpliedInputs:
    def __init__(self, ports: Sequence[Port], hints: Hints) -> None:
        """`ports` are those that must be fed."""
        self._ports = [port for port in ports if not port.items]
        self._roles = {port.name: role_of(port) for port in self._ports}
        self._main = main_input(self._ports)
        self._caches = [port for port in self._ports if self._roles[port.name] is Role.CACHE]
        self._mask = next((port.name for port in self._ports if covers_cache(port, self._main)), None)
        self._layout = functools.lru_cache(1024)(lambda shapes: implied_layout(self._ports, dict(shapes), hints))
        self.names = {port.name for port in self._ports if self._is_implied(port)}

    def _is_implied(self, port: Port) -> bool:
        role = self._roles[port.name]
        if self._main is None or port.shape is None or port.dtype not in FORMATS:
            return False
        if role is Role.CACHE:  # one of a fixed length cannot be empty
            return isinstance(port.shape[cache_axis(port)], str)
        if role is Role.CROSS_CACHE:  # a merged decoder does not read it on its first call
            return Role.USE_CACHE in self._roles.values()
        if role is Role.MASK:  # the mask of a picture to be painted in is an input like any other
            return self._roles[self._main.name] is Role.TOKENS or bool(re.search("attention|attn", port.name))
        return role in (Role.PADDING_MASK, Role.TOKEN_TYPES, *_COUNTED)

    def missing_from(self, tensors: Mapping[str, Array]) -> dict[str, Array]:
        """Nothing, unless all that the case lacks can be implied."""
        missing = [port for port in self._ports if port.name not in tensors]
        if not missing or any(port.name not in self.names for port in missing):
            return {}
        layout = self._layout(tuple((name, each.shape) for name, each in tensors.items() if name in self._roles))
        mask = tensors.get(self._mask or "")
        # Part of a cache, or a mask that is longer than the tokens, speaks of a history that only the user has.
        has_history = layout.past or (mask is not None and mask.ndim and mask.shape[-1] > layout.sequence)
        if has_history and any(self._roles[port.name] in (Role.CACHE, Role.CROSS_CACHE) for port in missing):
            return {}
        return {port.name: self._value(port, layout, mask).astype(FORMATS[port.dtype].dtype) for port in missing}

    def _value(self, port: Port, layout: Layout, mask: Array | None) -> Array:
        role, shape = self._roles[port.name], layout.shapes[port.name]
        if role is not Role.POSITIONS or not shape:
            return np.full(shape, bookkeeping(role, layout) or 0)
        if self._caches and mask is not None and mask.ndim == 2 and shape[-2:] == (len(mask), layout.sequence):
            # A decoder counts from each row's first real token, wherever padding has put that.
            counted = np.maximum(np.cumsum(mask != 0, axis=-1) - 1, 0)
            if counted.shape[-1] == layout.past + layout.sequence:
                return np.broadcast_to(counted[:, layout.past :], shape)
        return np.broadcast_to(layout.past + np.arange(shape[-1]), shape)

"""Which of a model's symbolic dimensions are a batch or a length, and the shapes that other sizes of them give."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from bitwatch.probes.ort.dimensions import (
    Layout,
    Role,
    cache_axis,
    layout_with,
    main_input,
    role_of,
    sequence_axis,
    symbol_sizes,
)
from bitwatch.probes.ort.graph import Port
from bitwatch.probes.ort.model import Hints

LARGE_SIDE = 32
"""From here on, a length is that of a picture or a sound, whose cost may grow with its square or worse."""
_WIDTHS = re.compile(r"chan|^c$|feature|hidden|embed|head|codebook|class|vocab|_dim$|^dim$|mel", re.IGNORECASE)
_LENGTHS = re.compile(r"seq|len|time|frames", re.IGNORECASE)


class Axes:
    def __init__(self, ports: Sequence[Port], first: Layout, pinned: Collection[str], hints: Hints) -> None:
        """`pinned` names the dimensions and the inputs whose sizes the user has set."""
        self._hints, self._first = hints, first
        self._sizes = symbol_sizes(ports, first.shapes)
        fixed = {*pinned, *(dim for port in ports if port.name in pinned for dim in port.shape or ())}
        self.ports = [
            replace(port, shape=first.shapes[port.name]) if port.shape is None or port.name in pinned else port
            for port in ports
        ]
        kinds = [pair for port in self.ports for pair in self._kinds(port) if pair[0] in self._sizes]
        fixed |= {symbol for symbol, kind in kinds if kind == "width"}
        self.batches = {symbol for symbol, kind in kinds if kind == "batch"} - fixed
        named_batches = {symbol for symbol, kind in kinds if kind == "batch"}
        self.lengths = [symbol for symbol in dict(kinds) if symbol not in fixed | named_batches]
        pasts = [port.shape[cache_axis(port)] for port in self.ports if role_of(port) is Role.CACHE and port.shape]
        self.has_cache = bool(pasts)
        self.cache_grows = bool(pasts) and all(isinstance(dim, str) and dim not in pinned for dim in pasts)
        main = main_input(self.ports)
        self._sequence = main.shape[sequence_axis(main)] if main and main.shape else None

    @property
    def has_several_lengths(self) -> bool:
        """Axes with no name may have to be equal, though each has a symbol of its own."""
        return len(self.lengths) > 1 and not any("[" in symbol or "unk__" in symbol for symbol in self.lengths)

    def size_of(self, symbol: str) -> int:
        """In the first case."""
        return self._sizes[symbol]

    def layout(self, batch: int | None, length: int | None, past: int | None, uneven: bool = False) -> Layout:
        """None keeps the first case's. With a filled cache, only the new tokens take `length`."""
        sizes = dict(self._sizes) | (dict.fromkeys(self.batches, batch) if batch is not None else {})
        past = self._first.past if past is None or not self.cache_grows else past
        for number, symbol in enumerate(self.lengths):
            if past and self.cache_grows:
                sizes[symbol] = (length or 1) if symbol == self._sequence else sizes[symbol]
            elif length is not None:
                sizes[symbol] = length + (2 * number if uneven else 0)
        return layout_with(self.ports, sizes, self._hints, past if self.has_cache else None)

    def in_proportion(self, length: int, is_longest: bool) -> int:
        """A length that suits tokens, as one that suits this model."""
        usual = max((self._sizes[symbol] for symbol in self.lengths), default=0)
        if usual < LARGE_SIDE:
            return length
        return usual + 3 if is_longest else (usual // 2) | 1

    def _kinds(self, port: Port) -> Iterator[tuple[str, str]]:
        role, shape = role_of(port), port.shape or ()
        demanded = {axis % len(shape) for axis in port.usage.sizes if shape}
        for axis, dim in enumerate(shape):
            if isinstance(dim, int) or (role is Role.CACHE and axis == cache_axis(port)):
                continue
            name = "" if "[" in dim or dim.lower().startswith(f"{port.name.lower()}_dynamic") else dim
            size = self._first.shapes[port.name][axis]
            is_channels = role is Role.OTHER and len(shape) == 4 and axis in (1, 3) and size == 3
            is_head = role in (Role.CACHE, Role.CROSS_CACHE) and axis not in (0, cache_axis(port))
            is_hinted = axis > 1 and size in (self._hints.hidden_size, self._hints.num_codebooks)
            if axis in demanded or is_channels or is_head or is_hinted:
                yield dim, "width"
            elif "batch" in name.lower() or (axis == 0 and not _LENGTHS.search(name) and (len(shape) > 1 or size == 1)):
                yield dim, "batch"
            elif _WIDTHS.search(name) and not _LENGTHS.search(name):
                yield dim, "width"
            else:
                yield dim, "length" if size > 1 or dim == self._main_symbol(port) or _LENGTHS.search(name) else "width"

    def _main_symbol(self, port: Port) -> object:
        return port.shape[sequence_axis(port)] if port.shape and role_of(port) is Role.TOKENS else None


def layout_of(shapes: Mapping[str, Sequence[int]], ports: Sequence[Port]) -> Layout:
    """Of a case that the user gave."""
    own = {port.name: tuple(shapes[port.name]) for port in ports}
    main = main_input(ports)
    past = next((own[port.name][cache_axis(port)] for port in ports if role_of(port) is Role.CACHE), 0)
    return Layout(None, own, past, own[main.name][sequence_axis(main)] if main else 1)

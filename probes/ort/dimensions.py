"""What each input of a graph is for, and the sizes to give it."""

import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from bitwatch.probes.errors import UserError
from bitwatch.probes.numerics.formats import FORMATS
from bitwatch.probes.ort.graph import Dim, Port
from bitwatch.probes.ort.model import Hints
from bitwatch.probes.ort.spec import OrtSpec

DEFAULT_SIZE = 8
FILLED_CACHE = 8
IMAGE_SIDE = 224
LATENT_SIDE = 32
WHISPER_FRAMES = 3000  # its position table has no other length
SAMPLE_RATE = 16_000


class Role(Enum):
    CACHE = auto()
    CROSS_CACHE = auto()
    """Keys and values of an encoder's output, which do not grow."""
    USE_CACHE = auto()
    MASK = auto()
    PADDING_MASK = auto()
    """True means ignore, unlike in other masks."""
    POSITIONS = auto()
    TOKEN_TYPES = auto()
    TOKENS = auto()
    PAST_LENGTH = auto()
    LAST_POSITION = auto()
    TOTAL_LENGTH = auto()
    LENGTH = auto()
    SAMPLE_RATE = auto()
    FACTOR = auto()
    WAVEFORM = auto()
    OTHER = auto()


# The first row that fits decides: a pattern for the name, and the kinds of number that the role can have.
_BY_NAME = (
    (Role.USE_CACHE, r"use_cache", "bool int"),
    (Role.PADDING_MASK, r"key_padding_mask", "bool"),
    (Role.MASK, r"mask(?!ed)", "bool int uint float"),
    (Role.POSITIONS, r"position|pos_ids|input_pos", "int uint"),
    (Role.TOKEN_TYPES, r"token_type|segment_ids", "int uint"),
    (Role.LAST_POSITION, r"seqlens_k", "int"),
    (Role.PAST_LENGTH, r"(past|cache).*len", "int"),
    (Role.TOTAL_LENGTH, r"total.*len", "int"),
    (Role.LENGTH, r"(^|_)(seq)?len(gth)?s?$", "int"),
    (Role.SAMPLE_RATE, r"^sr$|sampl\w+_rate", "int"),
    (Role.TOKENS, r"ids$|token|codes|phonemes", "int"),
    (Role.FACTOR, r"^(speed|scales?|temperature)$", "float"),
    (Role.WAVEFORM, r"^(input_values|audio|audio_signal|wav|waveforms?|speech)$", "float"),
)


def role_of(port: Port) -> Role:
    name, rank = port.name.lower(), len(port.shape or ())
    # Time-series models have a rank-3 `past_values` that is no cache.
    named_cache = re.search(r"past|cache", name) and "mask" not in name and (rank > 3 or (rank == 3 and "key" in name))
    if named_cache or (port.usage.is_cache and rank > 3):
        return Role.CROSS_CACHE if re.search(r"encoder|cross", name) else Role.CACHE
    kind = FORMATS[port.dtype].kind if port.dtype in FORMATS else ""
    fitting = (role for role, pattern, kinds in _BY_NAME if kind in kinds.split() and re.search(pattern, name))
    role = next(fitting, Role.OTHER)
    channels = port.usage.sizes.get(1) or (port.shape or ())[1] if rank > 2 else 1
    # With many channels, "audio" is a spectrogram.
    return Role.OTHER if role is Role.WAVEFORM and isinstance(channels, int) and channels > 2 else role


def main_input(ports: Iterable[Port]) -> Port | None:
    """The input whose length is the sequence length."""
    preferred = ["decoder_input_ids", "decoder_inputs_embeds", "input_ids", "inputs_embeds"]
    choices = [port for port in ports if port.shape and role_of(port) in (Role.TOKENS, Role.WAVEFORM, Role.OTHER)]
    return min(
        choices,
        key=lambda port: (
            preferred.index(port.name) if port.name in preferred else len(preferred),
            "encoder" in port.name,
            len(port.shape or ()) < 2,
        ),
        default=None,
    )


def sequence_axis(port: Port) -> int:
    shape = port.shape or ()
    named = (axis for axis, dim in enumerate(shape) if re.search(r"seq|len|time|frames", str(dim), re.IGNORECASE))
    return next(named, len(shape) - 1 if role_of(port) in (Role.TOKENS, Role.POSITIONS) else min(1, len(shape) - 1))


def cache_axis(port: Port) -> int:
    shape = port.shape or ()
    named = (axis for axis, dim in enumerate(shape) if re.match(r"(?!.*(\[|batch|head)).*(past|seq|len)", str(dim)))
    return next(named, len(shape) - 2)


def covers_cache(port: Port, main: Port | None) -> bool:
    """Whether a mask spans the cache and the new tokens, as opposed to an encoder's input or a picture."""
    beside_decoder = main is not None and main.name.startswith("decoder_") and "decoder" not in port.name
    return (
        role_of(port) is Role.MASK
        and bool(port.shape)
        and not (beside_decoder or re.search("encoder|cross|image|pixel|audio", port.name))
    )


@dataclass(frozen=True)
class Layout:
    """The shapes of one set of inputs."""

    name: str | None
    shapes: dict[str, tuple[int, ...]]
    past: int
    sequence: int
    is_swept: bool = False

    @property
    def elements(self) -> int:
        return sum(math.prod(max(size, 1) for size in shape) for shape in self.shapes.values())


def choose_layouts(declared: Sequence[Port], spec: OrtSpec, hints: Hints) -> list[Layout]:
    """One for each size of a sweep. With no sweep one, or two for a KV cache that can be both empty and filled."""
    layouts = []
    for sizes in itertools.product(*spec.dims.values()):
        dims = dict(zip(spec.dims, sizes, strict=True))
        found = _layouts_at(declared, dims, spec, hints)
        # In a model of parts, a swept dimension may be another part's.
        own = {dim for port in declared for dim in port.shape or ()}
        if name := ", ".join(f"{dim}={dims[dim]}" for dim in spec.swept if dim in own):
            lengths = {port.shape[cache_axis(port)] for port in declared if role_of(port) is Role.CACHE and port.shape}
            found = [replace(found[0 if lengths.isdisjoint(dims) else -1], name=name, is_swept=True)]
        layouts += [each for each in found if each not in layouts]
    return layouts


def _layouts_at(declared: Sequence[Port], dims: Mapping[str, int], spec: OrtSpec, hints: Hints) -> list[Layout]:
    fixed = dict(dims)
    ports = [_with_given_shape(port, spec.shapes.get(port.name), fixed) for port in declared]
    cache = next((port for port in ports if role_of(port) is Role.CACHE and port.shape), None)
    if cache is None or cache.shape is None:
        return [_Sizer(ports, fixed, hints, past=None).layout(None)]
    length = cache.shape[cache_axis(cache)]
    filled = length if isinstance(length, int) else fixed.get(length, FILLED_CACHE)
    pasts = {"empty cache": 0, "filled cache": filled}
    if isinstance(length, int) or not filled:
        pasts = {"filled cache" if filled else "empty cache": filled}
    elif spec.kv_cache != "both":
        pasts = {name: past for name, past in pasts.items() if name.startswith(spec.kv_cache)}
    sizers = {name: _Sizer(ports, fixed, hints, past) for name, past in pasts.items()}
    layouts = [sizer.layout(name) for name, sizer in sizers.items()]
    # Attention kernels accept a mask that is too short, and then ignore the cache.
    grows = any(
        isinstance(port.shape[cache_axis(port)], str) for port in declared if port.name == cache.name and port.shape
    )
    masks = [port.name for port in ports if covers_cache(port, main_input(ports))] if grows else []
    wrong = [name for name in masks for each in layouts if each.shapes[name][-1] != each.past + each.sequence]
    if wrong := wrong or sorted(sizers[next(iter(sizers))].derived_symbols() & set(spec.dims)):
        raise UserError(
            f'"{wrong[0]}" fixes the length of the mask, which must be that of the cache plus the sequence. '
            "Set those two with dims and leave the mask to follow, or make them add up with kv_cache = filled."
        )
    return layouts


def implied_layout(ports: Sequence[Port], given: Mapping[str, Sequence[int]], hints: Hints) -> Layout:
    """The shapes that go with those of the inputs that a case gives."""
    caches = [port for port in ports if role_of(port) is Role.CACHE and port.shape]
    past = next((given[port.name][cache_axis(port)] for port in caches if port.name in given), 0)
    fixed, main = symbol_sizes(ports, given), main_input(ports)
    if main and len(given.get(main.name, ())) > 1 and sequence_axis(main):
        for port in ports:  # an exporter may give each input's batch another name
            if port.shape and len(port.shape) > 1 and isinstance(port.shape[0], str):
                fixed.setdefault(port.shape[0], given[main.name][0])
    return _Sizer(ports, fixed, hints, past if caches else None).layout(None)


def layout_with(ports: Sequence[Port], sizes: Mapping[str, int], hints: Hints, past: int | None) -> Layout:
    """`sizes` are of symbols. `past` is None for a model with no KV cache."""
    return _Sizer(ports, sizes, hints, past).layout(None)


def prefill_layouts(ports: Sequence[Port], filled: Layout, hints: Hints) -> list[Layout]:
    """The calls that take a KV cache from empty to a layout's length: one, or many if the sequence is fixed."""
    main = main_input(ports)
    lengths = [port.shape[cache_axis(port)] for port in ports if role_of(port) is Role.CACHE and port.shape]
    if not (main and main.shape and filled.past) or any(isinstance(each, int) for each in lengths):
        return []
    dim = main.shape[sequence_axis(main)]
    step = filled.past if isinstance(dim, str) else dim
    if not step or filled.past % step:
        return []
    fixed = symbol_sizes(ports, filled.shapes) | {str(dim): step}
    return [_Sizer(ports, fixed, hints, past).layout(None) for past in range(0, filled.past, step)]


def symbol_sizes(ports: Sequence[Port], shapes: Mapping[str, Sequence[int]]) -> dict[str, int]:
    """The sizes that these shapes give to symbols, but for the axes whose size follows from their role."""
    main, found = main_input(ports), dict[str, int]()
    for port in ports:
        role, declared = role_of(port), port.shape or ()
        is_counted = role in (Role.POSITIONS, Role.TOKEN_TYPES) or covers_cache(port, main)
        by_role = cache_axis(port) if role is Role.CACHE else len(declared) - 1 if is_counted else None
        for axis, (dim, size) in enumerate(zip(declared, shapes.get(port.name, ()), strict=False)):
            if isinstance(dim, str) and axis != by_role:
                found.setdefault(dim, size)
    return found


def _with_given_shape(port: Port, given: list[int] | None, fixed: dict[str, int]) -> Port:
    """Also notes in `fixed` the symbols that the given shape settles."""
    if given is None:
        if port.shape is None:
            raise UserError(
                f'the model gives no shape for "{port.name}". Set one with shapes (--shape), or give inputs.'
            )
        return port
    if not fits(port, given):
        raise UserError(f"the shape {given} does not fit the input {port.described}. Correct it.")
    for dim, size in zip(port.shape or (), given, strict=False):
        if isinstance(dim, str):
            fixed.setdefault(dim, size)
    return replace(port, shape=tuple(given))


def fits(port: Port, shape: Sequence[int]) -> bool:
    if port.shape is None:
        return True
    pairs = zip(port.shape, shape, strict=False)
    return len(port.shape) == len(shape) and all(isinstance(dim, str) or dim == size for dim, size in pairs)


class _Sizer:
    def __init__(self, ports: Sequence[Port], fixed: Mapping[str, int], hints: Hints, past: int | None) -> None:
        self.ports, self.hints, self.past = ports, hints, past
        self.main = main_input(ports)
        self.symbols = dict(fixed)
        # A size that weights demand goes before a guess for the same symbol on another input.
        for port in ports:
            for axis, size in port.usage.sizes.items():
                if port.shape and axis < len(port.shape) and isinstance(dim := port.shape[axis], str):
                    self.symbols.setdefault(dim, size)
        # With a filled cache the model takes one step: many exports, and older attention kernels, accept no more.
        self.sequence = 1 if past else DEFAULT_SIZE
        if self.main is not None:
            self.sequence = self._size(self.main, sequence_axis(self.main))

    def layout(self, name: str | None) -> Layout:
        shapes = {
            port.name: tuple(self._size(port, axis) for axis in range(len(port.shape or ()))) for port in self.ports
        }
        return Layout(name, shapes, self.past or 0, self.sequence)

    def derived_symbols(self) -> set[str]:
        """Symbols that stand only for the mask's length."""
        axes = [(dim, self._is_total(port, axis)) for port in self.ports for axis, dim in enumerate(port.shape or ())]
        return {str(dim) for dim, total in axes if total} - {str(dim) for dim, total in axes if not total}

    def _is_total(self, port: Port, axis: int) -> bool:
        return self.past is not None and covers_cache(port, self.main) and axis == len(port.shape or ()) - 1

    def _size(self, port: Port, axis: int) -> int:
        dim = (port.shape or ())[axis]
        if isinstance(dim, int):
            return dim
        # These two go by role, never by symbol: exporters give the cache, mask and sequence one name as often as not.
        if role_of(port) is Role.CACHE and axis == cache_axis(port):
            return self.past or 0
        if self._is_total(port, axis):
            return (self.past or 0) + self.sequence
        if dim not in self.symbols:
            self.symbols[dim] = self._hinted(port, axis, dim.lower()) or self._guess(port, axis, dim.lower())
        return self.symbols[dim]

    def _hinted(self, port: Port, axis: int, symbol: str) -> int | None:
        role, rank = role_of(port), len(port.shape or ())
        if role in (Role.CACHE, Role.CROSS_CACHE):
            return {rank - 3: self.hints.num_kv_heads, rank - 1: self.hints.head_dim}.get(axis) if axis else None
        if "codebook" in symbol or (role is Role.TOKENS and rank == 3 and axis == 1 and "[" in symbol):
            return self.hints.num_codebooks
        return self.hints.hidden_size if axis == rank - 1 and re.search("embeds|hidden", port.name) else None

    def _guess(self, port: Port, axis: int, symbol: str) -> int:
        role, rank = role_of(port), len(port.shape or ())
        # A name made from the input's own, such as length_dynamic_axes_1, says nothing about the axis.
        symbol = "" if "[" in symbol or symbol.startswith(f"{port.name.lower()}_dynamic") else symbol
        sequence_like = re.search(r"seq|len|time|frames", symbol)
        one_for_each_item = role is Role.LENGTH or re.fullmatch("timesteps?", port.name)
        if "batch" in symbol or (axis == 0 and (one_for_each_item or (rank > 1 and not sequence_like))):
            return 1
        if role is Role.WAVEFORM:
            return (self.hints.sample_rate or SAMPLE_RATE) if axis == rank - 1 else 1
        if port.name == "input_features" and axis == 2 and self._size(port, 1) in (80, 128):
            return WHISPER_FRAMES
        if role is Role.OTHER and rank == 4 and not sequence_like:
            return _image_size([self.symbols.get(str(dim), dim) for dim in port.shape or ()], axis, symbol)
        follows_main = role in (Role.POSITIONS, Role.TOKEN_TYPES, Role.TOKENS) or port is self.main
        if (
            follows_main
            and axis == sequence_axis(port)
            and not (self.main and self.main.name == f"decoder_{port.name}")
        ):
            return self.sequence
        if covers_cache(port, self.main):
            return 1 if rank == 4 and axis == 1 else self.sequence
        return DEFAULT_SIZE


def _image_size(shape: Sequence[Dim], axis: int, symbol: str) -> int:
    channels_last = (shape[3] in (1, 3, 4) and shape[1] not in (1, 3, 4)) or re.fullmatch(
        "c|.*chan.*", str(shape[3]), re.IGNORECASE
    )
    if "chan" in symbol or axis == (3 if channels_last else 1):
        return 3
    # More channels than a picture has means a latent or a feature map, whose attention would not fit at full size.
    return LATENT_SIDE if not channels_last and isinstance(shape[1], int) and shape[1] > 3 else IMAGE_SIDE

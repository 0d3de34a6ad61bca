"""Recognising what an input is for, from the names that exporters use and from how the graph reads it."""

import re
from collections.abc import Iterable
from enum import Enum, auto

from bitwatch.probes.numerics.formats import FORMATS
from bitwatch.probes.ort.graph import Port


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

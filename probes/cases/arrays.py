"""Inputs that come as Python values: from a caller, or from a line of JSON."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from bitwatch.probes.errors import UserError, one_line
from bitwatch.probes.numerics.formats import FORMATS, Array, type_name


def as_tensors(values: Mapping[Any, Any], place: str) -> dict[str, Array]:
    """A sequence becomes `name[0]`, `name[1]` and so on, and a map `name.keys` and `name.values`, as outputs do."""
    tensors: dict[str, Array] = {}
    for name, value in values.items():
        if isinstance(value, Mapping):
            parts = {f"{name}.keys": list(value), f"{name}.values": list(value.values())}
        elif isinstance(value, list | tuple) and _is_sequence(value):
            parts = {f"{name}[{position}]": item for position, item in enumerate(value)}
        else:
            parts = {str(name): value}
        tensors |= {key: _as_array(part, f'{place}: "{one_line(key, 80)}"') for key, part in parts.items()}
    return tensors


def _is_sequence(items: list[Any] | tuple[Any, ...]) -> bool:
    """Arrays, or lists of different lengths. Any other nest of lists is one tensor."""
    if items and all(isinstance(item, list | tuple) for item in items):
        return len({len(item) for item in items}) > 1
    return any(getattr(item, "ndim", 0) for item in items)


def _as_array(value: Any, subject: str) -> Array:
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise UserError(f"{subject} is not an array: {one_line(error, 160)} Give a numpy array.") from None
    if array.dtype.hasobject and all(isinstance(item, str) for item in array.flat):
        return array.astype(str)
    if array.dtype.hasobject or type_name(array) not in (*FORMATS, "string", "complex64", "complex128"):
        raise UserError(f"{subject} holds something other than numbers or text. Give an array of one of those.")
    return array


def save_arrays(values: Mapping[Any, Any], file: Path) -> Path:
    """As a .npz file, which every family reads. np.savez would take an input named `file` for its own argument."""
    if not values:
        raise UserError(f"{file.stem} is empty. Give each input's array under its name.")
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in as_tensors(values, file.stem).items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                # A .npy file cannot tell one 8-bit float from another, and float32 holds them all.
                np.save(member, array.astype(np.float32) if type_name(array).startswith("float8") else array)
    return file

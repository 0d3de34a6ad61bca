"""For child scripts that run a user's PyTorch module. An environment with torch may lack numpy, so this uses none."""

from __future__ import annotations

import ctypes
import inspect
from pathlib import Path
from typing import Any

import torch

from bitwatch.probes.runtimes.child_loop import Unsupported, load_script, write_bytes


def imported(path: str, function: str, folders: list[str]) -> Any:
    """What `function`, which may have dots, names in the file. `folders` are searched for the file's own imports."""
    importing = load_script(Path(__file__).with_name("child_imports.py"))
    importing.search_in(folders)
    found = importing.load_file(Path(path))
    for name in function.split("."):
        if not hasattr(found, name):
            raise Unsupported(f'{path} has no "{function}"')
        found = getattr(found, name)
    return found


def needs_no_arguments(model: Any) -> bool:
    """Whether it builds a model, as against being one."""
    if not (inspect.isfunction(model) or inspect.isclass(model)):
        return False
    parameters = inspect.signature(model).parameters.values()
    # A function of *inputs computes, but a module's class inherits such a constructor.
    optional = {inspect.Parameter.VAR_KEYWORD, inspect.Parameter.VAR_POSITIONAL if inspect.isclass(model) else None}
    return all(each.default is not each.empty or each.kind in optional for each in parameters)


def float_type_of(model: Any) -> Any:
    """That of its weights, which may be wider than its export's. None if they have several."""
    types = {each.dtype for each in getattr(model, "parameters", list)() if each.is_floating_point()}
    return types.pop() if len(types) == 1 else None


def read(entry: dict[str, Any], float_type: Any = None) -> Any:
    data, dtype = bytearray(Path(entry["file"]).read_bytes()), getattr(torch, entry["dtype"], None)
    if not isinstance(dtype, torch.dtype):
        raise Unsupported(f'PyTorch has no tensor for "{entry["name"]}", which is a {entry["dtype"]}')
    tensor = (torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)).reshape(entry["shape"])
    return tensor.to(float_type) if float_type and tensor.is_floating_point() else tensor


def write(name: str, value: Any, folder: str) -> dict[str, Any]:
    if isinstance(value, (bool, int, float)):
        value = torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
    if not isinstance(value, torch.Tensor):
        raise Unsupported(f"a {type(value).__name__} cannot be compared. Return tensors and numbers")
    dense = value.detach().cpu().contiguous()
    size = dense.numel() * dense.element_size()
    data = (ctypes.c_char * size).from_address(dense.data_ptr()) if size else b""
    last = value.dim() == 4 and not value.is_contiguous() and value.is_contiguous(memory_format=torch.channels_last)
    entry = write_bytes(name, str(value.dtype).rpartition(".")[2], value.shape, data, folder)
    return {**entry, "channels_last": last}

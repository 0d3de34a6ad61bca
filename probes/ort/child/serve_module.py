"""Holds the PyTorch module that an ONNX model was exported from, and feeds it that model's inputs."""

from __future__ import annotations

import dataclasses
import gc
import inspect
import os
import random
import re
import sys
import traceback
from pathlib import Path
from typing import Any, Iterator, Mapping

from bitwatch.probes.runtimes.child_loop import BaseServer, Unsupported, load_script, location_of

PROBES = Path(__file__).parents[2]
CACHE = "past_key_values"
CACHE_INPUT = re.compile(r"past_key_values\.(\d+)\.(key|value)")
# Inputs that only an export has.
EXPORT_ONLY = ("use_cache_branch",)


class MistakeError(Exception):
    """The function is not what the side needs, which says nothing of the model."""


class Server(BaseServer):
    def hello(self) -> dict[str, Any]:
        import torch

        self.torch, self.eager = torch, load_script(PROBES / "runtimes" / "child_torch.py")
        torch.set_grad_enabled(False)
        gc.freeze()
        gc.enable()  # nothing is timed here, and a module's cycles would pile up over many cases
        return {"version": str(torch.__version__), "location": location_of(torch)}

    def load(self, path: str, function: str, part: str | None, folders: list[str], seed: int) -> dict[str, Any]:
        sys.stdin = Path(os.devnull).open()  # noqa: SIM115 - the user's code must not read our requests
        random.seed(seed)
        self.torch.manual_seed(seed)
        try:
            model = self.eager.imported(path, function, folders)
        except (Unsupported, SyntaxError) as error:
            raise MistakeError(f"{error}. Correct the file, or the side.") from None
        if self.eager.needs_no_arguments(model):
            model = model()
        if isinstance(model, (tuple, list)) and len(model) == 2:  # with the example inputs of its export
            model = model[0]
        if part is not None:
            if not isinstance(model, (Mapping, self.torch.nn.ModuleDict)) or part not in model:
                raise MistakeError("for a model in parts, return a dict with a module under each part's name.")
            model = model[part]
        if not callable(model):
            raise MistakeError(f"it gave a {type(model).__name__}. Have it return the module.")
        if isinstance(model, self.torch.nn.Module):
            for module in model.modules():  # what torch.export makes refuses eval()
                module.training = False
        self.model, self.float_type = model, self.eager.float_type_of(model)
        self.device = next((each.device for each in getattr(model, "parameters", list)()), None)
        return {}

    def feed(self, inputs: list[dict[str, Any]]) -> dict[str, Any]:
        tensors = {each["name"]: self.eager.read(each, self.float_type).to(self.device) for each in inputs}
        try:
            signature = inspect.signature(getattr(self.model, "forward", self.model))
        except (ValueError, TypeError):  # a traced module has none
            self.positional, self.named = list(tensors.values()), {}
            return {}
        if CACHE in signature.parameters:
            tensors = self._with_cache(tensors)
        self.positional, self.named = _arguments(signature, tensors)
        return {}

    def _with_cache(self, tensors: dict[str, Any]) -> dict[str, Any]:
        """An export has a tensor for each layer's keys and values, where the module takes one object."""
        layers = sorted({int(found[1]) for found in map(CACHE_INPUT.fullmatch, tensors) if found})
        if not layers:
            return tensors
        pairs = tuple(tuple(tensors.pop(f"{CACHE}.{layer}.{kind}") for kind in ("key", "value")) for layer in layers)
        if not any(each.__module__.startswith("transformers.") for each in type(self.model).__mro__):
            return {**tensors, CACHE: pairs}
        import transformers

        cache = transformers.DynamicCache()
        for layer, (keys, values) in enumerate(pairs):
            if keys.numel():
                cache.update(keys, values, layer)
        return {**tensors, CACHE: cache}

    def run(self, folder: str, **_: Any) -> dict[str, Any]:
        leaves = dict(_leaves("", self.model(*self.positional, **self.named)))
        return {"outputs": [self.eager.write(name or "0", value, folder) for name, value in leaves.items()]}

    def describe_error(self, error: Exception) -> dict[str, Any]:
        if isinstance(error, (MistakeError, Unsupported)):
            return {"error": str(error), "mistake": isinstance(error, MistakeError)}
        frames = traceback.extract_tb(error.__traceback__)
        own = [each for each in frames if not each.filename.startswith((str(PROBES), "<"))]
        own = [each for each in own if "-packages" not in each.filename]
        where = f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
        missing = error.name if isinstance(error, ModuleNotFoundError) else None
        return {"error": f"{type(error).__name__}: {error}{where}", "missing": missing and missing.partition(".")[0]}


def _arguments(signature: inspect.Signature, tensors: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """Inputs that are named after parameters go to those, and the rest, in order, to the parameters that are left."""
    parameters, kind = signature.parameters, inspect.Parameter
    kinds = {each.kind for each in parameters.values()}
    names = [name for name, each in parameters.items() if each.kind in (kind.POSITIONAL_OR_KEYWORD, kind.KEYWORD_ONLY)]
    named = {name: tensor for name, tensor in tensors.items() if name in names}
    rest = {name: tensor for name, tensor in tensors.items() if name not in named and name not in EXPORT_ONLY}
    free = [name for name in names if name not in named]
    lacks_one = any(parameters[name].default is kind.empty for name in free)
    positional = []
    if kind.VAR_KEYWORD in kinds and not lacks_one and (named or kinds == {kind.VAR_KEYWORD}):
        named.update(rest)
    elif not named:
        positional = list(rest.values())
    elif len(rest) <= len(free):
        named.update(zip(free, rest.values()))
    else:
        positional = list(tensors.values())
        named = {}
    try:
        signature.bind(*positional, **named)
    except TypeError as error:
        raise MistakeError(
            f"the module takes ({', '.join(parameters)}), and the ONNX model's inputs are ({', '.join(tensors)}): "
            f"{error}. Wrap it in a module that takes those, by name or in that order."
        ) from None
    return positional, named


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """In the order in which an exporter flattens them, each named by its path, and a cache as optimum names it."""
    items: Any
    if hasattr(value, "get_seq_length"):  # one of transformers' caches, or in its older releases the tuple below
        layers = getattr(value, "layers", None)
        name, value = CACHE, value if layers is None else [(layer.keys, layer.values) for layer in layers]
    if name == CACHE and value is not None:
        for number, layer in enumerate(value):
            kinds = (
                ("key", "value")
                if len(layer) == 2
                else ("decoder.key", "decoder.value", "encoder.key", "encoder.value")
            )
            yield from ((f"present.{number}.{kind}", each) for kind, each in zip(kinds, layer))
        return
    if isinstance(value, Mapping):
        items = value.items()
    elif dataclasses.is_dataclass(value):
        items = ((each.name, getattr(value, each.name)) for each in dataclasses.fields(value))
    elif isinstance(value, (tuple, list)):
        items = zip(getattr(value, "_fields", range(len(value))), value)
    else:
        yield from () if value is None else [(name, value)]
        return
    for key, item in items:
        yield from _leaves(f"{name}.{key}" if name else str(key), item)

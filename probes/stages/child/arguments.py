"""What a side's function or module is called with."""

from __future__ import annotations

import contextlib
import inspect
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

_DEVICE_NAMES = ("device", "dev", "mesh_device")
_SHAPE_NAMES = ("INPUT_SHAPE", "SHAPE", "input_shape")
_STARRED = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


class Arguments:
    """`side` is the Server, and `namespace` the globals of the side's file."""

    def __init__(self, side: Any, namespace: Mapping[str, Any], seed: int, given: bool, library: str | None) -> None:
        self._side, self._namespace, self._seed, self._given, self._library = side, namespace, seed, given, library
        self.other_library: str | None = None
        """The one to try next, if the choice between numpy and torch was a guess."""

    def call(self, function: Any) -> Any:
        parameters, source = _parameters(function), _source(function)
        values = {each.name: make() for each in parameters if (make := self._by_name(each, source))}
        rest = [each for each in parameters if each.name not in values]
        if inspect.isclass(function):
            if needed := [each.name for each in rest if _is_required(each)]:
                self._side.refuse(f"is a class that needs {', '.join(needed)}. Name a function that builds it")
        else:
            device = next((values[name] for name in _DEVICE_NAMES if name in values), None)
            for parameter, entry in self._inputs_for(rest, None, source):
                values[parameter.name] = self._converted(entry, parameter, source, device)
        return _call(function, parameters, values)

    def wants_device(self, function: Any) -> bool:
        source = _source(function)
        return any(self._by_name(each, source) == self._side.devices.ours for each in _parameters(function))

    def for_module(self, model: Any, examples: Any) -> Callable[[], Any]:
        """Its call, with all ready, so that only the call itself is hooked."""
        modules, tensors = self._side.modules, self._side.tensors
        if examples is None:
            examples = getattr(model, "example_inputs", getattr(model, "example_input_array", None))
        if examples is not None:
            return self._with_examples(model, examples() if callable(examples) else examples)
        inner = modules.unwrapped(model)
        parameters = _parameters(inner.forward)
        weights = modules.float_type(model)
        place = next((each.device for each in model.parameters()), "cpu")

        def convert(entry: dict[str, Any]) -> Any:
            tensor = tensors.as_torch(entry).to(place)
            return tensor.to(weights) if weights and tensor.is_floating_point() else tensor

        pairs = self._inputs_for(parameters, model)
        values = {parameter.name: _each(entry, parameter, convert) for parameter, entry in pairs}
        return lambda: _call(model, parameters, values)

    def _with_examples(self, model: Any, examples: Any) -> Callable[[], Any]:
        """Both sides get the first examples that either gave, each in the structure of its own."""
        torch = sys.modules["torch"]
        tree = torch.utils._pytree
        positional = tuple(examples) if isinstance(examples, (tuple, list)) else (examples,)
        flat, nesting = tree.tree_flatten(((), dict(examples)) if isinstance(examples, Mapping) else (positional, {}))
        flat = [torch.from_numpy(each) if isinstance(each, np.ndarray) else each for each in flat]
        places = [at for at, each in enumerate(flat) if isinstance(each, torch.Tensor)]
        names = list(examples) if isinstance(examples, Mapping) and len(examples) == len(flat) else range(len(flat))
        own = [{**self._side.files.write(flat[at]), "name": str(names[at])} for at in places]
        shared = self._side.tell("inputs", examples=own)["inputs"]
        if len(shared) != len(places):
            self._side.refuse(f"has {len(places)} example inputs, but there are {len(shared)} inputs")
        if {each["name"] for each in shared} == {each["name"] for each in own}:
            shared = [next(each for each in shared if each["name"] == mine["name"]) for mine in own]
        for at, entry in zip(places, shared):
            tensor = self._side.tensors.as_torch(entry)
            same_shape = tensor.shape == flat[at].shape
            flat[at] = torch.empty_like(flat[at]).copy_(tensor) if same_shape else tensor.to(flat[at])
        positional, named = tree.tree_unflatten(flat, nesting)
        return lambda: model(*positional, **named)

    def _by_name(self, parameter: inspect.Parameter, source: str) -> Callable[[], Any] | None:
        name = parameter.name
        if name == "seed":
            if self._side.seed_was_given and not _is_required(parameter) and parameter.default != self._seed:
                self._side.tell("replaced_seed")
            return (lambda: self._seed) if _is_required(parameter) or self._side.seed_was_given else None
        if not _is_required(parameter) and parameter.default is not None:
            return None
        if name in _DEVICE_NAMES:
            for_ttnn = "ttnn" in sys.modules or "ttnn" in source
            if not for_ttnn and not _is_required(parameter):
                return None
            for_torch = not for_ttnn and ("torch" in sys.modules or "torch" in source)
            return (lambda: "cpu") if for_torch else self._side.devices.ours
        makers = {"rng": lambda: np.random.default_rng(self._seed), "record": lambda: self._side.recorder.record}
        return makers.get(name)

    def _inputs_for(
        self, parameters: list[inspect.Parameter], model: Any, source: str = ""
    ) -> list[tuple[inspect.Parameter, Any]]:
        """Each with its entry. *args, and a lone parameter that faces several inputs, get a list of entries."""
        plain = [each for each in parameters if each.kind not in _STARRED]
        star = [each for each in parameters if each.kind is each.VAR_POSITIONAL]
        required = [each for each in plain if _is_required(each)]
        optional = [each for each in plain if each.default is None]
        # A wrapper that only passes *args on may wrap a function that takes nothing.
        reads_star = any(re.search(rf"(?<![*\w.]){each.name}\b", source) for each in star)
        if not (required or reads_star or ((star or optional) and (self._given or model is not None))):
            return []
        guess = None if self._given else self._guess(model)
        entries = self._side.tell("inputs", count=len(required) or 1, guess=guess)["inputs"]
        named = {entry["name"]: entry for entry in entries}
        pairs: list[tuple[inspect.Parameter, Any]] = [
            (each, named.pop(each.name)) for each in plain if each.name in named
        ]
        waiting = [each for each in required + optional if each.name not in {taken.name for taken, _ in pairs}]
        left = list(named.values())
        if len(left) > 1 and len(required) == 1 and not (pairs or star) and len(waiting) < len(left):
            return [(required[0], left)]
        if star:
            waiting = [each for each in waiting if _is_required(each)]
        if unmet := [each.name for each in waiting[len(left) :] if _is_required(each)]:
            self._side.refuse(
                f"needs {', '.join(unmet)}, for which there is no input. Give a --shape for each input, or --inputs. "
                "The other names that a side may ask for are device, seed, rng and record"
            )
        extra = left[len(waiting) :]
        if extra and not star:
            self._side.note("inputs", f"does not take the inputs {', '.join(each['name'] for each in extra)}")
        return [*pairs, *zip(waiting, left), *([(star[0], extra)] if star else [])]

    def _guess(self, model: Any) -> dict[str, Any] | None:
        for name in _SHAPE_NAMES:
            shape = getattr(model, name, self._namespace.get(name))
            if isinstance(shape, (tuple, list)) and shape and all(isinstance(size, int) for size in shape):
                return {"shape": list(shape), "declared": True}
        guess: dict[str, Any] | None = None if model is None else self._side.modules.guess_input(model)
        return guess

    def _converted(self, entry: Any, parameter: inspect.Parameter, source: str, device: Any) -> Any:
        tensors, library = self._side.tensors, _annotated_library(parameter)
        if library is None:
            guess = self._side.guesses.setdefault((parameter.name, source), _likely_library(parameter.name, source))
            library = self._library or guess
            self.other_library = None if self._library else "numpy" if library == "torch" else "torch"
        __import__(library)

        def convert(each: dict[str, Any]) -> Any:
            if library != "ttnn":
                return tensors.as_torch(each) if library == "torch" else tensors.as_numpy(each)
            ttnn = sys.modules["ttnn"]
            if device is None:
                return tensors.as_ttnn(each)
            return ttnn.to_device(tensors.as_ttnn(each, layout=ttnn.TILE_LAYOUT), device)

        return _each(entry, parameter, convert)


def _each(entry: Any, parameter: inspect.Parameter, convert: Callable[[dict[str, Any]], Any]) -> Any:
    if not isinstance(entry, list):
        return convert(entry)
    if parameter.kind is parameter.VAR_POSITIONAL or all(each["name"].isdigit() for each in entry):
        return [convert(each) for each in entry]
    return {each["name"]: convert(each) for each in entry}


def _annotated_library(parameter: inspect.Parameter) -> str | None:
    written = str(parameter.annotation).lower()
    marks = {"ttnn": "ttnn", "torch": "torch", "ndarray": "numpy"}
    return next((library for mark, library in marks.items() if mark in written), None)


def _likely_library(name: str, source: str) -> str:
    takes_an_array = re.search(rf"(from_numpy|ttnn\.Tensor|\b(np|numpy)\.\w+)\(\s*{name}\b|\b{name}\.astype\b", source)
    return "torch" if ("torch" in sys.modules or "import torch" in source) and not takes_an_array else "numpy"


def _parameters(function: Any) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):  # written in C, or TorchScript
        return [inspect.Parameter("inputs", inspect.Parameter.VAR_POSITIONAL)]


def _source(function: Any) -> str:
    with contextlib.suppress(OSError, TypeError, SyntaxError):
        return inspect.getsource(getattr(function, "func", function))
    return ""


def _is_required(parameter: inspect.Parameter) -> bool:
    return parameter.default is parameter.empty and parameter.kind not in _STARRED


def _call(function: Any, parameters: list[inspect.Parameter], values: dict[str, Any]) -> Any:
    """By position as far as it goes, since a module's hooks see only those."""
    positional: list[Any] = []
    named = dict(values)
    for each in parameters:
        if each.name not in named or each.kind is each.KEYWORD_ONLY:
            break
        value = named.pop(each.name)
        positional += value if each.kind is each.VAR_POSITIONAL else [value]
    return function(*positional, **named)

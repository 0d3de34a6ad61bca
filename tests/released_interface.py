"""The release's names, signatures, flags and suite keys. Run this file with its Python to record them.

Each is one line, so that a later release has kept the promise if it still gives every line.
"""

import ast
import dataclasses
import enum
import importlib
import inspect
from importlib.metadata import entry_points
from pathlib import Path

import pydantic
import typer

import bitwatch
from bitwatch.cli import app

RECORD = Path(__file__).parent / "released" / "interface.txt"
OFFERED = ("family", "result", "errors", "keys", "numerics.compare", "runtimes.asking", "timed_cell", "user_code")
# The modules above cannot be used without the last three of these.
OFFERED_NAMES = ("remote:Location", "verdict:Verdict", "verdict:judge_failure", "runtimes.environments:Runtime")
PLAIN = (bool, int, float, str, tuple, type(None))


def describe(reference):
    """The lines for `module:name`, of which there are none if it is gone."""
    module, name = reference.split(":")
    value = getattr(importlib.import_module(module), name, None)
    if value is None:
        return []
    if inspect.isclass(value):
        return [reference, *_members(reference, value)]
    return [reference, *_parameters(reference, value)] if inspect.isfunction(inspect.unwrap(value)) else [reference]


def _parameters(subject, function):
    for index, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            yield f"{subject} takes {parameter.kind.description} arguments"
            continue
        yield f"{subject} takes {parameter.name}"
        if parameter.kind is not parameter.KEYWORD_ONLY:
            yield f"{subject} takes {parameter.name} at {index}"
        if parameter.default is parameter.empty:
            yield f"{subject} needs {parameter.name}"
        elif type(parameter.default) in PLAIN:
            yield f"{subject} has {parameter.name} = {parameter.default!r}"


def _members(subject, cls):
    own = [base for base in cls.__mro__ if base.__module__.startswith("bitwatch")]
    for name in sorted({name for base in own for name in vars(base) if not name.startswith(("_", "model_"))}):
        yield f"{subject}.{name}"
        if inspect.isroutine(member := getattr(cls, name)):
            yield from _parameters(f"{subject}.{name}", member)
    yield from (f"{subject} needs {name}()" for name in sorted(getattr(cls, "__abstractmethods__", ())))
    if issubclass(cls, enum.Enum):
        yield from (f"{subject}.{member.name} = {member.value!r}" for member in cls)
    elif issubclass(cls, pydantic.BaseModel):
        yield from (f"{subject}.{name}" for name in cls.model_fields)
        yield from _keys(subject, cls)
    elif dataclasses.is_dataclass(cls):
        yield from (f"{subject}.{field.name}" for field in dataclasses.fields(cls))
        yield from _parameters(subject, cls)


def _keys(subject, model):
    for name, field in model.model_fields.items():
        alias = field.validation_alias or name
        yield from (f"{subject} takes {spelling}" for spelling in getattr(alias, "choices", [alias]))
        if field.is_required():
            yield f"{subject} needs {name}"


def _flags(subject, command):
    yield subject
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    yield from (f"{subject} takes argument {index}" for index in range(len(arguments)))
    yield from (f"{subject} needs argument {index}" for index, each in enumerate(arguments) if each.required)
    for option in (each for each in command.params if each not in arguments):
        for flag in option.opts + option.secondary_opts:
            yield f"{subject} takes {flag}" if option.is_flag else f"{subject} takes {flag} VALUE"
            if option.multiple:
                yield f"{subject} takes {flag} again"
        if option.required:
            yield f"{subject} needs {option.opts[0]}"
    for name, inner in getattr(command, "commands", {}).items():
        yield from _flags(f"{subject} {name}", inner)


def lines(references):
    found = [line for reference in references for line in describe(reference)]
    found += _flags("$ bitwatch", typer.main.get_command(app))
    for family in entry_points(group="bitwatch.probes"):
        found += _keys(f"[[probe]] {family.name}", family.load().spec)
    return set(found)


def _defined_in(module):
    for node in ast.parse(inspect.getsource(importlib.import_module(module))).body:
        name = node.targets[0].id if isinstance(node, ast.Assign) else getattr(node, "name", "_")
        is_type_variable = isinstance(node, ast.Assign) and ast.unparse(node.value).startswith("TypeVar")
        if not name.startswith("_") and not is_type_variable:
            yield f"{module}:{name}"


if __name__ == "__main__":
    references = [f"bitwatch:{name}" for name in bitwatch.__all__]
    references += [reference for module in OFFERED for reference in _defined_in(f"bitwatch.probes.{module}")]
    references += [f"bitwatch.probes.{name}" for name in OFFERED_NAMES]
    RECORD.write_text("".join(f"{line}\n" for line in sorted(lines(references))))

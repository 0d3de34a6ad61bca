"""Records that users write, and errors about them that name the place and the remedy."""

import typing
from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from bitwatch.probes.errors import UserError, one_line, suggestion

_EXPECTED = {
    "string_type": "text in quotes",
    "int_type": "a whole number",
    "float_type": "a number",
    "bool_type": "true or false",
    "list_type": "a list in [brackets]",
    "dict_type": "a table",
    "model_type": "a table",
}
_GIVEN = {str: "text", int: "a number", float: "a number", bool: "true or false", list: "a list", dict: "a table"}


class Strict(BaseModel):
    """Refuses unknown keys and wrong types: a misspelt limit that is ignored would be a check that never runs."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)


S = TypeVar("S", bound=Strict)


def parse(kind: type[S], data: object, place: str = "") -> S:
    """Build `kind` from a user's data. Messages never repeat a value of the wrong type, which may be a secret."""
    try:
        return kind.model_validate(data)
    except ValidationError as error:
        # A misspelt key also shows up as a missing one, and the misspelling is the better lead.
        problems = sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        message = _describe(kind, problems[0])
        raise UserError(f"{place}: {message}" if place else message) from None


def _describe(kind: type[BaseModel], problem: Mapping[str, Any]) -> str:
    path = problem["loc"]
    if problem["type"] in ("extra_forbidden", "missing"):
        where = f" in {_spell(path[:-1])}" if path[:-1] else ""
        if problem["type"] == "missing":
            return f'the key "{path[-1]}" is missing{where}. Add it.'
        return f'unknown key "{one_line(path[-1], 80)}"{where}. {suggestion(str(path[-1]), _keys_at(kind, path[:-1]))}'
    if problem["type"] == "value_error":
        return f"{_spell(path)}: {problem['ctx']['error']}" if path else str(problem["ctx"]["error"])
    if problem["type"] in _EXPECTED:
        given = _GIVEN.get(type(problem["input"]), type(problem["input"]).__name__)
        return f"{_spell(path)} must be {_EXPECTED[problem['type']]}, not {given}."
    return f"{_spell(path)}: {problem['msg'][0].lower()}{problem['msg'][1:].replace(' after validation', '')}."


def _spell(path: tuple[int | str, ...]) -> str:
    text = "".join(f" item {step + 1}" if isinstance(step, int) else f'."{step}"' for step in path)
    return text.replace('"."', ".").replace('."', ' "').strip() or "the value"


def _keys_at(kind: type[BaseModel], path: tuple[int | str, ...]) -> list[str]:
    for step in path:
        if step in kind.model_fields:
            kind = _record_in(kind.model_fields[step].annotation) or kind
    return list(kind.model_fields)


def _record_in(annotation: object) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_record_in, typing.get_args(annotation))), None)

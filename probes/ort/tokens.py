"""Text as a model's inputs: finding its tokenizer, and checking the ids against its tables."""

import contextlib
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from bitwatch.probes.cases.case import Case
from bitwatch.probes.cases.sets import EvaluationSet
from bitwatch.probes.cases.text import TOKENIZER
from bitwatch.probes.errors import UserError, listing, one_line
from bitwatch.probes.family import Context
from bitwatch.probes.files.local import read_text
from bitwatch.probes.files.location import Location, download_from_hub
from bitwatch.probes.ort.dimensions import Role, role_of
from bitwatch.probes.ort.graph import Port
from bitwatch.probes.ort.implied import ImpliedInputs
from bitwatch.probes.ort.model import Model

if TYPE_CHECKING:
    from tokenizers import CompiledTokenizer

CONFIG = "config.json"
_PAD_TOKENS = ("[PAD]", "<pad>", "<|endoftext|>")


def file_beside(model: Location, name: str, context: Context) -> Path | None:
    """In the model's folder or, as a repository on the hub is laid out, above a folder named onnx."""
    folder = model.parent
    for place in (folder, folder.parent) if folder.address.endswith("/onnx") else (folder,):
        if place.is_local and Path(place.address, name).exists():
            return Path(place.address, name)
        if place.on_hub:
            with contextlib.suppress(UserError):
                return download_from_hub((place / name).address, context.findings)
    return None


def tokenizer_file(location: Location, context: Context) -> Path:
    """`location` is the file, or its folder."""
    if location.on_hub and not location.address.endswith(".json"):
        location /= TOKENIZER
    path = location.fetch(context)
    if path.is_dir() and not (path / TOKENIZER).exists():
        raise UserError(f"{path} has no {TOKENIZER}. Save one there with a fast tokenizer's save_pretrained().")
    return path / TOKENIZER if path.is_dir() else path


def text_input(ports: Sequence[Port]) -> Port | None:
    """The one that takes a text's ids, or the text itself."""
    takers = [port for port in ports if port.dtype == "string" or role_of(port) is Role.TOKENS]
    takers = takers or [port for port in ports if port.usage.index_limit and role_of(port) is Role.OTHER]
    return min(takers, key=lambda port: (port.name != "input_ids", port.dtype == "string"), default=None)


def takes_text(model: Model) -> bool:
    """Whether a text is all that it needs."""
    ports = [port for port in model.graph.inputs.values() if not port.optional]
    own, implied = text_input(ports), ImpliedInputs(ports, model.hints).names
    return own is not None and all(port is own or port.name in implied for port in ports)


def longest_text(model: Model, ports: Sequence[Port]) -> int | None:
    """In tokens, by the graph's tables or else by the configuration beside it."""
    limits = [port.usage.index_limit for port in ports if role_of(port) is Role.POSITIONS]
    if found := min(filter(None, [model.graph.most_positions, *limits]), default=None):
        return found
    with contextlib.suppress(UserError, ValueError, AttributeError, RecursionError):  # a hint, which may be absent
        config = json.loads(read_text(model.path.with_name(CONFIG)))
        stated = config.get("max_position_embeddings")
        return stated if isinstance(stated, int) and stated > 0 and not config.get("rope_scaling") else None
    return None


class TextEncoder:
    def __init__(self, given: EvaluationSet, model: Model, ports: Sequence[Port], first: Case) -> None:
        """`ports` are those that must be fed, and `first` is the case to name in an error."""
        port = text_input(ports)
        if port is None:
            takes = listing(each.described for each in ports)
            raise UserError(f"{first.origin} is text, but the model takes no token ids: {takes}. Give it tensors.")
        self._port, self._tokenizer = port, None if port.dtype == "string" else _checked(given, port, first)
        roles = {each.name: role_of(each) for each in ports}
        alike = [each.name for each in ports if len(each.shape or ()) == len(port.shape or ())]
        self._mask, self._types = (
            next((name for name in alike if roles[name] is role and "decoder" not in name), None)
            for role in (Role.MASK, Role.TOKEN_TYPES)
        )
        last = port.shape[-1] if port.shape else None
        self._fixed = last if isinstance(last, int) else None
        self._longest = self._fixed or longest_text(model, ports)
        # A decoder goes on from its last token, and padding that no mask hides would be read as text.
        self._may_pad = self._mask is not None and Role.CACHE not in roles.values()

    def encode(self, case: Case) -> Case:
        port, texts = self._port, [each for each in (case.text, case.text_pair) if each is not None]
        batch = (1,) * ((2 if port.shape is None else len(port.shape)) - 1)
        if self._tokenizer is None:
            shape = () if port.shape == () else (*batch, 1)
            return replace(case, tensors={port.name: np.full(shape, " ".join(texts), object)})
        encoding = self._encoding(self._tokenizer, texts if len(texts) > 1 else texts[0], case.origin)
        rows = {port.name: encoding.ids, self._mask: encoding.attention_mask, self._types: encoding.type_ids}
        return replace(case, tensors={name: np.reshape(row, (*batch, -1)) for name, row in rows.items() if name})

    def _encoding(self, tokenizer: "CompiledTokenizer", text: str | list[str], place: str) -> Any:
        from tokenizers import Padding

        try:
            # Never cut short, since what was cut would pass unchecked.
            plain = tokenizer.encode(text, padding=None, truncation=None)
        except Exception as error:  # the library raises the base class itself
            raise UserError(f"{place} cannot be tokenized: {one_line(error, 200)}. Check the tokenizer.") from None
        if not len(plain):
            raise UserError(f"{place} gives no token. Remove the line, or check the tokenizer.")
        if self._longest and len(plain) > self._longest:
            raise UserError(
                f"{place} has {len(plain):,} tokens, and the model allows {self._longest:,}. Shorten or split the text."
            )
        rows = self._port.usage.index_limit
        if rows and max(plain.ids) >= rows:
            raise UserError(f"{place}: {_foreign(max(plain.ids), rows)}")
        if self._fixed and len(plain) < self._fixed:
            pad = next((each for each in map(tokenizer.token_to_id, _PAD_TOKENS) if each is not None), 0)
            padding = Padding(pad_id=pad, length=self._fixed)
            return tokenizer.encode(text, padding=padding, truncation=None)
        padded = tokenizer.encode(text, truncation=None) if self._may_pad else plain
        return plain if self._longest and len(padded) > self._longest else padded


def _checked(given: EvaluationSet, port: Port, first: Case) -> "CompiledTokenizer":
    tokenizer = given.tokenizer()
    if tokenizer is None:
        raise UserError(
            f"{first.origin} is text, and no {TOKENIZER} is beside the model. Name one with tokenizer (--tokenizer)."
        )
    # A few added tokens often lie past the table, and do no harm until a text uses one.
    size, rows = tokenizer.get_vocab_size(with_added_tokens=False), port.usage.index_limit
    if rows and size > rows:
        raise UserError(_foreign(size - 1, rows))
    return tokenizer


def _foreign(largest: int, rows: int) -> str:
    return (
        f"the tokenizer gives ids up to {largest:,}, but the model's embedding table has only {rows:,} rows. "
        "Name the model's own with tokenizer (--tokenizer)."
    )

"""Cases that are lines of a text file, and the tokenizer that turns them into ids."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bitwatch.probes.cases.arrays import as_tensors
from bitwatch.probes.cases.case import Case
from bitwatch.probes.errors import UserError, one_line
from bitwatch.probes.files.local import read_text

if TYPE_CHECKING:
    from tokenizers import CompiledTokenizer

TEXT_SUFFIXES = (".txt", ".jsonl")
TOKENIZER = "tokenizer.json"
MOST_TEXT_BYTES = 64 << 20
MOST_TOKENIZER_BYTES = 256 << 20
_TEXT_KEYS = ("text", "prompt", "sentence")
_JSONL_FORM = 'Write each line as {"text": "..."}, or as the values of each input under its name.'


def is_text(path: str | Path) -> bool:
    return str(path).lower().endswith(TEXT_SUFFIXES)


def read_lines(path: Path) -> Iterator[Case]:
    """A case's name counts cases and not lines, so that a blank line renames none of them."""
    # Not splitlines(), which also breaks at characters that may be part of a sentence.
    lines = enumerate(read_text(path, MOST_TEXT_BYTES).split("\n"), 1)
    count = 0
    for count, (number, line) in enumerate(((number, line) for number, line in lines if line.strip()), 1):
        place = f"{path}, line {number}"
        case = _from_json(line, place) if path.suffix.lower() == ".jsonl" else Case({}, place, text=line)
        yield replace(case, name=f"{'case' if case.text is None else 'text'} {count}")
    if not count:
        raise UserError(f"{path} is empty but for blank lines. Write one case on each line.")


def _from_json(line: str, place: str) -> Case:
    try:
        record: Any = json.loads(line)
    except (ValueError, RecursionError) as error:
        why = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else one_line(error, 80)
        raise UserError(f"{place} is not valid JSON: {why}. {_JSONL_FORM}") from None
    record = {"text": record} if isinstance(record, str) else record
    if not isinstance(record, dict) or not record:
        raise UserError(f"{place} holds no text and no named input. {_JSONL_FORM}")
    key = next((key for key in _TEXT_KEYS if key in record), None)
    if key is None:
        return Case(as_tensors(record, place), place)
    text, pair = record[key], record.get("text_pair")
    if not isinstance(text, str) or not text.strip() or not isinstance(pair, str | None):
        raise UserError(f'{place}: "{key}", and any "text_pair", must be text that is not blank. {_JSONL_FORM}')
    try:
        f"{text}{pair}".encode()
    except UnicodeEncodeError:
        raise UserError(f"{place} holds half of a character, as a lone \\ud800 escape. Remove it.") from None
    return Case({}, place, text=text, text_pair=pair)


def open_tokenizer(path: Path) -> "CompiledTokenizer":
    import tokenizers

    try:
        return tokenizers.Tokenizer.from_str(read_text(path, MOST_TOKENIZER_BYTES)).compile()
    except ValueError as error:
        raise UserError(
            f"{path} is not a tokenizer: {one_line(error, 200)}. Name the {TOKENIZER} that was saved with the model."
        ) from None

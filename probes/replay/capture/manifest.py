"""The lines of a manifest.txt, each checked against its form."""

import re
from dataclasses import dataclass
from pathlib import Path

from bitwatch.probes.errors import UserError, one_line
from bitwatch.probes.files.local import read_text

MAX_MANIFEST_BYTES = 4 << 20
REMEDY = "Copy or record the capture again."

_FORMS = {
    "kernel": "NAME",
    "launch": "GX GY GZ BX BY BZ SMEM",
    "args": "N",
    "alloc": "I 0xBASE SIZE",
    "pointer": "OFFSET I DELTA",
    "texture": "OFFSET",
    "surface": "OFFSET",
    "dtype": "I TYPE",
    "symbol": "NAME I",
}
_FREE_TEXT = ("gpu", "capability", "sm", "arch", "cc", "driver", "fmad", "reference", "ptx")
_FIELDS = {"NAME": r"\S+", "TYPE": r"\S+", "0xBASE": r"(0[xX])?[0-9a-fA-F]{1,16}"}
_DECIMAL = r"[0-9]{1,20}"


@dataclass(frozen=True)
class Line:
    file: Path
    number: int
    key: str
    words: tuple[str, ...]

    @property
    def text(self) -> str:
        return " ".join(self.words)

    @property
    def numbers(self) -> list[int]:
        return [int(word) for word in self.words]

    def error(self, problem: str, remedy: str = REMEDY) -> UserError:
        return UserError(f"{self.file}, line {self.number}: {problem}. {remedy}")


class Manifest:
    def __init__(self, file: Path) -> None:
        self.file = file
        self._lines: dict[str, list[Line]] = {key: [] for key in (*_FORMS, *_FREE_TEXT)}
        rows = read_text(file, MAX_MANIFEST_BYTES, errors="replace").split("\n")
        self._last = max((number for number, row in enumerate(rows, 1) if row.strip()), default=1)
        for number, row in enumerate(rows, 1):
            key, *words = re.split(r"(?:^|\s)#", row, maxsplit=1)[0].split() or [""]
            line = Line(file, number, key.lower().removesuffix(":"), tuple(words))
            if "\0" in row:
                raise line.error("it holds zero bytes, as a file does that was not written to its end")
            if line.key in self._lines:
                if not (problem := _malformed(line)):
                    self._lines[line.key].append(line)
                elif key == line.key:  # "Launch notes" is another tool's line, or a person's
                    raise line.error(problem)
            elif number == len(rows) and key and not words and any(known.startswith(key) for known in self._lines):
                raise line.error(f'the file is cut short, in the middle of a word ("{key}")')

    def every(self, *keys: str) -> list[Line]:
        return [line for key in keys for line in self._lines[key]]

    def optional(self, key: str) -> Line | None:
        lines = self._lines[key]
        for line in lines[1:]:
            if line.words != lines[0].words:
                raise line.error(f'this "{key}" line contradicts line {lines[0].number}', "Keep one of them.")
        return lines[0] if lines else None

    def required(self, key: str) -> Line:
        if line := self.optional(key):
            return line
        raise self.lacks(f'a "{key} {_FORMS[key]}" line')

    def lacks(self, what: str) -> UserError:
        return UserError(f"{self.file}, line {self._last}: the file ends without {what}. It may be cut short. {REMEDY}")


def _malformed(line: Line) -> str | None:
    fields = _FORMS.get(line.key, "").split()
    if not fields:
        return None if line.words else f'"{line.key}" has no value'
    if len(fields) != len(line.words) or not all(
        re.fullmatch(_FIELDS.get(field, _DECIMAL), word) for field, word in zip(fields, line.words, strict=True)
    ):
        written = one_line(f"{line.key} {line.text}", 100)
        return f'"{written}" is cut or malformed: the form is "{line.key} {_FORMS[line.key]}"'
    return None

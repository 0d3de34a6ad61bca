"""The lines of a manifest.txt, each checked against its form, and what they say about how the launch was run."""

import dataclasses
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from bitwatch.probes.errors import UserError, one_line
from bitwatch.probes.files.local import read_text
from bitwatch.probes.replay.capture.launch import Capability, Dimensions, Launch, cluster_problem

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
    "cluster": "X Y Z",
}
_FREE_TEXT = ("gpu", "capability", "sm", "arch", "cc", "driver", "fmad", "reference", "ptx", "cooperative", "tensormap")
_FIELDS = {"NAME": r"\S+", "TYPE": r"\S+", "0xBASE": r"(0[xX])?[0-9a-fA-F]{1,16}"}
_DECIMAL = r"[0-9]{1,20}"

_SWITCHES = dict.fromkeys(("true", "on", "1", "yes"), True) | dict.fromkeys(("false", "off", "0", "no"), False)
_REFERENCES: dict[str, Literal["hardware", "computed"]] = {
    "hardware": "hardware",
    "gpu": "hardware",
    "computed": "computed",
    "simulated": "computed",
    "cpu": "computed",
    "numpy": "computed",
}


_WRITTEN = re.compile(r"(?:sm|compute|cc)?[_ -]?([1-9][0-9]?)[., ]?([0-9])[af]?")
_SM_WORD = re.compile(r"(?<![a-z0-9])(?:sm|compute)_?[0-9]{2,3}[af]?(?![a-z0-9])")
# The first match wins: an "RTX 6000 Ada" is not a "Quadro RTX 6000", nor an "RTX 2000 Ada" a GeForce of the 20 series.
_NAMES: tuple[tuple[str, Capability], ...] = (
    (r"gb10|dgx spark", (12, 1)),
    (r"g?b300", (10, 3)),
    (r"g?b[12]00", (10, 0)),
    (r"rtx ?50[5-9]0[a-z]*|rtx pro [0-9]+d?", (12, 0)),
    (r"h[128]00|h20|gh200|hopper", (9, 0)),
    (r"rtx ?40[5-9]0[a-z]*|l4|l20|l40s?|ada", (8, 9)),
    (r"orin", (8, 7)),
    (r"a[18]00|a30", (8, 0)),
    (r"rtx ?30[5-9]0[a-z]*|a10g?|a16|a2|a40|rtx a[0-9]+|a[2456][05]00", (8, 6)),
    (r"t4g?|rtx ?20[6-8]0[a-z]*|gtx ?16[3-6]0[a-z]*|titan rtx|quadro rtx|turing", (7, 5)),
    (r"xavier", (7, 2)),
    (r"g?v100s?|titan v|volta", (7, 0)),
    (r"p40?|gtx ?10[5-8]0[a-z]*", (6, 1)),
    (r"p100", (6, 0)),
    (r"ampere", (8, 0)),
    (r"blackwell", (10, 0)),
)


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


def with_conditions(launch: Launch, manifest: Manifest) -> Launch:
    gpu, driver, ptx = (line.text if (line := manifest.optional(key)) else None for key in ("gpu", "driver", "ptx"))
    return dataclasses.replace(
        launch,
        gpu=gpu,
        capability=_capability(manifest) or _capability_of(gpu or ""),
        driver=driver,
        fmad=_switch(manifest, "fmad"),
        cooperative=bool(_switch(manifest, "cooperative")),
        cluster=_cluster(manifest, launch),
        reference=_reference(manifest),
        ptx=ptx,
    )


def _capability(manifest: Manifest) -> Capability | None:
    found = None
    for line in manifest.every("capability", "sm", "arch", "cc"):
        written = capability_written(line.text) or _capability_of(line.text)
        # The other keys may be another tool's, as in "arch gfx1100".
        if written is None and line.key == "capability":
            raise line.error(f'"{one_line(line.text, 40)}" is not a compute capability', "Write one such as 9.0.")
        if written and found and written != found:
            raise line.error(f"another line gives the capability {found[0]}.{found[1]}", "Keep one of them.")
        found = found or written
    return found


def _cluster(manifest: Manifest, launch: Launch) -> Dimensions | None:
    if not (line := manifest.optional("cluster")):
        return None
    x, y, z = line.numbers
    if problem := cluster_problem(launch.grid, (x, y, z)):
        raise line.error(problem)
    return x, y, z


def _switch(manifest: Manifest, key: str) -> bool | None:
    if not (line := manifest.optional(key)):
        return None
    if line.text.lower() not in _SWITCHES:
        raise line.error(f'{key} is "{one_line(line.text, 40)}"', "Write true or false.")
    return _SWITCHES[line.text.lower()]


def _reference(manifest: Manifest) -> Literal["hardware", "computed"] | None:
    if not (line := manifest.optional("reference")):
        return None
    if (word := line.words[0].lower()) not in _REFERENCES:
        raise line.error(f'the reference is "{one_line(line.text, 40)}"', "Write hardware or computed.")
    return _REFERENCES[word]


def capability_written(text: str) -> Capability | None:
    """From 9.0, 90, sm_90 or sm_90a."""
    found = _WRITTEN.fullmatch(text.strip().lower())
    return (int(found[1]), int(found[2])) if found else None


def _capability_of(gpu: str) -> Capability | None:
    name = gpu.lower()
    # ZLUDA reports an NVIDIA capability for a card that has none of NVIDIA's arithmetic.
    if re.search(r"zluda|radeon|\bamd\b|\bintel\b", name):
        return None
    if word := _SM_WORD.search(name):
        return capability_written(word[0])
    words = re.sub(r"[^a-z0-9]+", " ", name)
    return next((capability for pattern, capability in _NAMES if re.search(rf"\b(?:{pattern})\b", words)), None)

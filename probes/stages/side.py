"""A side as it is written: FILE.py:NAME, MODULE:NAME, a saved torch module or dumps, and then any options."""

import re
from dataclasses import dataclass
from typing import Self

from bitwatch.probes.errors import one_line
from bitwatch.probes.family import MAX_NAME_LENGTH
from bitwatch.probes.runtimes.tenstorrent.runtime import TtnnChoice

_OPTION = re.compile(r",\s*(python|ttnn|name)\s*=")
_IN_FILE = re.compile(r"(?P<source>.+\.py)::?(?P<name>[\w.]+)(\(\))?", re.IGNORECASE | re.DOTALL)


@dataclass(frozen=True)
class Side:
    written: str
    source: str
    """The path as it is written, or MODULE:NAME."""
    function: str | None = None
    python: str | None = None
    ttnn: str | None = None
    name: str | None = None

    @classmethod
    def of(cls, written: str) -> Self:
        source, *rest = _OPTION.split(written)
        options = {key: value.strip() for key, value in zip(rest[::2], rest[1::2], strict=True)}
        if not source.strip() or not all(options.values()) or 2 * len(options) != len(rest):
            raise ValueError(
                f'"{one_line(written, 120)}" is not a side. Write FILE.py:FUNCTION or a folder of dumps, and after it '
                "any of ,python=PATH ,ttnn=RELEASE and ,name=NAME."
            )
        if "ttnn" in options:
            TtnnChoice.of(options["ttnn"])
            if "python" in options:
                raise ValueError("python names an environment and ttnn builds one. Keep one of them on a side.")
        found = _IN_FILE.fullmatch(source.strip())
        return cls(written, *((found["source"], found["name"]) if found else (source, None)), **options)

    @property
    def cell(self) -> str:
        return one_line(self.name or self.written, MAX_NAME_LENGTH)

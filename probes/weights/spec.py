"""The keys of a `weights` probe."""

import re
from typing import Annotated

from pydantic import AfterValidator

from bitwatch.probes.errors import one_line
from bitwatch.probes.family import Name, ProbeSpec
from bitwatch.probes.keys import Texts


def _sha256(written: str) -> str:
    digits = written.strip().lower().removeprefix("sha256:")
    if not re.fullmatch("[0-9a-f]{64}", digits):
        raise ValueError("a SHA-256 is 64 hexadecimal digits, as sha256sum prints it.")
    return digits


def _stars_agree(renames: dict[str, str]) -> dict[str, str]:
    for old, new in renames.items():
        if old.count("*") != new.count("*"):
            raise ValueError(f'"{one_line(old, 80)}" and "{one_line(new, 80)}" need the same number of *.')
    return renames


Sha256 = Annotated[str, AfterValidator(_sha256)]


class WeightsSpec(ProbeSpec):
    baseline: str
    candidate: str
    pool: Name = "cpu"

    baseline_sha256: Sha256 | None = None
    candidate_sha256: Sha256 | None = None

    ignore: Texts = []
    rename: Annotated[dict[str, str], AfterValidator(_stars_agree)] = {}
    tied: Texts = []
    transposed: Texts = []

"""The suite file."""

import re
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

from pydantic import Field, field_validator

from bitwatch.probes.errors import UserError, one_line, suggestion
from bitwatch.probes.family import Job, Name, ProbeSpec, family_named
from bitwatch.probes.strict import Strict, parse
from bitwatch.probes.user_files import read_text

DEFAULT_SUITE = "bitwatch.toml"
_CRON = re.compile(r"@(yearly|annually|monthly|weekly|daily|midnight|hourly)|([\d*][\d*,/-]*\s+){2}(\S+\s+){2}\S+")


class _Alerts(Strict):
    notify: list[str] = []


class Explaining(Strict):
    """How a night looks for the causes of the alerts that it opens."""

    seconds: float = Field(default=900, ge=0)
    """For all of them together."""
    bisect: bool = True


class _SuiteFile(Strict):
    name: Name | None = None
    schedule: str | None = None
    alerts: _Alerts = _Alerts()
    explain: Explaining = Explaining()
    probe: list[dict[str, Any]] = []

    @field_validator("schedule")
    @classmethod
    def _cron_line(cls, schedule: str) -> str:
        if not _CRON.fullmatch(schedule.strip()):
            raise ValueError('write a cron line of five fields, such as "0 2 * * *".')
        return schedule

    @field_validator("probe", mode="before")
    @classmethod
    def _double_brackets(cls, probes: Any) -> Any:
        if isinstance(probes, dict):
            raise ValueError("start each probe with [[probe]], in double brackets.")
        return probes


@dataclass(frozen=True)
class Suite:
    path: Path
    name: str
    schedule: str | None
    notify: list[str]
    probes: list[ProbeSpec]
    explain: Explaining

    def jobs(self, only: Sequence[str] = ()) -> list[Job[Any]]:
        names = [probe.name for probe in self.probes]
        for name in only:
            if name not in names:
                raise UserError(f'{self.path} has no probe "{name}". {suggestion(name, names)}')
        chosen = [probe for probe in self.probes if not only or probe.name in only]
        return [job for probe in chosen for job in family_named(probe.family).jobs(probe, self.path.absolute().parent)]


def load_suite(path: Path) -> Suite:
    """Checks everything that can be checked without the probes' files."""
    file = parse(_SuiteFile, _read_toml(path), str(path))
    if not file.probe:
        raise UserError(
            f"{path} has no probe, so it would check nothing. Add a [[probe]] table; `bitwatch init` shows one."
        )
    probes: dict[str, ProbeSpec] = {}
    for number, table in enumerate(file.probe, 1):
        named = f'"{one_line(table["name"], 80)}"' if isinstance(table.get("name"), str) else number
        probe = _probe(table, f"{path}, probe {named}")
        if probes.setdefault(probe.name, probe) is not probe:
            raise UserError(f"{path}: two probes are named {named}. Give each its own name.")
    return Suite(path, file.name or path.stem, file.schedule, file.alerts.notify, list(probes.values()), file.explain)


def _read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise UserError(f"{path} nests lists or tables hundreds deep. Check that it is the right file.") from None
    except ValueError as error:
        remedy = "Correct it there; text needs straight quotes."
        if re.search(r"escape|hex value", str(error), re.IGNORECASE):
            remedy = "Write a Windows path with / or in 'single quotes'."
        raise UserError(f"{path} is not valid TOML: {one_line(error)}. {remedy}") from None


def _probe(table: dict[str, Any], place: str) -> ProbeSpec:
    if not isinstance(family := table.get("family"), str):
        raise UserError(f'{place}: the key "family" is missing or is not text. Add a line such as family = "ort".')
    try:
        kind = family_named(family).spec
    except UserError as error:
        raise UserError(f"{place}: {error}") from None
    probe: ProbeSpec = parse(kind, table, place)
    return probe


def init_suite(path: str | Path = DEFAULT_SUITE) -> Path:
    """Write a commented suite file to start from. An existing file is never replaced."""
    template = (resources.files("bitwatch.flows") / "data" / "template.toml").read_text(encoding="utf-8")
    try:
        with Path(path).open("x", encoding="utf-8") as file:
            file.write(template)
    except OSError as error:
        raise UserError(f"{path} was not written: {error.strerror}. Name another file.") from None
    return Path(path)

"""What a command gives back: the JSON document of --json."""

from pydantic import BaseModel, Field, computed_field

from bitwatch.probes.result import FORMAT, Result, Summary, exit_code
from bitwatch.tracking.alerts.events import AlertEvent


class Outcome(BaseModel):
    format: int = FORMAT
    night: str | None = None
    results: list[Result]
    summaries: list[Summary] = []
    alerts: list[AlertEvent] = []
    """What happened to alerts tonight. One that merely stays open is not here."""
    warnings: list[str] = []
    """Trouble with storing or sending, which never changes a verdict."""
    settled: bool = Field(default=True, exclude=True)
    """False while results or messages wait for another try."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def exit_code(self) -> int:
        return exit_code(self.results)

    def __bool__(self) -> bool:
        """Whether it passed, so that `assert outcome` means what it seems to."""
        return self.exit_code == 0

    def check(self) -> None:
        """Raises AssertionError, with the reasons, unless the exit code is 0."""
        __tracebackhide__ = True  # pytest then shows the caller's line
        if not self:
            reasons = [line for result in self.results if result.exit_code for line in _reasons(result)]
            raise AssertionError("\n".join(reasons) or "Nothing was checked.")


def _reasons(result: Result) -> list[str]:
    kinds = ("slowdown", "timing", *result.memory_over_limit)
    speed = [finding.message for finding in result.findings if finding.kind in kinds]
    more = [f"  {sentence}" for sentence in (*speed, *result.cause_in_words) if sentence not in result.reason]
    return [f"{result.probe} / {result.cell}: {result.status_in_words}. {result.reason}", *more]

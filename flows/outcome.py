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

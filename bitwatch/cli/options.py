"""Options that several commands share."""

from typing import Annotated

import typer

Many = list[str] | None
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document; progress goes to standard error.")]
Track = Annotated[bool, typer.Option("--track", help="Log the results to MLflow, outside any series.")]
Now = Annotated[bool, typer.Option("--now", help="Also start a night at once.")]
Exact = Annotated[bool, typer.Option("--exact", help="Any changed bit is a mismatch.")]
MaxUlp = Annotated[int | None, typer.Option(help="The largest ULP distance that passes.")]
Rtol = Annotated[float | None, typer.Option(help="Pass where |candidate - baseline| <= atol + rtol * |baseline|.")]
Atol = Annotated[float | None, typer.Option(help="See --rtol.")]
MinCosine = Annotated[float | None, typer.Option(help="The least cosine similarity that passes.")]
MaxSlowdown = Annotated[float | None, typer.Option(help="Fail if the time ratio is surely above this.")]
NoTiming = Annotated[bool, typer.Option("--no-timing", help="Compare the outputs only.")]
Timeout = Annotated[float | None, typer.Option(help="Seconds for one load or call. Default: 600.")]

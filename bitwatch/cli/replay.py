import os
from typing import Annotated

import typer

from bitwatch.cli.options import (
    Atol,
    Exact,
    Json,
    Many,
    MaxUlp,
    MinCosine,
    NoTiming,
    Rtol,
    Timeout,
    Track,
    given,
    tolerance_table,
)
from bitwatch.cli.terminal import working

_MODELS = "exact, split16, volta, ampere, ada, hopper or blackwell"


def replay(
    capture: Annotated[str, typer.Argument(help="A capture's folder.")],
    kernel: Annotated[str | None, typer.Argument(help="Part of a kernel's name. Default: all.")] = None,
    frame: Annotated[int | None, typer.Argument(help="Which of those launches, from 1. Default: all.")] = None,
    blocks: Annotated[
        Many, typer.Option(metavar="X,Y,...", help="X,Y pairs, or X,Y,Z. Repeatable. Default: the whole grid.")
    ] = None,
    watch: Annotated[
        Many, typer.Option(metavar="LINE:%reg,...", help="Show these after that line. Repeatable.")
    ] = None,
    watch_max: Annotated[int | None, typer.Option(metavar="N", help="The most records to show. Default: 64.")] = None,
    watch_threads: Annotated[
        list[int] | None,
        typer.Option(
            "--watch-threads", "--watch-thread", metavar="N", help="Watch only this thread of each block. Repeatable."
        ),
    ] = None,
    mma: Annotated[
        Many, typer.Option(metavar="MODEL", help=f"{_MODELS}. Repeatable. Default: the capture's GPU, or exact.")
    ] = None,
    fmad: Annotated[
        bool | None, typer.Option(help="Fuse multiplies with adds, as ptxas does. Default: as recorded, or not.")
    ] = None,
    corpus: Annotated[str | None, typer.Option(metavar="DIR", help="Where the PTX is, if not in ptx/.")] = None,
    max_steps: Annotated[
        int | None, typer.Option(metavar="N", help="The step limit, which ends an endless loop.")
    ] = None,
    on: Annotated[str, typer.Option(metavar="cpu|cuda", help="The simulator, or this machine's GPU.")] = "cpu",
    timeout: Timeout = None,
    exact: Exact = False,
    max_ulp: MaxUlp = None,
    rtol: Rtol = None,
    atol: Atol = None,
    min_cosine: MinCosine = None,
    no_timing: NoTiming = False,
    track: Track = False,
    as_json: Json = False,
) -> None:
    """Run a captured CUDA launch again, and trace each difference to its PTX line.

    Stores must have the same bits, but for those that depend on approximate instructions, float atomics or an
    unknown matrix unit.
    """
    # The matrices here are tiny, and OpenBLAS's threads spin for a while after each.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from bitwatch import replay_capture
    from bitwatch.cli.tables import finish

    settings = given(
        blocks=blocks,
        watch=watch,
        watch_max=watch_max,
        watch_threads=watch_threads,
        mma=mma,
        fmad=fmad,
        corpus=corpus,
        max_steps=max_steps,
        on=on,
        timeout=timeout,
        tolerance=tolerance_table(exact=exact, max_ulp=max_ulp, rtol=rtol, atol=atol, min_cosine=min_cosine),
        timing=not no_timing,
    )
    with working():
        outcome = replay_capture(capture, kernel, frame, track=track, **settings)
    finish(outcome, as_json, tensors=True)

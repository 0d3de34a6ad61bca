from pathlib import Path
from typing import Annotated

import typer

from bitwatch.cli.options import Atol, Exact, Json, MaxUlp, MinCosine, Rtol, Track, tolerance_table
from bitwatch.cli.terminal import working


def diff(
    baseline: Path,
    candidate: Path,
    exact: Exact = False,
    max_ulp: MaxUlp = None,
    rtol: Rtol = None,
    atol: Atol = None,
    min_cosine: MinCosine = None,
    dtype: Annotated[str | None, typer.Option(help="The type of one-byte .npy data, such as float8_e4m3fn.")] = None,
    track: Track = False,
    as_json: Json = False,
) -> None:
    """Compare two tensor files: .npy, .npz, .safetensors or ONNX .pb."""
    from bitwatch import Tolerance, diff_files
    from bitwatch.cli.tables import finish
    from bitwatch.probes.keys import parse

    limits = tolerance_table(exact=exact, max_ulp=max_ulp, rtol=rtol, atol=atol, min_cosine=min_cosine)
    with working():
        outcome = diff_files(baseline, candidate, parse(Tolerance, limits or {}), dtype=dtype, track=track)
    finish(outcome, as_json, tensors=True)

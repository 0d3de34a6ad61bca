import os
from typing import Annotated

import typer

from bitwatch.cli import options
from bitwatch.cli.options import Json, Many
from bitwatch.cli.terminal import working
from bitwatch.probes.errors import UserError


def weights(
    context: typer.Context,
    baseline: Annotated[str, typer.Argument(help="A file, an index of shards, a folder, hf://... or an MLflow URI.")],
    candidate: Annotated[str, typer.Argument(help="Its conversion, named in any of the same ways.")],
    baseline_sha256: Annotated[
        str | None, typer.Option("--baseline-sha256", "--a-sha256", metavar="HEX", help="Any other is a mismatch.")
    ] = None,
    candidate_sha256: Annotated[
        str | None, typer.Option("--candidate-sha256", "--b-sha256", metavar="HEX", help="Any other is a mismatch.")
    ] = None,
    ignore: Annotated[Many, typer.Option(metavar="PATTERN", help="Such as 'optimizer.*'. Repeatable.")] = None,
    rename: Annotated[Many, typer.Option(metavar="OLD=NEW", help="Such as 'up.0.*=up.3.*'. Repeatable.")] = None,
    tied: Annotated[Many, typer.Option(metavar="PATTERN", help="May be stored once or twice. Repeatable.")] = None,
    transposed: Annotated[
        Many, typer.Option(metavar="PATTERN", help="May be transposed unlike its like. Repeatable.")
    ] = None,
    track: options.Track = False,
    as_json: Json = False,
) -> None:
    """Check that a checkpoint is a faithful conversion of another.

    It reads safetensors, PyTorch checkpoints, .npz and ONNX, and accounts for every tensor on both sides.
    """
    # Nothing here multiplies matrices, and OpenBLAS's threads spin for a while once numpy is imported.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from bitwatch import compare_weights
    from bitwatch.cli.tables import finish
    from bitwatch.probes.weights.spec import WeightsSpec

    renames = options.by_name("--rename", map(_rule, rename or []))
    with working():
        outcome = compare_weights(track=track, **options.keys_given(context, WeightsSpec.model_fields, rename=renames))
    finish(outcome, as_json)


def _rule(written: str) -> tuple[str, str]:
    old, _, new = written.partition("=")
    if not (old and new):
        raise UserError(f"--rename \"{written}\" cannot be read. Write the baseline's name, =, and the candidate's.")
    return old, new

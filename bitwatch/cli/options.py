"""Options that several commands share, and how options become the keys of a probe."""

import copy
from collections.abc import Collection, Iterable
from typing import Annotated, Any, TypeVar

import typer
from typer.core import TyperCommand, TyperOption

from bitwatch.probes.errors import UserError

Value = TypeVar("Value")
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


class Command(TyperCommand):
    """Left to itself, the parser keeps only an option's last value, and the other would silently go unchecked."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        collector = copy.copy(self)
        collector.params = [copy.copy(each) for each in self.params]
        single = [each for each in collector.params if isinstance(each, TyperOption) and not each.multiple]
        for option in single:
            option.multiple = True
        values = collector.make_parser(ctx).parse_args(args=list(args))[0]
        for option in single:
            if isinstance(found := values.get(str(option.name)), list) and len(set(found)) > 1:
                names = " or ".join([option.opts[0], *option.secondary_opts])
                ctx.fail(f"{names} is given more than once, and takes one value. Keep one, or run once for each.")
        return super().parse_args(ctx, args)


def by_name(option: str, pairs: Iterable[tuple[str, Value]]) -> dict[str, Value]:
    """For a repeatable NAME=VALUE."""
    table: dict[str, Value] = {}
    for name, value in pairs:
        if table.setdefault(name, value) != value:
            raise UserError(f'{option} gives "{name}" two values. Keep one of them.')
    return table


def given(**keys: object) -> dict[str, Any]:
    """An option that was left out leaves its key at the probe's own default."""
    return {key: value for key, value in keys.items() if value is not None}


def keys_given(context: typer.Context, keys: Collection[str]) -> dict[str, Any]:
    """The options that are named as one of a probe's `keys`, less those that were left out."""
    chosen = {key: value for key, value in context.params.items() if key in keys and value not in (None, ())}
    return {key: list(value) if isinstance(value, tuple) else value for key, value in chosen.items()}


def tolerance_table(
    *, exact: bool = False, max_ulp: int | None, rtol: float | None, atol: float | None, min_cosine: float | None
) -> dict[str, Any] | None:
    """None if no limit was set, since an empty table would replace a family's default of exact bits."""
    return given(exact=exact or None, max_ulp=max_ulp, rtol=rtol, atol=atol, min_cosine=min_cosine) or None

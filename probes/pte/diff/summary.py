"""Two programs side by side, in counts."""

from collections import Counter
from collections.abc import Iterator

from pydantic import BaseModel

from bitwatch.probes.errors import listing, one_line
from bitwatch.probes.pte.diff.op_names import signature
from bitwatch.probes.pte.reader.program import PORTABLE, Program


class SideSummary(BaseModel):
    ops: int
    op_counts: dict[str, int]
    delegated_ops: int
    delegate_calls: int
    op_types_only_here: list[str]
    signatures_only_here: list[str]
    constants: int
    constants_in_other: int
    """Those whose bytes the other side also has, anywhere."""
    constant_bytes: int
    planned_bytes: int
    file_bytes: int

    @property
    def measures(self) -> dict[str, float]:
        return {name: value for name, value in self if isinstance(value, int)}


def summarize(program: Program, other: Program) -> SideSummary:
    ops, other_ops = program.ops, other.ops
    digests = {each.blob.digest for each in other.constants if each.blob.data is not None}
    return SideSummary(
        ops=len(ops),
        op_counts=dict(Counter(op.name for op in ops).most_common()),
        delegated_ops=sum(op.backend != PORTABLE for op in ops),
        delegate_calls=len(program.partitions),
        op_types_only_here=sorted({op.name for op in ops} - {op.name for op in other_ops}),
        signatures_only_here=sorted({*map(signature, ops)} - {*map(signature, other_ops)}),
        constants=len(program.constants),
        constants_in_other=sum(each.blob.digest in digests for each in program.constants),
        constant_bytes=sum(each.size or 0 for each in program.constants),
        planned_bytes=sum(size for method in program.methods.values() for size in method.arenas),
        file_bytes=sum(file.stat().st_size for file in (program.path, *program.data_files)),
    )


def summary_lines(role: str, side: SideSummary) -> Iterator[str]:
    calls = f"{side.delegate_calls:,} delegate call{'s' * (side.delegate_calls != 1)}"
    yield (
        f"{role}: {side.ops:,} ops, {side.delegated_ops:,} of them in {calls}; "
        f"{side.constants_in_other:,} of {side.constants:,} constants are byte-identical in the other"
    )
    if side.op_types_only_here:
        yield f"  op types only here: {listing((one_line(name, 100) for name in side.op_types_only_here), 20)}"
    for number, text in enumerate(side.signatures_only_here[:6]):
        more = len(side.signatures_only_here) - 6
        yield f"  signature only here: {one_line(text, 200)}{f' (and {more} more)' * (number == 5 and more > 0)}"

"""One side, ready to run: its PTX, and the captured launch fitted to its parameters and shape."""

import dataclasses
import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from bitwatch.probes.errors import UserError, one_line
from bitwatch.probes.files.local import write_whole
from bitwatch.probes.replay.capture.corpus import find_ptx, read_ptx
from bitwatch.probes.replay.capture.files import same_bytes
from bitwatch.probes.replay.capture.launch import Allocation, Capability, Launch, cluster_problem, shape_problem
from bitwatch.probes.replay.capture.manifest import capability_written
from bitwatch.probes.replay.capture.reader import list_launches, read_launch
from bitwatch.probes.replay.compilers.entries import MOST_HIDDEN, find_entry, hidden_parameters, is_from_triton
from bitwatch.probes.replay.compilers.nvcc import compile_cuda, is_cuda_source
from bitwatch.probes.replay.executor.simulation import Instrument, Run, Settings, simulate_launch
from bitwatch.probes.replay.machine.lanes import Observer
from bitwatch.probes.replay.machine.memory import aligned
from bitwatch.probes.replay.pair.side import Side
from bitwatch.probes.replay.ptx.syntax import Function, Module
from bitwatch.probes.runtimes.scratch import scratch_folder
from bitwatch.probes.runtimes.settings import home_folder


@dataclass(frozen=True)
class Version:
    role: str
    side: Side
    launch: Launch
    module: Module
    settings: Settings = dataclasses.field(default_factory=Settings)

    @property
    def entry(self) -> Function:
        return self.module.functions[self.launch.kernel]

    @property
    def target(self) -> Capability | None:
        """The oldest GPU that its PTX runs on."""
        lines = (re.match(r"\s*\.target\s+(sm_\w+)", line) for line in self.module.lines)
        return next((capability_written(found[1]) for found in lines if found), None)

    def changed(self, **settings: object) -> "Version":
        return dataclasses.replace(self, settings=dataclasses.replace(self.settings, **settings))  # type: ignore[arg-type]

    def with_instrument(self, instrument: Instrument) -> "Version":
        return self.changed(instruments=(*self.settings.instruments, instrument))

    def run(self, observer: Observer | None = None) -> Run:
        return simulate_launch(self.launch, self.module, self.settings, observer)


def ptx_of(side: Side, source: Path, capability: Capability | None) -> Path:
    """What nvcc makes is kept, since the cause counts its lines."""
    if not is_cuda_source(source):
        return source
    with scratch_folder() as folder:
        compile_cuda(source, side.flags, capability, folder / "kernel.ptx")
        text = read_ptx(folder / "kernel.ptx")
    kept = home_folder() / "ptx" / f"{source.stem[:100]}-{hashlib.sha256(text.encode()).hexdigest()[:12]}.ptx"
    kept.parent.mkdir(parents=True, exist_ok=True)
    write_whole(kept, text)
    return kept


def launch_of_capture(role: str, side: Side, folder: Path, captured: Launch, frame: int) -> tuple[Launch, Path]:
    """A capture as a side brings its own PTX, shape and arguments, and must hold the same memory."""
    launches = list_launches(folder)
    alike = [
        each for each in launches if (side.kernel in each.kernel if side.kernel else each.kernel == captured.kernel)
    ]
    alike = alike or ([] if side.kernel else launches)
    if len(alike) < frame or len({each.kernel for each in alike}) > 1:
        name = one_line(side.kernel or captured.kernel, 120)
        raise UserError(f"{folder} has no launch {frame} of {name} to be the {role}. Name its kernel with ,kernel=.")
    own = read_launch(alike[frame - 1])
    ours, theirs = inputs_of(captured), inputs_of(own)
    if len(ours) != len(theirs) or not all(same_bytes(a.before, b.before) for a, b in zip(ours, theirs, strict=True)):
        raise UserError(f"{own.manifest} holds other memory than {captured.manifest}. Make both from the same arrays.")
    return own, find_ptx(own, None)


def inputs_of(launch: Launch) -> list[Allocation]:
    """All allocations but Triton's scratch, which is untyped, starts as zeros, and has one of the last pointers."""
    last = {each.allocation for each in launch.pointers if each.offset == len(launch.arguments) - 8 * MOST_HIDDEN}
    return [each for each in launch.allocations if not (each.index in last and _is_scratch(each, launch))]


def _is_scratch(allocation: Allocation, launch: Launch) -> bool:
    is_blank = not (allocation.dtype or allocation.after or any(launch.arguments[-8:]))
    return is_blank and not allocation.before.read_bytes().strip(b"\0")


def fitted(role: str, side: Side, launch: Launch, module: Module) -> Version:
    where = f"the {role}, {one_line(side.source, 200)},"
    entry = find_entry(module, side.kernel, launch.kernel, where, ",kernel=")
    required = entry.directives.get("reqntid")
    x, y, z = (*required, 1, 1)[:3] if required else launch.block
    grid, block = side.grid or launch.grid, side.block or (x, y, z)
    shared, cluster = launch.shared_bytes if side.shared is None else side.shared, side.cluster or launch.cluster
    if problem := shape_problem(grid, block, shared) or (cluster and cluster_problem(grid, cluster)):
        raise UserError(f"{where} cannot be launched: {problem}.")
    if required and block != (x, y, z):
        raise UserError(f"{where} needs a block of {x}x{y}x{z}, by its .reqntid. Leave out block=.")
    shape = {"grid": grid, "block": block, "shared_bytes": shared, "cluster": cluster}
    arguments = _arguments(where, launch, module, entry)
    return Version(role, side, dataclasses.replace(launch, kernel=entry.name, arguments=arguments, **shape), module)  # type: ignore[arg-type]


def _ends(entry: Function) -> list[int]:
    """Where the parameters end, from none of them to all."""
    ends = [0]
    for parameter in entry.parameters:
        ends.append(aligned(ends[-1], parameter.alignment) + parameter.size)
    return ends


def _arguments(where: str, launch: Launch, module: Module, entry: Function) -> bytes:
    """Triton's releases add different numbers of scratch pointers, which are null unless the kernel needs them."""
    given, ends = launch.arguments, _ends(entry)
    widest = max([8, *(each.alignment for each in entry.parameters)])
    if len(given) >= ends[-1]:
        spare = given[ends[-1] :]
        if len(given) <= aligned(ends[-1], 8) or (
            len(given) <= aligned(ends[-1], widest) + 8 * MOST_HIDDEN and not any(spare)
        ):
            return given[: ends[-1]]
    elif any(end <= len(given) <= aligned(end, 8) for end in ends[-1 - hidden_parameters(module, entry) :]):
        return given.ljust(ends[-1], b"\0")
    raise UserError(
        f"{where} takes {ends[-1]} bytes of parameters, but {launch.manifest} has {len(given)}. "
        "Give it the same parameters, or make a capture of it and name that as the side."
    )


def check_parameters(versions: Sequence[Version]) -> None:
    """Parameters that fill the same bytes may still be others, or in another order."""
    for number, (left, right) in enumerate(zip(*(each.entry.parameters for each in versions), strict=False)):
        kinds = {each.type.kind for each in (left, right) if each.type and not each.shape}
        if left.size != right.size or ("float" in kinds and kinds & {"signed", "unsigned"}):
            first, second = (f".{each.type.name}" if each.type else "opaque" for each in (left, right))
            raise UserError(
                f"parameter {number} is {first} of {left.size} bytes in the baseline, and {second} of {right.size} in "
                "the candidate. Give both the same parameters, or make a capture of each and name those as the sides."
            )


def may_need_more_shared_memory(version: Version) -> bool:
    """Triton's PTX does not say how much it needs, and another release or tile may need more than the capture has."""
    return version.side.shared is None and is_from_triton(version.module, version.entry)

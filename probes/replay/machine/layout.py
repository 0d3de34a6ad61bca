"""Where a launch's variables, parameters and functions lie. Each gets its place when it is first named."""

from collections.abc import Iterable

import numpy as np

from bitwatch.probes.errors import UserError
from bitwatch.probes.numerics.formats import Array
from bitwatch.probes.replay.capture.files import bytes_of
from bitwatch.probes.replay.capture.launch import Launch, cluster_problem
from bitwatch.probes.replay.machine.memory import Region, aligned
from bitwatch.probes.replay.ptx.operands import float_of
from bitwatch.probes.replay.ptx.parser import MAX_VARIABLE_BYTES
from bitwatch.probes.replay.ptx.syntax import Function, Integer, Malformed, Module, Name, Operand, Real, Scope, Variable
from bitwatch.probes.replay.ptx.types import TYPES, PtxType, Unsupported

_FIRST_ADDRESS = 0x0100_0000  # low, since a constant's address may be kept in 32 bits
_GUARD_BYTES = 1 << 12
_ON_CLUSTERS = {"explicitcluster", "reqnctapercluster"}
ALLOCA_BYTES = 16 << 10
RESERVED_SHARED = Variable("reserved", "shared", TYPES["b8"], 0, 16, shape=(288,))
"""What the driver sets aside for cooperative groups."""
GRID_WORKSPACE = Variable("the grid's barrier", "global", TYPES["u32"], 0, 16, shape=(4,), initial=((0, Integer(16)),))
"""What it gives a cooperative launch for a grid-wide sync: its own size, and the count of blocks that have come."""


def _start_of(variable: Variable, free: int) -> int:
    """An assembler orders variables as it likes. A byte array that it happens to align must not be misaligned here."""
    return aligned(free, max(variable.alignment, min(16, 1 << variable.size.bit_length() >> 1)))


class Layout:
    def __init__(self, module: Module, launch: Launch, entry: Function) -> None:
        self.module, self.launch, self.entry = module, launch, entry
        self.functions = [entry]
        """Those that the launch may reach. It grows while they are decoded."""
        self.function_addresses: dict[int, Function] = {}
        self.unrecorded: set[Variable] = set()
        """Module variables that the host may have set, and that neither the capture nor the PTX gives a value."""
        self.static_shared_bytes = self.kernel_frame = self.call_frame = 0
        self.alloca_starts: dict[Function, int] = {}
        """In the frame of each function that needs the room."""
        self._dynamic_alignment, self._frame_alignment = 16, 16
        self._free = _FIRST_ADDRESS
        self._addresses: dict[Variable | Function, int] = {}
        self._scope_ends: dict[Scope, int] = {}
        self._initial: dict[Variable, Array] = {}
        self._blank: list[tuple[Variable, PtxType]] = []
        self._variable_room = MAX_VARIABLE_BYTES
        self._arguments_at = self._reserve(len(launch.arguments), 256)
        self._place_kernel_parameters()
        x, y, z = (*entry.directives.get("reqnctapercluster", launch.cluster or ()), 1, 1, 1)[:3]
        self.cluster = x, y, z
        self._check_cluster()

    def _check_cluster(self) -> None:
        launch, place = self.launch, f"{self.module.path}, line {self.entry.line}"
        if launch.cluster is None and self.entry.directives.keys() & _ON_CLUSTERS == {"explicitcluster"}:
            raise UserError(f'{place}: this kernel runs in clusters. Add a line "cluster X Y Z" to {launch.manifest}.')
        if launch.cluster not in (None, self.cluster) or cluster_problem(launch.grid, self.cluster):
            raise UserError(
                f"{place}: clusters of {self.cluster} do not fit the launch in {launch.manifest}. Check that this is "
                "the PTX that was launched."
            )

    def _place_kernel_parameters(self) -> None:
        end = 0
        for parameter in self.entry.parameters:
            start = aligned(end, parameter.alignment)
            self._addresses[parameter], end = self._arguments_at + start, start + parameter.size
        widest = max([8, *(parameter.alignment for parameter in self.entry.parameters)])
        if not end <= (given := len(self.launch.arguments)) <= aligned(end, widest):
            raise UserError(
                f"{self.module.path}, line {self.entry.line}: {self.entry.name} takes {end} bytes of parameters, but "
                f"{self.launch.manifest} has {given}. Check that this is the PTX that was launched."
            )

    def _reserve(self, size: int, alignment: int) -> int:
        start = aligned(self._free, alignment)
        for allocation in sorted(self.launch.allocations, key=lambda each: each.base):
            if allocation.base < start + size + _GUARD_BYTES and start < allocation.base + allocation.size:
                start = aligned(allocation.base + allocation.size + _GUARD_BYTES, alignment)
        self._free = start + size + _GUARD_BYTES
        return start

    def space_of(self, variable: Variable) -> str:
        """The parameters of a call live in the threads' frames."""
        return "local" if variable.space == "param" and variable not in self.entry.parameters else variable.space

    def reach(self, function: Function) -> None:
        if function not in self.functions and function.statements is not None:
            self.functions.append(function)

    def function_address(self, function: Function) -> int:
        if function not in self._addresses:
            self._addresses[function] = self._reserve(0, 16)
            self.function_addresses[self._addresses[function]] = function
            self.reach(function)
        return self._addresses[function]

    def address_of(self, variable: Variable) -> int:
        """In its own space. For one in a frame, or in dynamic shared memory, from the start of that."""
        if variable not in self._addresses:
            if variable.type is None:
                raise Unsupported("texture and surface references are not supported, only objects")
            if variable.space in ("global", "const"):
                self._place_module_variable(variable)
                self._initialise()
            elif variable.space != "shared":
                raise Unsupported(f"a .{variable.space} variable outside a function is not supported")
            elif variable.external:
                self._addresses[variable] = 0
                self._dynamic_alignment = max(self._dynamic_alignment, variable.alignment)
            else:
                self._addresses[variable] = _start_of(variable, self.static_shared_bytes)
                self.static_shared_bytes = self._addresses[variable] + variable.size
        return self._addresses[variable]

    def _place_module_variable(self, variable: Variable) -> None:
        if recorded := next((each for each in self.launch.allocations if each.symbol == variable.name), None):
            self._addresses[variable] = recorded.base
            return
        if variable.external or variable.type is None:
            raise Unsupported(f"{variable.name} is defined in another module, and the capture does not hold it")
        if variable.size > self._variable_room:
            raise Unsupported("the module's variables are over the limit of 4 GiB together")
        self._variable_room -= variable.size
        self._addresses[variable] = self._reserve(variable.size, max(variable.alignment, 256))
        self._initial[variable] = np.zeros(variable.size, np.uint8)
        self._blank.append((variable, variable.type))
        if not variable.initial:
            self.unrecorded.add(variable)

    def _initialise(self) -> None:
        """Those just placed, and those that they point to. If one cannot be, none keeps its place."""
        try:
            for variable, kind in self._blank:
                words = self._initial[variable].view(kind.storage)
                for index, value in variable.initial:
                    words[index] = immediate(self._resolved(value) if isinstance(value, Name) else value, kind)[0]
        except Unsupported:
            for variable, _ in self._blank:
                del self._addresses[variable], self._initial[variable]
            raise
        finally:
            self._blank = []

    def _resolved(self, name: Name) -> Integer:
        if function := self.module.functions.get(name.text):
            address = self.function_address(function)
        elif (variable := self.module.scope.find(name.text)) and variable.space in ("global", "const"):
            if variable not in self._addresses:
                self._place_module_variable(variable)
            address = self._addresses[variable] + name.offset
        else:
            raise Malformed(f"{name.text}, in an initialiser, is no function or .global or .const variable")
        return Integer(address if name.byte is None else address >> 8 * name.byte & 0xFF)

    def place_frame(self, function: Function, scopes: Iterable[Scope]) -> None:
        """Scopes that stand side by side share their bytes."""
        size = max(self._scope_end(scope) for scope in (function.scope, *scopes))
        if any(each.opcode in ("alloca", "stacksave", "stackrestore") for each in function.statements or ()):
            self.alloca_starts[function] = aligned(size, 16)
            size = self.alloca_starts[function] + ALLOCA_BYTES
        if function is self.entry:
            self.kernel_frame = size
        else:
            self.call_frame = max(self.call_frame, size)

    def _scope_end(self, scope: Scope) -> int:
        if scope.parent is None:
            return 0
        if scope not in self._scope_ends:
            end = self._scope_end(scope.parent)
            for variable in scope.variables.values():
                if self.space_of(variable) == "local":
                    self._frame_alignment = max(self._frame_alignment, variable.alignment)
                    self._addresses[variable] = _start_of(variable, end)
                    end = self._addresses[variable] + variable.size
            self._scope_ends[scope] = end
        return self._scope_ends[scope]

    def frame_start(self, depth: int) -> int:
        if not depth:
            return 0
        alignment = self._frame_alignment
        return aligned(self.kernel_frame, alignment) + (depth - 1) * aligned(self.call_frame, alignment)

    def frame_end(self, depth: int) -> int:
        return self.frame_start(depth) + (self.call_frame if depth else self.kernel_frame)

    @property
    def dynamic_shared_start(self) -> int:
        return aligned(self.static_shared_bytes, self._dynamic_alignment)

    @property
    def shared_bytes(self) -> int:
        dynamic = self.launch.shared_bytes
        return self.dynamic_shared_start + dynamic if dynamic else self.static_shared_bytes

    @property
    def shared_arrays(self) -> dict[Variable, range]:
        """The addresses of each. All that are dynamic have the same."""
        dynamic = range(self.dynamic_shared_start, self.shared_bytes)
        return {
            each: dynamic if each.external else range(start, start + each.size)
            for each, start in self._addresses.items()
            if isinstance(each, Variable) and each.space == "shared"
        }

    def regions(self) -> list[Region]:
        """Global memory as the launch finds it. A page of an allocation is read when touched, and copied if written."""
        arguments = np.frombuffer(self.launch.arguments, np.uint8)
        regions = [Region("the parameters", self._arguments_at, arguments, writable=False)]
        for variable, initial in self._initial.items():
            writable = variable.space == "global"
            data = initial.copy() if variable.initial else np.zeros(len(initial), np.uint8)
            regions.append(Region(variable.name, self._addresses[variable], data, writable, is_output=writable))
            regions[-1].starts_undefined = variable in self.unrecorded
        for each in self.launch.allocations:
            data = bytes_of(each.before) if each.size else np.zeros(0, np.uint8)
            regions.append(Region(each.label, each.base, data, is_output=True, allocation=each))
        return sorted(regions, key=lambda region: (region.base, len(region.data)))


def immediate(operand: Operand, kind: PtxType) -> Array:
    """One element, of the type's storage."""
    if not isinstance(operand, Integer | Real):
        raise Malformed("a single register or constant is needed here")
    if kind.bits > 64:
        raise Unsupported("a constant of 128 bits is not supported")
    if isinstance(operand, Integer):
        if kind.kind == "float" and operand.value:
            raise Malformed(f"the whole number {operand.value} is no .{kind.name} constant")
        return np.array([operand.value != 0 if kind.kind == "pred" else operand.value % (1 << kind.bits)], kind.storage)
    if kind.bits not in (32, 64) or not (kind.kind == "bits" or kind.name in ("f32", "f64")):
        raise Malformed(f"a floating-point constant cannot stand where .{kind.name} is needed")
    if operand.width == kind.bits:
        return np.array([operand.bits], kind.storage)
    with np.errstate(over="ignore"):
        return np.array([float_of(operand)]).astype(f"f{kind.size}").view(kind.storage)

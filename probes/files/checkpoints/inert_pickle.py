"""Reading a pickle as data. Nothing that it names is imported or called.

`pickle.Unpickler` with its own `find_class` would still allocate whatever a damaged length or memo index asks for.
"""

import pickletools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import IO, Any, cast

from bitwatch.probes.errors import one_line
from bitwatch.probes.numerics.formats import Array

MAX_PICKLE_BYTES = 64 << 20

_LITERALS = {
    *"INT BININT BININT1 BININT2 LONG LONG1 LONG4 FLOAT BINFLOAT STRING BINSTRING SHORT_BINSTRING".split(),
    *"UNICODE BINUNICODE SHORT_BINUNICODE BINUNICODE8 BINBYTES SHORT_BINBYTES BINBYTES8 BYTEARRAY8".split(),
}
_FRESH: dict[str, Callable[[], object]] = {
    "NONE": lambda: None,
    "NEWTRUE": lambda: True,
    "NEWFALSE": lambda: False,
    "EMPTY_TUPLE": tuple,
    "EMPTY_LIST": list,
    "EMPTY_SET": list,
    "EMPTY_DICT": dict,
}


class NeedsCode(Exception):
    """Its argument is the name of the global."""


@dataclass(frozen=True)
class Builder:
    """Our stand-in for a function or class that a pickle may call."""

    build: Callable[..., object]


def as_dict(pairs: Any = ()) -> dict[object, object]:
    """Hashing a tuple that is nested deeply enough crashes Python, so such a key is replaced."""
    items = pairs.items() if isinstance(pairs, dict) else pairs
    return {_Key() if isinstance(key, tuple) and not _is_flat(key) else key: value for key, value in items}


def _is_flat(key: tuple[object, ...]) -> bool:
    return all(isinstance(item, str | int | float | None) for item in key)


class _Key:
    def __str__(self) -> str:
        return "key"


class Pickles:
    """The pickles that follow one another from the start of `data`."""

    def __init__(self, data: Array, known: Mapping[str, object], persistent: Callable[[Any], object]) -> None:
        self._data, self._known, self._persistent = data[:MAX_PICKLE_BYTES].data, known, persistent
        self.position = 0

    def read(self, size: int) -> bytes:
        if self.position + size > len(self._data):
            raise ValueError(f"it is cut short, or over the limit of {MAX_PICKLE_BYTES >> 20} MiB")
        self.position += size
        return bytes(self._data[self.position - size : self.position])

    def readline(self) -> bytes:
        return self.read(bytes(self._data[self.position : self.position + 1000]).find(b"\n") + 1)

    def next(self) -> Any:
        self._stack: list[Any] = []
        self._outer: list[list[Any]] = []
        self._memo: dict[int, Any] = {}
        try:
            for opcode, argument, _ in pickletools.genops(cast(IO[bytes], self)):
                self._step(opcode.name, argument)
            [value] = self._stack
        except (ValueError, LookupError, TypeError, AttributeError, DeprecationWarning) as error:
            raise ValueError(f"its pickle fails at byte {self.position:,}: {one_line(error, 200)}") from None
        return value

    def _since_mark(self) -> list[Any]:
        items, self._stack = self._stack, self._outer.pop()
        return items

    def _take(self, count: int) -> list[Any]:
        return [self._stack.pop() for _ in range(count)][::-1]

    def _global(self, module: str, name: str) -> object:
        if (full := module + "." + name) not in self._known:
            raise NeedsCode(one_line(full, 120))
        return self._known[full]

    def _step(self, name: str, argument: Any) -> None:
        match name:
            case "PUT" | "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                self._memo[len(self._memo) if argument is None else argument] = self._stack[-1]
            case "MARK":
                self._outer.append(self._stack)
                self._stack = []
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = self._take(1) if name == "APPEND" else self._since_mark()
                self._stack[-1].extend(items)
            case "SETITEM" | "SETITEMS":
                items = self._take(2) if name == "SETITEM" else self._since_mark()
                self._stack[-1].update(as_dict(zip(items[::2], items[1::2], strict=True)))
            case "BUILD" | "POP":  # the state of what may be built is bookkeeping, such as a state dict's versions
                self._stack.pop()
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                value = self._value(name, argument)
                self._stack.append(value)

    def _value(self, name: str, argument: Any) -> object:
        if name in _LITERALS:
            return argument
        if name in _FRESH:
            return _FRESH[name]()
        match name:
            case "GET" | "BINGET" | "LONG_BINGET":
                return self._memo[argument]
            case "TUPLE" | "FROZENSET":
                return tuple(self._since_mark())
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                return tuple(self._take(int(name[-1])))
            case "GLOBAL":
                return self._global(*argument.split(" ", 1))
            case "STACK_GLOBAL":
                return self._global(*self._take(2))
            case "INST":
                raise NeedsCode(one_line(argument.replace(" ", "."), 120))
            case "REDUCE" | "NEWOBJ":
                builder, arguments = self._take(2)
                return builder.build(*arguments)
            case "BINPERSID":
                return self._persistent(self._stack.pop())
        raise ValueError(f"a checkpoint has no use for the instruction {name}")

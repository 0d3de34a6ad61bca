"""Parsing a module. Any opcode and modifier is let through: whether it can run is for the decoder to say."""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from bitwatch.probes.replay.ptx.operands import initial_value, literal, operand_list, whole_number
from bitwatch.probes.replay.ptx.syntax import (
    Function,
    Malformed,
    Module,
    Name,
    Operand,
    Scope,
    SourceLine,
    Statement,
    Variable,
    bad_ptx,
)
from bitwatch.probes.replay.ptx.tokens import END, Tokens
from bitwatch.probes.replay.ptx.types import TYPES

_LINKAGE = (".visible", ".extern", ".weak", ".common")
_NO_MODIFIERS = (".reg", ".loc", ".pragma")
_MOST_NAMES = 4096

SPACES = (".reg", ".param", ".global", ".const", ".shared", ".local", ".tex")
MAX_VARIABLE_BYTES = 1 << 32
_OPAQUE = (".texref", ".surfref", ".samplerref")


def parse_module(text: str, path: Path) -> Module:
    parser = _Parser(text, path)
    try:
        while parser.tokens.next != END:
            parser.top_level()
    except Malformed as problem:
        raise bad_ptx(path, parser.tokens.line, problem) from None
    return parser.module


class _Parser:
    def __init__(self, text: str, path: Path) -> None:
        self.tokens = Tokens(text)
        self.module = Module(path, text.split("\n"))
        self.source: SourceLine | None = None
        self.outermost: dict[tuple[int, int, int], SourceLine] = {}

    def top_level(self) -> None:
        tokens = self.tokens
        if self._annotation() or tokens.accept(";"):
            return
        if tokens.accept(".version"):
            self.module.version = tuple(int(part) for part in tokens.next.split(".") if part.isdecimal())
            literal(tokens)
        elif tokens.accept(".address_size"):
            literal(tokens)
        elif tokens.accept(".target"):
            self.module.is_debug = "debug" in self._names()
        elif tokens.accept(".section"):
            tokens.take()
            _skip_brackets(tokens, "{", "}")
        elif tokens.accept(".alias"):
            alias = tokens.name()
            tokens.expect(",")
            if (original := tokens.name()) not in self.module.functions:
                raise Malformed(f"the function {original} is not declared")
            self.module.functions[alias] = self.module.functions[original]
            tokens.expect(";")
        else:
            external = tokens.next in _LINKAGE and tokens.take() == ".extern"
            if tokens.next in (".entry", ".func"):
                self._function()
            elif tokens.next in SPACES:
                _declare(tokens, self.module.scope, external)
            else:
                raise tokens.unexpected("a directive such as .entry or .global")

    def _annotation(self) -> bool:
        """What may stand anywhere and computes nothing."""
        tokens = self.tokens
        if tokens.accept(".pragma"):
            self._string()
            while tokens.accept(","):
                self._string()
            tokens.expect(";")
        elif tokens.accept(".file"):
            number = tokens.count()
            parts = [self._string()]
            if tokens.next[0] == '"':  # a folder, then a name
                parts.append(self._string())
            self.module.files[number] = "/".join(parts)
            while tokens.accept(","):
                tokens.count()
        elif tokens.accept(".loc"):
            self._location()
        else:
            return False
        return True

    def _names(self) -> list[str]:
        """Separated by commas. `L<3>` stands for L0, L1 and L2."""
        tokens, names = self.tokens, list[str]()
        while not names or tokens.accept(","):
            name = tokens.name()
            if not tokens.accept("<"):
                names.append(name)
                continue
            if not 0 < (count := tokens.count()) <= _MOST_NAMES - len(names):
                raise Malformed(f"a list needs from 1 to {_MOST_NAMES:,} names")
            names += (f"{name}{number}" for number in range(count))
            tokens.expect(">")
        return names

    def _string(self) -> str:
        if self.tokens.next[0] != '"' or len(self.tokens.next) < 2:
            raise self.tokens.unexpected("text in quotes")
        return self.tokens.take()[1:-1]

    def _location(self) -> None:
        tokens = self.tokens
        place, caller = (tokens.count(), tokens.count(), tokens.count()), None
        while tokens.accept(","):
            if tokens.name() == "inlined_at":
                at = (tokens.count(), tokens.count(), tokens.count())
                caller = self.outermost.get(at) or SourceLine(*at[:2])
            else:
                tokens.take()
                if tokens.accept("+"):
                    tokens.count()
        self.source = SourceLine(*place[:2], caller) if place[1] else None
        self.outermost[place] = caller or SourceLine(*place[:2])

    def _function(self) -> None:
        tokens, scope = self.tokens, Scope(self.module.scope)
        is_entry = tokens.take() == ".entry"
        if tokens.accept(".attribute"):
            _skip_brackets(tokens, "(", ")")
        results = [] if is_entry else _parameter_list(tokens, scope)
        function = Function(tokens.name(), tokens.line, is_entry, scope, _parameter_list(tokens, scope), results)
        while tokens.at_directive:
            if not self._annotation():
                word, counts = tokens.take()[1:], []
                while tokens.next[0].isdigit():
                    counts.append(tokens.count())
                    tokens.accept(",")
                function.directives[word] = tuple(counts)
        known = self.module.functions.setdefault(function.name, function)
        if tokens.next != "{":
            tokens.expect(";")
            return
        if known.statements is not None:
            raise Malformed(f"{function.name} is defined twice")
        self.module.functions[function.name], function.statements, self.source = function, [], None
        self._block(function.statements, Scope(scope))

    def _block(self, statements: list[Statement], scope: Scope) -> None:
        tokens = self.tokens
        tokens.expect("{")
        with tokens.nested():
            while not tokens.accept("}"):
                if tokens.at_name or tokens.next == "@":
                    self._statement(statements, scope)
                elif tokens.next == "{":
                    self._block(statements, Scope(scope))
                elif tokens.next in SPACES or tokens.next == ".extern":
                    _declare(tokens, scope, tokens.accept(".extern"))
                elif not (self._annotation() or tokens.accept(";")):
                    raise tokens.unexpected('an instruction, a declaration or "}"')

    def _statement(self, statements: list[Statement], scope: Scope) -> None:
        tokens, guard = self.tokens, None
        if tokens.accept("@"):
            negated = tokens.accept("!")
            guard = Name(tokens.name(), negated)
        word, line = tokens.name(), tokens.line
        if guard is None and tokens.accept(":"):
            self._label(word, len(statements), scope)
            return
        if not word[0].isalpha():
            raise Malformed(f'expected an instruction, but found "{word[:40]}"')
        while tokens.at_directive and tokens.next not in _NO_MODIFIERS:
            word += tokens.take()
        opcode, *modifiers = word.split(".")
        operands = operand_list(tokens, ";", is_call=opcode == "call")
        statements.append(Statement(line, opcode, tuple(modifiers), operands, guard, scope, self.source))

    def _label(self, name: str, index: int, scope: Scope) -> None:
        tokens = self.tokens
        if tokens.accept(".branchtargets"):
            scope.branch_targets[name] = tuple(self._names())
            tokens.expect(";")
        elif tokens.next in (".callprototype", ".calltargets"):  # a call is checked against the function it reaches
            while tokens.take() != ";":
                pass
        elif name in scope.labels:
            raise Malformed(f"the label {name} is defined twice")
        else:
            scope.labels[name] = index


def _declare(tokens: Tokens, scope: Scope, external: bool = False) -> None:
    """One statement, which may name several variables."""
    kind = replace(_kind(tokens), external=external)
    while True:
        _variable(tokens, scope, kind)
        if not tokens.accept(","):
            break
    tokens.expect(";")


def _parameter_list(tokens: Tokens, scope: Scope) -> list[Variable]:
    found: list[Variable] = []
    if tokens.accept("("):
        while not tokens.accept(")"):
            if found:
                tokens.expect(",")
            if tokens.next not in (".param", ".reg"):
                raise tokens.unexpected("a parameter")
            found.append(_variable(tokens, scope, _kind(tokens)))
    return found


def _skip_brackets(tokens: Tokens, opening: str, closing: str) -> None:
    tokens.expect(opening)
    depth = 1
    while depth:
        token = tokens.take()
        depth += (token == opening) - (token == closing)


def _kind(tokens: Tokens) -> Variable:
    """All that comes before the name."""
    space, line = tokens.take()[1:], tokens.line
    type_word, alignment, width, is_pointer = None, 1, 1, False
    while tokens.at_directive:
        word = tokens.take()
        if word == ".align":
            stated = tokens.count()
            if stated.bit_count() != 1 or stated > 1 << 20:
                raise Malformed(f"an alignment of {stated} is not a power of two up to 1 MiB")
            alignment = alignment if is_pointer else stated  # after .ptr it speaks of what is pointed at
        elif word in (".v2", ".v4", ".v8"):
            width = int(word[2])
        elif word == ".attribute":
            _skip_brackets(tokens, "(", ")")
        elif word == ".ptr" or (is_pointer and word in SPACES):
            is_pointer = True
        elif type_word is None and (word[1:] in TYPES or word in _OPAQUE):
            type_word = word
        else:
            raise Malformed(f"{word[:40]} does not belong in this declaration")
    if type_word is None:
        raise tokens.unexpected("a type")
    kind = None if space == "tex" else TYPES.get(type_word[1:])
    return Variable("", space, kind, line, max(alignment, (kind.size if kind else 8) * width), width)


def _variable(tokens: Tokens, scope: Scope, kind: Variable) -> Variable:
    variable = replace(kind, name=tokens.name())
    if tokens.accept("<"):
        scope.numbered[variable.name] = (tokens.count(), variable)
        tokens.expect(">")
        return variable
    shape: list[int] = []
    while tokens.accept("["):
        shape.append(0 if tokens.next == "]" else whole_number(tokens))
        tokens.expect("]")
        if shape[-1] < 0 or len(shape) > 16:
            raise Malformed("an array needs at most 16 sizes, none of them negative")
    initial: tuple[tuple[int, Operand], ...] = ()
    if tokens.accept("="):
        if kind.space not in ("global", "const"):
            raise Malformed(f"a .{kind.space} variable takes no initial value")
        if kind.type is None:
            _skip_brackets(tokens, "{", "}")
        else:
            extents = [*shape, kind.width] if kind.width > 1 else list(shape)
            initial = tuple(_initialiser(tokens, extents, 0))
            if shape and not shape[0] and initial:
                shape[0] = initial[-1][0] // max(1, math.prod(extents[1:])) + 1
            if initial and initial[-1][0] >= math.prod(shape) * kind.width:
                raise Malformed(f"{variable.name} has more initial values than elements")
    variable = replace(variable, shape=tuple(shape), initial=initial)
    if variable.size > MAX_VARIABLE_BYTES:
        raise Malformed(f"{variable.name} is over the limit of 4 GiB for a variable")
    if (known := scope.variables.get(variable.name)) is None or (known.external and not variable.external):
        scope.variables[variable.name] = variable
    elif not variable.external and variable.name != "_":
        raise Malformed(f"{variable.name} is already declared, at line {known.line}")
    return variable


def _initialiser(tokens: Tokens, extents: list[int], start: int) -> Iterator[tuple[int, Operand]]:
    if not extents:
        yield start, initial_value(tokens)
        return
    tokens.expect("{")
    index = 0
    while not tokens.accept("}"):
        if index:
            tokens.expect(",")
        if extents[0] and index >= extents[0]:
            raise Malformed("an array has more initial values than elements")
        yield from _initialiser(tokens, extents[1:], start + index * math.prod(extents[1:]))
        index += 1

"""Parsing literals, constant expressions, operands, and the values that initialise variables."""

import math
import operator
import re
import struct
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from bitwatch.probes.errors import one_line
from bitwatch.probes.replay.ptx.syntax import Arguments, Brackets, Integer, Malformed, Name, Operand, Pair, Real, Vector
from bitwatch.probes.replay.ptx.tokens import Tokens

Constant = Integer | Real
WARP_SIZE = 32

_INTEGER = re.compile(r"(?:0[xX](?P<x>[0-9a-fA-F]+)|0[bB](?P<b>[01]+)|(?P<o>0[0-7]*)|(?P<d>[1-9][0-9]{0,19}))(?P<u>U)?")
_BASES = {"x": 16, "b": 2, "o": 8, "d": 10}
_LEVELS = ["||", "&&", "|", "^", "&", "== !=", "< > <= >=", "<< >>", "+ -", "* / %"]
_PRECEDENCE = {sign: level for level, signs in enumerate(_LEVELS) for sign in signs.split()}
_COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    ">": operator.gt,
    "<=": operator.le,
    ">=": operator.ge,
}
_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {"+": operator.add, "-": operator.sub, "*": operator.mul}
_BITWISE: dict[str, Callable[[int, int], int]] = {"|": operator.or_, "^": operator.xor, "&": operator.and_}

_BYTE_MASKS = {0xFF << 8 * byte: byte for byte in range(8)}
_COMPONENTS = (".x", ".y", ".z", ".w")


def float_of(real: Real) -> float:
    value: float = struct.unpack("<f" if real.width == 32 else "<d", real.bits.to_bytes(real.width // 8, "little"))[0]
    return value


def double(value: float) -> Real:
    return Real(int.from_bytes(struct.pack("<d", value), "little"), 64)


def constant(tokens: Tokens, least: str = "||") -> Constant:
    """`least` is the loosest operator that belongs to it."""
    value = _binary(tokens, _PRECEDENCE[least])
    if least == "||" and tokens.accept("?"):
        with tokens.nested():
            chosen = constant(tokens)
            tokens.expect(":")
            other = constant(tokens)
        return chosen if _whole(value).value else other
    return value


def whole_number(tokens: Tokens, least: str = "||") -> int:
    return _whole(constant(tokens, least)).value


def _whole(value: Constant) -> Integer:
    if isinstance(value, Real):
        raise Malformed("a whole number is needed here")
    return value


def _wrapped(value: int, unsigned: bool) -> Integer:
    value %= 1 << 64
    return Integer(value if unsigned or value < 1 << 63 else value - (1 << 64), unsigned)


def _binary(tokens: Tokens, level: int) -> Constant:
    left = _unary(tokens)
    while _PRECEDENCE.get(tokens.next, -1) >= level:
        sign = tokens.take()
        with tokens.nested():
            right = _binary(tokens, _PRECEDENCE[sign] + 1)
        if isinstance(left, Real) and isinstance(right, Real):
            left = _on_reals(sign, float_of(left), float_of(right))
        else:
            left = _on_integers(sign, _whole(left), _whole(right))
    return left


def _on_reals(sign: str, left: float, right: float) -> Constant:
    if sign in _COMPARISONS:
        return Integer(int(_COMPARISONS[sign](left, right)))
    if sign in _ARITHMETIC:
        return double(_ARITHMETIC[sign](left, right))
    if sign != "/" or not right:
        raise Malformed(f"{left} {sign} {right} has no value")
    return double(left / right)


def _on_integers(sign: str, first: Integer, second: Integer) -> Integer:
    if sign in ("<<", ">>"):
        amount = min(second.value % (1 << 32), 64)
        return _wrapped(first.value << amount if sign == "<<" else first.value >> amount, first.unsigned)
    unsigned = first.unsigned or second.unsigned or sign == "%"
    left, right = _wrapped(first.value, unsigned).value, _wrapped(second.value, unsigned).value
    if sign in _COMPARISONS:
        return Integer(int(_COMPARISONS[sign](left, right)))
    if sign in ("&&", "||"):
        return Integer(int(bool(left and right) if sign == "&&" else bool(left or right)))
    if sign not in "/%":
        return _wrapped((_ARITHMETIC | _BITWISE)[sign](left, right), unsigned)
    if not right:
        raise Malformed("a constant is divided by zero")
    quotient = abs(left) // abs(right) * int(math.copysign(1, left * right))
    return _wrapped(quotient if sign == "/" else left % right, unsigned)


def _unary(tokens: Tokens) -> Constant:
    if tokens.next not in ("(", "+", "-", "~", "!"):
        return literal(tokens)
    sign = tokens.take()
    with tokens.nested():
        if sign == "(":
            cast = tokens.take() if tokens.next in (".s64", ".u64") else None
            inner = None if cast else constant(tokens)
            tokens.expect(")")
            return inner or _wrapped(_whole(_unary(tokens)).value, cast == ".u64")
        value = _unary(tokens)
    if sign == "+":
        return value
    if isinstance(value, Real) and sign == "-":
        return Real(value.bits ^ 1 << value.width - 1, value.width)
    number = _whole(value)
    if sign == "-":
        return _wrapped(-number.value, number.unsigned)
    return _wrapped(~number.value, True) if sign == "~" else Integer(int(not number.value))


def literal(tokens: Tokens) -> Constant:
    if tokens.accept("WARP_SZ"):
        return Integer(WARP_SIZE)
    if not re.match(r"\.?[0-9]", tokens.next):
        raise tokens.unexpected("an operand")
    token = tokens.take()
    if parts := _INTEGER.fullmatch(token):
        value = next(int(parts[group], base) for group, base in _BASES.items() if parts[group])
        if value < 1 << 64:
            return Integer(value, bool(parts["u"]) or value >= 1 << 63)
    elif re.fullmatch("0[fF][0-9a-fA-F]{8}|0[dD][0-9a-fA-F]{16}", token):
        return Real(int(token[2:], 16), 4 * len(token[2:]))
    elif re.fullmatch(r"[0-9]*\.[0-9]*(?:[eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+", token):
        return double(float(token))
    raise Malformed(f'"{one_line(token, 40)}" is not a number of at most 64 bits')


def operand_list(tokens: Tokens, closing: str, is_call: bool = False) -> tuple[Operand, ...]:
    items = []
    if tokens.next != closing:
        items.append(_operand(tokens, is_call))
        while tokens.accept(","):
            items.append(_operand(tokens, is_call))
    tokens.expect(closing)
    return tuple(items)


def _operand(tokens: Tokens, is_call: bool) -> Operand:
    first = _single(tokens, is_call)
    return Pair(first, Name(tokens.name())) if tokens.accept("|") else first


def _single(tokens: Tokens, is_call: bool) -> Operand:
    if tokens.at_name and tokens.next != "WARP_SZ":
        return _name(tokens)
    if tokens.next in ("{", "[") or (is_call and tokens.next == "("):
        opening = tokens.take()
        with tokens.nested():
            items = operand_list(tokens, {"{": "}", "[": "]", "(": ")"}[opening])
        if opening == "[":
            tokens.accept(".unified")  # with one GPU, a unified address is an address like any other
        return Vector(items) if opening == "{" else Brackets(items) if opening == "[" else Arguments(items)
    if tokens.accept("!"):
        return Name(tokens.take(), negated=True) if tokens.at_name else Integer(int(not whole_number(tokens, "*")))
    return constant(tokens)


def _name(tokens: Tokens) -> Name:
    name = Name(tokens.name())
    if tokens.next in _COMPONENTS:
        name = Name(name.text + tokens.take())
    if tokens.accept("["):
        index = tokens.take() if tokens.at_name and tokens.next != "WARP_SZ" else None
        name = replace(name, index=index, element=0 if index and tokens.next == "]" else _count(tokens, index))
        tokens.expect("]")
    return _with_offset(name, tokens)


def _count(tokens: Tokens, index: str | None) -> int:
    if index:
        tokens.expect("+")
    return whole_number(tokens)


def _with_offset(name: Name, tokens: Tokens) -> Name:
    return replace(name, offset=whole_number(tokens, "+")) if tokens.next in ("+", "-") else name


def initial_value(tokens: Tokens) -> Operand:
    if tokens.at_name and tokens.next != "WARP_SZ":
        return _address(tokens)
    if tokens.next[:4].lower() != "0xff":
        return constant(tokens)
    mask = literal(tokens)
    if not tokens.accept("("):
        return mask
    if not isinstance(mask, Integer) or (byte := _BYTE_MASKS.get(mask.value)) is None:
        raise Malformed("a mask in an initialiser must select one byte")
    inner = replace(_address(tokens), byte=byte) if tokens.at_name else Integer(whole_number(tokens) >> 8 * byte & 0xFF)
    tokens.expect(")")
    return inner


def _address(tokens: Tokens) -> Name:
    text = tokens.name()
    if text != "generic" or not tokens.accept("("):
        return _with_offset(Name(text), tokens)
    name = Name(tokens.name())  # a global or constant's generic address is its own
    tokens.expect(")")
    return _with_offset(name, tokens)

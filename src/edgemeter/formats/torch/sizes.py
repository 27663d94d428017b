"""The symbolic sizes of a PyTorch export. Their expressions are parsed and interpreted, never evaluated as code."""

import ast
import math
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any

_MAX_LENGTH = 10_000
_MAX_SIZE = 1 << 64


def _power(base: Fraction, exponent: Fraction) -> Fraction:
    if exponent.denominator != 1 or abs(exponent) > 8:
        raise ValueError("a size is raised to an impossible power")
    return base ** int(exponent)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("Integer", "Float", "Rational", "ToFloat", "Identity"), Fraction),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), lambda a, b: a // b),
    **dict.fromkeys(("Mod", "PythonMod"), lambda a, b: a % b),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), lambda a, b: a / b),
    **dict.fromkeys(("floor", "FloorToInt"), math.floor),
    **dict.fromkeys(("ceiling", "CeilToInt"), math.ceil),
    **dict.fromkeys(("Pow", "PowByNatural"), _power),
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "CeilDiv": lambda a, b: -(-a // b),
    "TruncToInt": math.trunc,
    "Max": max,
    "Min": min,
}


def _parse(expression: str) -> ast.expr:
    try:
        return ast.parse(expression[:_MAX_LENGTH], mode="eval").body
    except (SyntaxError, MemoryError) as error:
        raise ValueError("a size is not an expression") from error


def _symbol(node: ast.expr) -> str | None:
    match node:
        case ast.Call(func=ast.Name(id="Symbol"), args=[ast.Constant(value=str(name))]) | ast.Name(id=name):
            return name
    return None


def size_of(size: Mapping[str, Any], symbols: Mapping[str, int]) -> int | None:
    """None when it depends on the data, or on a function that is not known here."""
    if "as_int" in size:
        return int(size["as_int"])

    def value(node: ast.expr) -> Fraction:
        if name := _symbol(node):
            return Fraction(symbols[name])
        match node:
            case ast.Constant(value=int(number) | float(number)):
                return Fraction(number)
            case ast.Constant(value=str(digits)):
                return Fraction(float(digits))
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return -value(operand)
            case ast.Call(func=ast.Name(id=function), args=arguments):
                found = Fraction(_FUNCTIONS[function](*map(value, arguments)))
                if max(abs(found.numerator), found.denominator) < _MAX_SIZE:
                    return found
        raise KeyError

    try:
        return int(value(_parse(size["as_expr"]["expr_str"])))
    except KeyError:
        return None


def symbols_in(size: Mapping[str, Any]) -> list[str]:
    tree = ast.walk(_parse(size["as_expr"]["expr_str"])) if "as_expr" in size else ()
    return [name for node in tree if isinstance(node, ast.Call) and (name := _symbol(node))]


def bind(size: Mapping[str, Any], wanted: int, symbols: dict[str, int]) -> bool:
    """Give the free symbol of an input's size, such as 8 * n, the value that makes it `wanted`."""
    for name in [name for name in symbols_in(size) if name not in symbols][:1]:
        offset, next_size = (size_of(size, symbols | {name: value}) or 0 for value in (0, 1))
        symbols[name] = (wanted - offset) // max(next_size - offset, 1)
    return size_of(size, symbols) == wanted

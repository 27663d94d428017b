"""The arguments of public functions: checking them by their annotations, and spelling them as options."""

import inspect
import numbers
import os
import re
import types
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from copy import copy
from functools import cache, wraps
from typing import Any, TypeVar

from edgemeter.records.errors import EdgemeterError, UsageError, brief

F = TypeVar("F", bound=Callable[..., Any])

# NumPy's numbers pass for Python's, and any collection for a sequence.
_KINDS: dict[Any, tuple[Any, str]] = {
    int: (numbers.Integral, "a whole number"),
    float: (numbers.Real, "a number"),
    str: (str, "a string"),
    os.PathLike: (os.PathLike, "a path"),
    Mapping: (Mapping, "a dict"),
    Callable: (Callable, "a function"),
}
# The command's options whose argument is not the same word with underscores.
_ARGUMENTS = {
    "--op-cost": "op_costs",
    "--input-shape": "input_shapes",
    "--input": "inputs",
    "--dim": "dims",
    "--models": "models_file",
    "--set": "constants",
}
_SHAPES = "input_shapes"  # which takes several forms, and has a check of its own


def flag_of(argument: str) -> str:
    return "--" + argument.replace("_", "-")


def named_value(name: str, value: object) -> str:
    """As an option takes it. A model's only input may go unnamed."""
    return f"{name}={value}" if name else str(value)


def size_options(shapes: Mapping[str, Sequence[int]], dims: Mapping[str, int]) -> list[str]:
    """The words that give a command these `input_shapes` and `dims`."""
    words: list[str] = []
    for name, shape in shapes.items():
        words += "--input-shape", named_value(name, ",".join(map(str, shape)))
    for name, size in dims.items():
        words += "--dim", named_value(name, size)
    return words


def checked(function: F) -> F:
    """An argument of the wrong type is a UsageError, and an error that names an option names the argument instead."""
    record = _record_of(function)

    @wraps(function)
    def call(*positional: Any, **named: Any) -> Any:
        parameters = _parameters(function)
        if record and not named.keys() <= parameters.keys():
            unknown = next(name for name in named if name not in parameters)
            raise TypeError(f"{function.__qualname__}() got an unexpected keyword argument {unknown!r}")
        check_arguments(function, dict(zip(parameters, positional, strict=False)) | named)
        if named.get(_SHAPES) is not None:
            named[_SHAPES] = _named_shapes(named[_SHAPES])
        try:
            return function(*positional, **named)
        except EdgemeterError as error:
            known = {*parameters, *named}
            if isinstance(error, UsageError):
                error.subject = _in_python(error.subject, known)
            error.cause, error.fix = _in_python(error.cause, known), _in_python(error.fix, known)
            error.args = error.subject, error.cause, error.fix
            raise

    if record:  # so that `help` shows each argument
        parameters = list(_parameters(function).values())
        call.__signature__ = inspect.signature(function).replace(parameters=parameters)  # type: ignore[attr-defined]
    return typing.cast(F, call)


def _record_of(function: Callable[..., Any]) -> Any:
    """The TypedDict in `**arguments: Unpack[...]`, if it has that."""
    held = (each for annotation in function.__annotations__.values() for each in typing.get_args(annotation))
    return next(filter(typing.is_typeddict, held), None)


def _in_python(text: str, arguments: set[str]) -> str:
    """With the command's options spelled as these arguments. A whole command, in backticks, stays as it is."""

    def spelled(found: re.Match[str]) -> str:
        flag, key, value = found.groups()
        name = flag and (_ARGUMENTS.get(flag) or flag[2:].replace("-", "_"))
        if name not in arguments:
            return found[0]
        if not key:
            return name
        written = f"({value.replace(',', ', ')})" if name == _SHAPES else value
        return f'{name}={{"{key}": {written}}}'

    return re.sub(r"`[^`]*`|(?<![^\s(])(--[a-z][a-z-]*)\b(?: ([^\s=]+)=([\w.,]*[\w.]))?", spelled, text)


def check_arguments(function: Callable[..., Any], given: Mapping[str, Any]) -> None:
    """None passes wherever there is a default."""
    parameters = _parameters(function)
    for name, value in given.items():
        parameter = parameters.get(name)
        if parameter is None or name == _SHAPES or (value is None and parameter.default is not parameter.empty):
            continue
        if not _fits(value, parameter.annotation):
            cause = f"{brief(repr(value), 60)} is not {_described(parameter.annotation)}"
            raise UsageError(name, cause, "Correct that argument")


def _named_shapes(given: Any) -> Mapping[str, tuple[int, ...]]:
    """A bare shape is that of the only input, under the name ""."""
    if isinstance(given, Sized) and not isinstance(given, dict) and not len(given):
        return {}
    named: dict[str, Any] = copy(given) if isinstance(given, dict) else {}  # of its own class, which says who shares it
    for name, sizes in given.items() if isinstance(given, Mapping) else [("", given)]:
        try:
            if not isinstance(name, str) or isinstance(sizes, str | bytes | Mapping):
                raise TypeError
            named[name] = shape = tuple(map(int, sizes := list(sizes)))
            if min(shape, default=0) < 0 or list(map(float, sizes)) != list(shape):
                raise ValueError
        except (TypeError, ValueError, OverflowError) as error:
            cause = f"{brief(repr(given), 80)} does not give each input's shape as whole numbers"
            raise UsageError(_SHAPES, cause, 'Write {"NAME": (1, 3, 224, 224)}, or one bare shape') from error
    return named


@cache
def _parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    """With those of a record in its place, each of which is None by default."""
    parameters = inspect.signature(function).parameters
    if not (record := _record_of(function)):
        return parameters
    unpacked = {name: each for name, each in parameters.items() if each.kind is not each.VAR_KEYWORD}
    for name, annotation in record.__annotations__.items():
        unpacked[name] = inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
    return unpacked


@cache
def _choices(annotation: Any) -> tuple[tuple[Any, tuple[Any, ...]], ...]:
    """The class and the arguments of each member of a union."""
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    members = typing.get_args(annotation) if is_union else (annotation,)
    return tuple((typing.get_origin(each) or each, typing.get_args(each)) for each in members)


def _fits(value: Any, annotation: Any) -> bool:
    return _takes_anything(annotation) or any(_is_a(value, *choice) for choice in _choices(annotation))


@cache
def _takes_anything(annotation: Any) -> bool:
    return any(
        kind in (Any, inspect.Parameter.empty) or not isinstance(kind, type) or getattr(kind, "_is_protocol", False)
        for kind, _ in _choices(annotation)
    )


def _is_a(value: Any, kind: Any, arguments: tuple[Any, ...]) -> bool:
    if kind is bool:
        return bool(isinstance(value, numbers.Integral) or type(value).__name__ in ("bool", "bool_"))
    if kind is Mapping and isinstance(value, Mapping):
        return arguments[1] is float or all(_fits(each, arguments[1]) for each in value.values())
    if kind in _KINDS:
        return isinstance(value, _KINDS[kind][0])
    if kind is Iterable and any(getattr(each, "_is_protocol", False) for each, _ in _choices(arguments[0])):
        return True  # models, of which one may stand alone
    if _is_collection(kind):  # an iterator can't be looked into without using it up
        items = value if isinstance(value, list | tuple | set | str) and kind is not tuple else ()
        return isinstance(value, Iterable) and all(_fits(item, arguments[0]) for item in items)
    return isinstance(value, kind)


def _is_collection(kind: type) -> bool:
    return issubclass(kind, Iterable) and kind is not bytes and kind.__module__ in ("builtins", "collections.abc")


def _described(annotation: Any) -> str:
    def words(kind: Any, arguments: tuple[Any, ...]) -> str:
        if kind is Mapping and arguments[1] is not Any:
            return f"a dict in which each value is {_described(arguments[1])}"
        if kind in _KINDS:
            return _KINDS[kind][1]
        if isinstance(kind, type) and _is_collection(kind):
            return "a list of them" if len(_choices(annotation)) > 2 else "a list"
        return "True or False" if kind is bool else f"a {getattr(kind, '__name__', 'model')}"

    return " or ".join(dict.fromkeys(words(*each) for each in _choices(annotation) if each[0] is not type(None)))

"""The values of the ONNX ops that exporters compute shapes with. Each is cast to its result's shape and type after."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from edgemeter.formats.onnx.messages import array_of
from edgemeter.formats.onnx.shape_rules import slices

ValueRule = Callable[..., Any]  # the Call, then its operands' values


def _of_operands(function: Callable[..., Any]) -> ValueRule:
    return lambda call, *values: function(*values)


def _divide(left: Any, right: Any) -> Any:
    """Integers round toward zero."""
    if left.dtype.kind == "f":
        return left / right
    return (left - np.fmod(left, right)) // right


_UFUNCS: dict[str, Callable[..., Any]] = {
    "Abs": np.abs,
    "Add": np.add,
    "And": np.logical_and,
    "Ceil": np.ceil,
    "Div": _divide,
    "Equal": np.equal,
    "Floor": np.floor,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Range": np.arange,
    "Reciprocal": np.reciprocal,
    "Round": np.round,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    "Tile": np.tile,
    "Where": np.where,
}
VALUES: dict[str, ValueRule] = {
    **{name: _of_operands(function) for name, function in _UFUNCS.items()},
    **dict.fromkeys(("Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"), lambda call, data, *_: data),
    "Concat": lambda call, *values: np.concatenate(values, call.raw["axis"]),
    "ConstantOfShape": lambda call, shape: np.full(shape, array_of(call.raw["value"]).item() if call.raw else 0),
    "Expand": lambda call, data, shape: data * np.ones(shape, data.dtype),
    "Gather": lambda call, data, indices: data.take(indices, call.raw.get("axis", 0)),
    "Max": lambda call, *values: reduce(np.maximum, values),
    "Min": lambda call, *values: reduce(np.minimum, values),
    "Mod": lambda call, *values: (np.fmod if call.raw.get("fmod") else np.mod)(*values),
    "Slice": lambda call, data, *_: data[tuple(slices(call))],
    "Transpose": lambda call, data: data.transpose(call.raw.get("perm")),
}

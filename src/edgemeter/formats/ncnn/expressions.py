"""The sizes that pnnx writes as expressions, such as `"1w,//(1h,2),32"`: prefix arithmetic on the inputs' sizes."""

import math
import operator
import re
from collections.abc import Callable, Sequence

from edgemeter.graph.model import Shape

# Each input's sizes by letter, for each rank without the batch. A size that a blob lacks is 1.
_AXES = {1: "w", 2: "hw", 3: "chw", 4: "cdhw"}

_UNARY: dict[str, Callable[[float], float]] = {
    "neg": operator.neg,
    "abs": abs,
    "trunc": math.trunc,
    "floor": math.floor,
    "ceil": math.ceil,
}
_BINARY: dict[str, Callable[[float, float], float]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": lambda a, b: math.trunc(a / b),
    "max": max,
    "min": min,
}


def evaluate(expression: str, inputs: Sequence[Shape]) -> list[int]:
    """Raises NotImplementedError for a rarer function, which leaves the shape to a run."""
    stack: list[float] = []
    for token in reversed(re.findall(r'[^(),"]+', expression)):
        if token in _UNARY:
            stack.append(_UNARY[token](stack.pop()))
        elif token in _BINARY:
            stack.append(_BINARY[token](stack.pop(), stack.pop()))
        elif re.fullmatch("[0-9][whdc]", token):
            _, *sizes = inputs[int(token[0])]
            stack.append(dict(zip(_AXES[len(sizes)], sizes, strict=True)).get(token[1], 1))
        elif re.fullmatch(r"-?[0-9][0-9.e+-]*", token):
            stack.append(float(token))
        else:
            raise NotImplementedError(token)
    return [int(size) for size in reversed(stack)]

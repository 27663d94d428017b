"""Einstein summation, which ONNX, TensorFlow and PyTorch spell alike."""

from collections import Counter
from math import prod

from edgemeter.graph.attrs import MatMul, Transpose
from edgemeter.graph.model import Node, Shape
from edgemeter.graph.ops import Op

Axes = dict[str, int]  # an operand's size along each letter


def describe_einsum(node: Node, equation: str) -> None:
    """Two operands make a batched matrix product. More are multiplied from left to right, as the runtimes do."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = [_letters(term, len(tensor.dims)) for term, tensor in zip(left.split(","), node.inputs, strict=True)]
    operands = [_axes(term, tensor.dims) for term, tensor in zip(terms, node.inputs, strict=True)]
    once = sorted(letter for letter, count in Counter(left).items() if count == 1 and letter.isalpha())
    result = _letters(right if arrow else "..." + "".join(once), len(node.outputs[0].dims))
    if len(terms) == 1 and sorted(terms[0]) == sorted(result):
        node.op, node.attrs = Op.TRANSPOSE, Transpose(tuple(map(terms[0].index, result)))
        return
    so_far, macs, depth = operands[0], 0, 1
    for index, operand in enumerate(operands[1:], 2):
        needed = set(result).union(*operands[index:])
        summed = [size for letter, size in operand.items() if letter in so_far and letter not in needed]
        so_far = {letter: size for letter, size in (so_far | operand).items() if letter in needed}
        depth = prod(summed)
        macs += prod(so_far.values()) * depth if summed else 0  # with nothing to sum, it is a plain product
    node.macs = macs
    if len(terms) == 2:
        node.attrs = MatMul(depth)
    else:
        node.op = Op.UNKNOWN


def _letters(term: str, rank: int) -> list[str]:
    """The axes of an ellipsis are numbered from its end, which is how they broadcast."""
    head, dots, tail = term.partition("...")
    return [*head, *(str(axis) for axis in range(len(head) + len(tail) - rank, 0) if dots), *tail]


def _axes(letters: list[str], shape: Shape) -> Axes:
    """Without those of size 1, which broadcast."""
    return {letter: size for letter, size in zip(letters, shape, strict=True) if size != 1}

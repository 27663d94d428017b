"""Convolutions and dense layers as matrices from channels to channels, whatever their format's layout."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from edgemeter.graph.model import Node, Tensor
from edgemeter.graph.ops import Op
from edgemeter.prepare.checking import Array
from edgemeter.prepare.repair.float_model import FloatModel, key_of

LEVELS = 127  # of a weight, on each side of zero

_SMALL = 4096  # elements of a shared constant, up to which each reader may get its own


class Constants:
    """The float constants that can be changed for one op alone, at no cost in size."""

    def __init__(self, model: FloatModel) -> None:
        self._model = model
        self._reads = Counter(_place(each) for node in model.graph.walk() for each in node.inputs if each.constant)

    def of(self, tensor: Tensor) -> Array | None:
        if not tensor.constant or tensor.overridable or tensor.shape is None:
            return None
        if tensor.size > _SMALL and self._reads[_place(tensor)] > 1:
            return None
        values = self._model.weight(tensor)
        return values if values is not None and np.isfinite(values).all() else None


def _place(tensor: Tensor) -> object:
    return tensor.offset or key_of(tensor)


@dataclass(eq=False, slots=True)
class Linear:
    node: Node
    axes: tuple[int, int]  # of the stored weights: outputs, then inputs
    channel_axis: int  # of its input and its result: 1, or -1
    matrix: Array  # groups by outputs by inputs by taps
    bias: Array | None

    def stored(self, matrix: Array) -> Array:
        """`matrix` in the file's layout."""
        shape = np.moveaxis(np.broadcast_to(0, self.node.inputs[1].dims), self.axes, (0, 1)).shape
        return np.ascontiguousarray(np.moveaxis(matrix.reshape(shape), (0, 1), self.axes), np.float32)

    def by_input(self, values: Array) -> Array:
        """A value for each input channel, shaped to multiply `matrix` without its taps."""
        return values.reshape(len(self.matrix), 1, -1)


def linears_of(model: FloatModel, constants: Constants) -> dict[Node, Linear]:
    found = (_linear(model, constants, node) for node in model.graph.nodes)
    return {each.node: each for each in found if each}


def _linear(model: FloatModel, constants: Constants, node: Node) -> Linear | None:
    if node.op not in (Op.CONV, Op.DEPTHWISE_CONV, Op.DENSE, Op.MATMUL) or node.attrs is None or len(node.inputs) > 3:
        return None
    data, *stored = node.inputs
    values = [each for each in map(constants.of, stored) if each is not None]
    if data.constant or not data.shape or len(values) < len(stored) or not (axes := model.weight_axes(node)):
        return None
    channel_axis = -1 if node.op.family == "matmul" or node.attrs.channels_last else 1
    weights = np.moveaxis(values[0], axes, (0, 1))
    outputs, inputs = weights.shape[:2]
    groups, rest = divmod(data.dims[channel_axis], inputs or 1)
    bias = values[1] if len(values) > 1 else None
    if not weights.size or rest or groups != getattr(node.attrs, "groups", 1):
        return None
    if bias is not None and bias.shape != (outputs,):
        return None
    return Linear(node, axes, channel_axis, weights.reshape(groups, outputs // groups, inputs, -1), bias)

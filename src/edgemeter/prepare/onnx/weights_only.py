"""Storing an ONNX model's weights as int8, for ops that still compute in float.

ONNX Runtime's quantizers offer that only for MatMul. It runs a DequantizeLinear on every call, but computes a Cast
and a Mul of constants once, as it loads the model.
"""

import math
from collections import defaultdict
from collections.abc import Container
from typing import Any

import numpy as np

from edgemeter.prepare.onnx.files import graphs_in, nodes_in

_LEAST = 64  # elements. Fewer take less room than the ops that would widen them
_WEIGHTS = {"Conv": (1, 0), "ConvTranspose": (1, 1), "MatMul": (1, -1), "Gemm": (1, 1), "Gather": (0, 0)}


def narrow_weights(main: Any, chosen: Container[str], levels: int) -> None:
    """Those that only `chosen` nodes read. Each output channel gets a scale."""
    from onnx import TensorProto, helper, numpy_helper

    axes = defaultdict(list)
    for node in nodes_in(main):
        operand, axis = _WEIGHTS.get(node.op_type, (None, 0))
        is_transposed = any(each.name == "transB" and each.i for each in node.attribute)
        for index, name in enumerate(node.input):
            axes[name].append((0 if is_transposed else axis) if index == operand and node.name in chosen else None)
    for graph in graphs_in(main):
        for tensor in graph.initializer[:]:
            name = tensor.name
            is_matrix = len(tensor.dims) > 1 and math.prod(tensor.dims) >= _LEAST
            if tensor.data_type != TensorProto.FLOAT or not is_matrix or None in (axes[name] or [None]):
                continue
            values = numpy_helper.to_array(tensor)
            others = tuple(np.delete(np.arange(values.ndim), axes[name][0] or 0))
            scales = np.abs(values).max(others, keepdims=True) / np.float32(levels)
            if not np.isfinite(scales).all():
                continue
            steps = np.rint(values / np.where(scales > 0, scales, 1)).astype(np.int8)
            tensor.CopyFrom(numpy_helper.from_array(steps, f"{name}/steps"))
            graph.initializer.append(numpy_helper.from_array(scales, f"{name}/scales"))
            graph.node.append(helper.make_node("Cast", [f"{name}/steps"], [f"{name}/widened"], to=TensorProto.FLOAT))
            graph.node.append(helper.make_node("Mul", [f"{name}/widened", f"{name}/scales"], [name]))

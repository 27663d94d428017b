"""Shapes of one TensorFlow node's outputs, and the values of those that only compute shapes.

TensorFlow does the inference. It is asked node by node so that each computed shape feeds the next node.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from edgemeter.formats.tensorflow.ops import to_op
from edgemeter.graph.model import Shape, Tensor, checked_shape

MAX_COMPUTED = 256  # elements; anything larger is data, not a shape

# Pure ops. Nothing else in a model is ever run.
_SHAPE_OPS = """
Abs Add AddV2 All Any BroadcastArgs Cast Ceil Concat ConcatV2 Equal ExpandDims Fill Floor FloorDiv FloorMod Gather
GatherV2 Greater GreaterEqual Less LessEqual LogicalAnd LogicalNot LogicalOr Max Maximum Min Minimum Mul Neg NotEqual
Pack Prod Range RealDiv Reshape Round Select SelectV2 Slice Split Squeeze StridedSlice Sub Sum Tile Transpose Unpack
"""
_COMPUTABLE = frozenset(_SHAPE_OPS.split())
_NUMERIC = frozenset(("float16", "float32", "float64", "int8", "uint8", "int16", "int32", "int64", "bool"))


class Result(NamedTuple):
    shape: Shape | None
    dtype: str
    value: Any = None


class ShapeConflict(Exception):
    """The node cannot take inputs of these shapes."""


def stated_dims(proto: Any) -> list[int] | None:
    """A TensorShapeProto's sizes, with -1 for an open one."""
    return None if proto.unknown_rank else [dim.size for dim in proto.dim]


def fixed(dims: Sequence[int | None] | None) -> Shape | None:
    return None if dims is None or any(size is None or size < 0 for size in dims) else checked_shape(dims)


class Inference:
    def __init__(self, tf: Any, producer: int) -> None:
        self.tf, self.producer = tf, producer
        self._known: dict[Any, list[Result] | None] = {}
        self._ports: dict[str, list[tuple[str, str, str]]] = {}

    def dtype(self, code: int) -> str:
        try:
            name = str(self.tf.as_dtype(code).base_dtype.name)
        except (TypeError, KeyError):
            return "unknown"
        return name.removeprefix("q")

    def constant(self, name: str, proto: Any) -> Tensor:
        tensor = Tensor(name, checked_shape(stated_dims(proto.tensor_shape) or ()), self.dtype(proto.dtype), True)
        if tensor.size <= MAX_COMPUTED and tensor.dtype in _NUMERIC:
            tensor.value = np.asarray(self.tf.make_ndarray(proto)).view(tensor.dtype)
        return tensor

    def port(self, node: Any, argument: str, index: int) -> int:
        """The position among a node's outputs of what a function body calls `node:argument:index`."""
        for name, number, types in self._ports.get(node.op, ()):
            if name == argument:
                break
            index += node.attr[number].i if number else len(node.attr[types].list.type) if types else 1
        return index

    def infer(self, node: Any, inputs: Sequence[Tensor]) -> list[Result] | None:
        """None for an op that this TensorFlow does not have, or can't give these types."""
        if node.op in ("Shape", "ShapeN", "Size", "Rank"):
            return [self._shape(node, tensor) for tensor in inputs]
        if to_op(node.op) == "identity":
            return [Result(inputs[0].shape, inputs[0].dtype, inputs[0].value)]
        attrs = [(key, node.attr[key].SerializeToString()) for key in sorted(node.attr) if not key.startswith("_")]
        values = [_needed(tensor) for tensor in inputs]
        described = ((t.shape, t.dtype, v if v is None else v.tobytes()) for t, v in zip(inputs, values, strict=True))
        key = (node.op, *attrs, *described)
        if key not in self._known:
            self._known[key] = self._ask(node, inputs, values)
        return self._known[key]

    def _shape(self, node: Any, tensor: Tensor) -> Result:
        dtype = self.dtype(node.attr["out_type"].type) if "out_type" in node.attr else "int32"
        if tensor.shape is None:
            return Result(() if node.op in ("Size", "Rank") else None, dtype)
        value = np.array({"Size": tensor.size, "Rank": len(tensor.shape)}.get(node.op, tensor.shape)).astype(dtype)
        return Result(value.shape, dtype, value)

    def _ask(self, node: Any, inputs: Sequence[Tensor], values: Sequence[Any]) -> list[Result] | None:
        tf = self.tf
        alone = tf.compat.v1.GraphDef(versions={"producer": self.producer})
        for index, (tensor, value) in enumerate(zip(inputs, values, strict=True)):
            if tensor.dtype == "unknown":
                return None
            source = alone.node.add(name=f"x{index}", op="Placeholder" if value is None else "Const")
            source.attr["dtype"].type = tf.as_dtype(tensor.dtype).as_datatype_enum
            if value is None:
                source.attr["shape"].shape.CopyFrom(tf.TensorShape(tensor.shape).as_proto())
            else:
                source.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value))
        copy = alone.node.add(name="y", op=node.op, input=[source.name for source in alone.node][: len(inputs)])
        for key in node.attr:
            if not key.startswith("_"):
                copy.attr[key].CopyFrom(node.attr[key])
        try:
            with tf.Graph().as_default():
                (operation,) = tf.graph_util.import_graph_def(alone, return_elements=["y"], name="")
        except ValueError as error:
            if "with input shapes" in str(error):
                raise ShapeConflict(str(error).partition(" for '")[0]) from error
            return None
        except tf.errors.OpError:
            return None
        definition = operation.op_def
        self._ports[node.op] = [(arg.name, arg.number_attr, arg.type_list_attr) for arg in definition.output_arg]
        results = [
            Result(fixed(tensor.shape.as_list() if tensor.shape.rank is not None else None), self.dtype(tensor.dtype))
            for tensor in operation.outputs
        ]
        small = all(result.shape is not None and np.prod(result.shape) <= MAX_COMPUTED for result in results)
        if node.op in _COMPUTABLE and small and all(value is not None for value in values):
            try:
                with tf.compat.v1.Session(graph=operation.graph) as session:
                    computed = session.run(operation.outputs)
            except tf.errors.OpError:
                return results
            return [each._replace(value=np.asarray(value)) for each, value in zip(results, computed, strict=True)]
        return results


def _needed(tensor: Tensor) -> Any:
    """Longer float vectors are weights, and no shape depends on them."""
    return None if tensor.value is None or (tensor.dtype.startswith("float") and tensor.size > 4) else tensor.value

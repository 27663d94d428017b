"""What the onnx package knows of one node: the shapes of any standard op's results, and their values."""

import warnings
from typing import Any

import onnx
from onnx import helper, numpy_helper, shape_inference

from edgemeter.formats.onnx.messages import dtype_of, fixed_shape
from edgemeter.formats.onnx.ops import DTYPES
from edgemeter.formats.onnx.shape_rules import ShapeConflict
from edgemeter.graph.model import Slots

_CODES = {dtype: code for code, dtype in reversed(list(enumerate(DTYPES)))}


def infer_shapes(node: onnx.NodeProto, slots: Slots, outputs: Slots, opset: int) -> None:
    if not onnx.defs.has(node.op_type, opset):
        return
    named = {name: tensor for name, tensor in zip(node.input, slots, strict=True) if tensor}
    types = {name: helper.make_tensor_type_proto(_CODES[t.dtype], t.shape) for name, t in named.items()}
    values = {name: numpy_helper.from_array(t.value) for name, t in named.items() if t.value is not None}
    try:
        schema = onnx.defs.get_schema(node.op_type, opset)
        found = shape_inference.infer_node_outputs(
            schema, node, types, values, opset_imports=[helper.make_opsetid("", opset)]
        )
    except shape_inference.InferenceError as error:
        if "ShapeInferenceError" in str(error):
            raise ShapeConflict(str(error).split("]")[-1].strip()) from error
        return
    except (onnx.checker.ValidationError, onnx.defs.SchemaError, ValueError):
        return  # runtimes accept more than the schemas do, so this is left for the runtime to settle
    for name, tensor in zip(node.output, outputs, strict=True):
        if tensor and name in found:
            tensor.shape, tensor.dtype = fixed_shape(found[name]), dtype_of(found[name].tensor_type.elem_type)


def attribute_names(op_type: str, opset: int) -> set[str]:
    return set(onnx.defs.get_schema(op_type, opset).attributes) if onnx.defs.has(op_type, opset) else set()


def evaluate(node: onnx.NodeProto, slots: Slots, opset: int) -> Any:
    """The values of the node's results. There are none if it fails, and then the runtime settles the shapes."""
    from onnx.reference import ReferenceEvaluator

    feed = {name: tensor.value for name, tensor in zip(node.input, slots, strict=True) if tensor}
    # Given a bare node, the evaluator would ignore the opset.
    sources, results = ([onnx.ValueInfoProto(name=name) for name in names] for names in (feed, node.output))
    graph = helper.make_graph([node], "shape", sources, results)
    try:
        with warnings.catch_warnings(action="ignore"):
            return ReferenceEvaluator(graph, opsets={"": opset}).run(None, feed)
    except Exception:  # the evaluator raises anything
        return ()

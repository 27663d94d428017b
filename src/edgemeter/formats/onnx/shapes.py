"""Shapes of one ONNX node's outputs, and the values of those that only compute shapes.

The onnx package does the inference. It is called node by node so that each computed shape feeds the next node.
"""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper, shape_inference

from edgemeter.formats.onnx.ops import DTYPES, MICROSOFT, operand_slots
from edgemeter.formats.onnx.rounding import CORRECTIONS
from edgemeter.graph.model import Shape, Tensor, checked_shape

Slots = Sequence[Tensor | None]

_MAX_COMPUTED = 256  # elements; anything larger is data, not a shape
_SHAPE_OPS = """
Abs Add And Cast Ceil Clip Concat ConstantOfShape Div Equal Expand Flatten Floor Gather Greater GreaterOrEqual
Identity Less LessOrEqual Max Min Mod Mul Neg Not Or Range Reciprocal ReduceMax ReduceMin ReduceProd ReduceSum
Reshape Round ScatterND Slice Split Sqrt Squeeze Sub Tile Transpose Unsqueeze Where
"""
_COMPUTABLE = frozenset(_SHAPE_OPS.split())
_LIKE_INPUT = """
BiasGelu FastGelu Gelu QuickGelu QuantizeLinear DequantizeLinear RotaryEmbedding QLinearSoftmax LayerNormalization
SimplifiedLayerNormalization SkipLayerNormalization SkipSimplifiedLayerNormalization GroupNormalization
"""
_SAME_SHAPE = frozenset(_LIKE_INPUT.split())
_TWINS = {"FusedConv": "Conv", "FusedGemm": "Gemm", "QGemm": "Gemm", "DynamicQuantizeMatMul": "MatMul"}
_TWINS["MatMulIntegerToFloat"] = "MatMul"
_CODES = {dtype: code for code, dtype in reversed(list(enumerate(DTYPES)))}


class ShapeConflict(ValueError):
    """The node cannot take inputs of these shapes."""


def dtype_of(code: int) -> str:
    return DTYPES[code] if 0 <= code < len(DTYPES) else "unknown"


def fixed_shape(kind: onnx.TypeProto) -> Shape | None:
    if not kind.tensor_type.HasField("shape"):
        return None
    dims = kind.tensor_type.shape.dim
    if not all(dim.HasField("dim_value") and dim.dim_value >= 0 for dim in dims):
        return None
    return checked_shape(dim.dim_value for dim in dims)


def infer(node: onnx.NodeProto, slots: Slots, outputs: Slots, opsets: Mapping[str, int]) -> None:
    """Fill in what can be known of `outputs`."""
    first = next((tensor for tensor in outputs if tensor), None)
    if first is None or any(tensor and tensor.shape is None for tensor in slots):
        return
    if node.domain == "" and onnx.defs.has(node.op_type, opsets[""]):
        _standard(node, slots, outputs, opsets[""])
        _compute(node, slots, outputs, opsets[""])
    elif node.domain == MICROSOFT and (node.op_type in _TWINS or node.op_type.startswith("QLinear")):
        _as_float_twin(node, slots, first)
    data = slots[0] if slots else None
    if data and node.domain == MICROSOFT and node.op_type in ("MatMulNBits", "MatMulBnb4"):
        columns = [attribute.i for attribute in node.attribute if attribute.name == "N"]
        first.shape, first.dtype = checked_shape((*data.dims[:-1], columns[0])), data.dtype
    if first.shape is None and data and node.op_type in _SAME_SHAPE and node.domain in ("", MICROSOFT):
        first.shape = data.shape
        if first.dtype == "unknown":
            zero_point = slots[2] if len(slots) > 2 else None
            quantized = zero_point.dtype if zero_point else "uint8"
            first.dtype = {"QuantizeLinear": quantized, "DequantizeLinear": "float32"}.get(node.op_type, data.dtype)
    if node.op_type == "Dropout" and data:
        for mask in filter(None, outputs[1:]):
            mask.shape = data.shape


def _standard(node: onnx.NodeProto, slots: Slots, outputs: Slots, opset: int) -> None:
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
            if node.op_type in CORRECTIONS and tensor.shape is not None and slots[0]:
                raw = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
                shape = CORRECTIONS[node.op_type](raw, slots, slots[0].dims, tensor.shape)
                if min(shape, default=0) < 0:
                    raise ShapeConflict("its window is larger than its input")
                tensor.shape = checked_shape(shape)


def _as_float_twin(node: onnx.NodeProto, slots: Slots, output: Tensor) -> None:
    """ONNX Runtime's quantized and fused ops have the shapes of the standard ops that they replace."""
    op_type, opset = _TWINS.get(node.op_type, node.op_type.removeprefix("QLinear")), 13
    if not onnx.defs.has(op_type, opset) or any(a.name == "channels_last" and a.i for a in node.attribute):
        return
    chosen = [slots[slot] for slot in operand_slots(node.op_type, len(slots))]
    operands = [Tensor(f"x{i}", t.shape, "float32") for i, t in enumerate(chosen) if t]
    operands = operands if op_type == "Concat" else operands[:2]
    twin = helper.make_node(op_type, [tensor.name for tensor in operands], ["y"])
    twin.attribute.extend(a for a in node.attribute if a.name in onnx.defs.get_schema(op_type, opset).attributes)
    _standard(twin, operands, [output], opset)
    last = slots[-1] if node.op_type == "QGemm" and len(slots) > 8 else chosen[0]
    if last and (node.op_type.startswith("QLinear") or last is not chosen[0]):
        output.dtype = last.dtype


def _compute(node: onnx.NodeProto, slots: Slots, outputs: Slots, opset: int) -> None:
    data, result = slots[0] if slots else None, outputs[0]
    if node.op_type in ("Shape", "Size") and data and result:
        bounds = {attribute.name: attribute.i for attribute in node.attribute}
        dims = data.dims[bounds.get("start") : bounds.get("end")]
        result.value = np.array(dims if node.op_type == "Shape" else data.size, np.int64)
        return
    if node.op_type not in _COMPUTABLE or any(tensor and tensor.value is None for tensor in slots):
        return
    if not all(tensor and tensor.shape is not None and tensor.size <= _MAX_COMPUTED for tensor in outputs):
        return
    from onnx.reference import ReferenceEvaluator

    feed = {name: tensor.value for name, tensor in zip(node.input, slots, strict=True) if tensor}
    # Given a bare node, the evaluator would ignore the opset.
    sources, results = ([onnx.ValueInfoProto(name=name) for name in names] for names in (feed, node.output))
    graph = helper.make_graph([node], "shape", sources, results)
    try:
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore")
            values: Any = ReferenceEvaluator(graph, opsets={"": opset}).run(None, feed)
    except Exception:  # the evaluator raises anything; without the value, the runtime settles the shape
        return
    for tensor, value in zip(outputs, values, strict=False):
        if tensor and np.shape(value) == tensor.shape:
            tensor.value = np.asarray(value, tensor.dtype if tensor.dtype != "string" else object)

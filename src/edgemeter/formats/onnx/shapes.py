"""Shapes of one ONNX node's outputs, and the values of those that only compute shapes.

Nodes are taken one by one, so that each computed shape feeds the next node.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from edgemeter.formats.onnx.messages import READABLE, pb
from edgemeter.formats.onnx.ops import CHANNELS_LAST, MICROSOFT, operand_slots
from edgemeter.formats.onnx.shape_rules import Call, results_of
from edgemeter.formats.onnx.value_rules import VALUES
from edgemeter.graph.model import MISFITS, Slots, Tensor, checked_shape

_MAX_COMPUTED = 256  # elements; anything larger is data, not a shape
_LEFT_TO_ONNX = frozenset(["Clip", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceSum", "ScatterND", "Split"])
_LIKE_INPUT = """
BiasGelu FastGelu Gelu QuickGelu QuantizeLinear DequantizeLinear RotaryEmbedding QLinearSoftmax LayerNormalization
SimplifiedLayerNormalization SkipLayerNormalization SkipSimplifiedLayerNormalization GroupNormalization
"""
_SAME_SHAPE = frozenset(_LIKE_INPUT.split())
_TWINS = {"FusedConv": "Conv", "FusedGemm": "Gemm", "QGemm": "Gemm", "DynamicQuantizeMatMul": "MatMul"}
_TWINS["MatMulIntegerToFloat"] = "MatMul"
_TWIN_OPSET = 13


def infer(node: pb.NodeProto, slots: Slots, outputs: Slots, raw: Mapping[str, Any], opset: int) -> None:
    """Fill in what can be known of `outputs`."""
    first = next((tensor for tensor in outputs if tensor), None)
    if first is None or any(tensor and tensor.shape is None for tensor in slots):
        return
    if node.domain == "":
        call = Call(node.op_type, slots, raw, opset, len(outputs))
        if not _by_rule(call, outputs):
            from edgemeter.formats.onnx.library import infer_shapes

            infer_shapes(node, slots, outputs, opset)
        _compute(node, call, outputs)
    elif raw.get("channels_last") and node.domain in (MICROSOFT, CHANNELS_LAST):
        _as_channels_first_twin(node, slots, raw, first)
    elif node.domain == MICROSOFT and (node.op_type in _TWINS or node.op_type.startswith("QLinear")):
        _as_float_twin(node, slots, raw, first)
    elif node.domain == MICROSOFT and node.op_type == "GroupQueryAttention":
        with suppress(*MISFITS):
            _grouped_attention(Call(node.op_type, slots, raw, opset, len(outputs)), outputs)
    data = slots[0] if slots else None
    if data and node.op_type.startswith("Skip") and len(outputs) > 3 and (total := outputs[3]) and total.shape is None:
        total.shape, total.dtype = data.shape, data.dtype
    if data and node.domain == MICROSOFT and node.op_type in ("MatMulNBits", "MatMulBnb4"):
        columns = [attribute.i for attribute in node.attribute if attribute.name == "N"]
        first.shape, first.dtype = checked_shape((*data.dims[:-1], columns[0])), data.dtype
    if first.shape is None and data and node.op_type in _SAME_SHAPE and node.domain in ("", MICROSOFT):
        first.shape = data.shape
        if first.dtype == "unknown":
            zero_point = slots[2] if len(slots) > 2 else None
            quantized = zero_point.dtype if zero_point else "uint8"
            first.dtype = {"QuantizeLinear": quantized, "DequantizeLinear": "float32"}.get(node.op_type, data.dtype)


def _by_rule(call: Call, outputs: Slots) -> bool:
    try:
        found = results_of(call)
    except MISFITS:
        return False
    if len(found) != len(outputs) or not all(isinstance(n, int) and n >= 0 for shape, _ in found for n in shape):
        return False
    for tensor, (shape, dtype) in zip(outputs, found, strict=True):
        if tensor:
            tensor.shape, tensor.dtype = checked_shape(shape), dtype
    return True


def _grouped_attention(call: Call, outputs: Slots) -> None:
    """Its result and its two caches. Without a key of its own, the query holds Q, K and V."""
    (batch, tokens, width), heads, kv_heads = call.dims(), call.raw["num_heads"], call.raw["kv_num_heads"]
    depth = width // (heads if call.has(1) else heads + 2 * kv_heads)
    cache = batch, kv_heads, tokens + (call.dims(3)[2] if call.has(3) else 0), depth
    for tensor, shape in zip(outputs, ((batch, tokens, heads * depth), cache, cache), strict=False):
        if tensor and tensor.shape is None:
            tensor.shape, tensor.dtype = checked_shape(shape), call.tensor(0).dtype


def _as_float_twin(node: pb.NodeProto, slots: Slots, raw: Mapping[str, Any], output: Tensor) -> None:
    """ONNX Runtime's quantized and fused ops have the shapes of the standard ops that they replace."""
    plain = node.op_type.removeprefix("Nhwc")
    op_type = _TWINS.get(plain, plain.removeprefix("QLinear"))
    chosen = [slots[slot] for slot in operand_slots(node.op_type, len(slots))]
    operands = [Tensor(f"x{i}", t.shape, "float32") for i, t in enumerate(chosen) if t]
    operands = operands if op_type == "Concat" else operands[:2]
    if not _by_rule(Call(op_type, operands, raw, _TWIN_OPSET, 1), [output]):
        from edgemeter.formats.onnx.library import attribute_names, infer_shapes

        kept = [attribute for attribute in node.attribute if attribute.name in attribute_names(op_type, _TWIN_OPSET)]
        twin = pb.NodeProto(op_type=op_type, input=[tensor.name for tensor in operands], output=["y"], attribute=kept)
        infer_shapes(twin, operands, [output], _TWIN_OPSET)
    last = slots[-1] if node.op_type == "QGemm" and len(slots) > 8 else chosen[0]
    if last and (node.op_type.startswith("QLinear") or raw.get("channels_last") or last is not chosen[0]):
        output.dtype = last.dtype


def _as_channels_first_twin(node: pb.NodeProto, slots: Slots, raw: Mapping[str, Any], output: Tensor) -> None:
    """Only the image is in another order. The weights are not."""
    if not (image := slots[0]) or len(image.dims) < 3:
        return
    batch, *sides, channels = image.dims
    _as_float_twin(node, [Tensor(image.name, (batch, channels, *sides), image.dtype), *slots[1:]], raw, output)
    if output.shape:
        batch, channels, *sides = output.shape
        output.shape = batch, *sides, channels


def _compute(node: pb.NodeProto, call: Call, outputs: Slots) -> None:
    op_type, result = call.op_type, outputs[0]
    if op_type in ("Shape", "Size") and call.has(0) and result:
        dims = call.dims()[call.raw.get("start") : call.raw.get("end")]
        result.value = np.array(dims if op_type == "Shape" else call.tensor(0).size, np.int64)
        return
    if (op_type not in VALUES and op_type not in _LEFT_TO_ONNX) or any(t and t.value is None for t in call.slots):
        return
    if not all(tensor and tensor.shape is not None and tensor.size <= _MAX_COMPUTED for tensor in outputs):
        return
    with suppress(*MISFITS), np.errstate(all="ignore"):  # without the value, the runtime settles the shape
        if op_type in VALUES:
            values = [VALUES[op_type](call, *(tensor and tensor.value for tensor in call.slots))]
        else:
            from edgemeter.formats.onnx.library import evaluate

            values = evaluate(node, call.slots, call.opset)
        for tensor, value in zip(filter(None, outputs), values, strict=False):
            if tensor.dtype in READABLE:
                tensor.value = np.asarray(value).astype(tensor.dtype).reshape(tensor.dims)

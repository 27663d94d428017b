"""A builder's Graph to a runnable ONNX file, quantized the ways that ONNX Runtime's quantizer spells it."""

from typing import Any

import numpy as np
import onnx
from msgspec.structs import asdict
from onnx import helper

from edgemeter.formats.onnx.ops import ALIASES, DTYPES, MICROSOFT
from edgemeter.formats.probe_values import values_for
from edgemeter.graph.attrs import Axis, Transpose
from edgemeter.graph.model import Graph, Node, Tensor
from edgemeter.graph.ops import Op

OPSET = 17
_BLOCK = 32  # 4-bit weights that share a scale
_QLINEAR = frozenset(("Add", "Mul", "AveragePool", "GlobalAveragePool", "Sigmoid", "LeakyRelu", "Softmax"))
_TYPE_BLIND = frozenset(("Reshape", "Transpose", "MaxPool", "Slice", "Split", "Gather", "Pad", "Resize"))


def write_onnx(graph: Graph) -> bytes:
    """Inputs and outputs are float, as a quantizer leaves them."""
    writer = _Writer(graph.precision)
    target = writer.model.graph
    for tensor in graph.inputs:
        name = f"{tensor.name}_float" if tensor.quantization else tensor.name
        target.input.append(_info(name, tensor))
        if tensor.quantization:
            writer.emit("QuantizeLinear", [name, *writer.scales(tensor)], [tensor.name])
    for node in graph.nodes:
        writer.node(node)
    target.output.extend(_info(writer.as_float(tensor), tensor) for tensor in graph.outputs)
    return bytes(writer.model.SerializeToString())


def _info(name: str, tensor: Tensor) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(
        name, DTYPES.index("float32" if tensor.quantization else tensor.dtype), tensor.dims
    )


class _Writer:
    def __init__(self, precision: str) -> None:
        self.precision, self.count = precision, 0
        opsets = [helper.make_opsetid("", OPSET), helper.make_opsetid(MICROSOFT, 1)]
        self.model = onnx.ModelProto(ir_version=8, opset_import=opsets, graph=onnx.GraphProto(name="probe"))
        self.stored: set[Tensor] = set()
        self.ranges: dict[tuple[Any, ...], list[str]] = {}
        self.floats: dict[Tensor, str] = {}
        self.channels: dict[Tensor, int] = {}  # of constants that have a scale for each

    def fresh(self) -> str:
        self.count += 1
        return f"n{self.count}"

    def emit(self, op_type: str, inputs: list[str], outputs: list[str] | None = None, **attrs: Any) -> str:
        outputs = outputs or [self.fresh()]
        standard = onnx.defs.has(op_type, OPSET)
        node = helper.make_node(op_type, inputs, outputs, outputs[0], domain=None if standard else MICROSOFT, **attrs)
        self.model.graph.node.append(node)
        return outputs[0]

    def literal(self, value: Any, dtype: str, name: str | None = None) -> str:
        array = np.asarray(value, dtype)
        stored = self.model.graph.initializer.add(name=name or self.fresh(), data_type=DTYPES.index(dtype))
        stored.dims.extend(array.shape)
        stored.raw_data = array.tobytes()
        return str(stored.name)

    def name(self, tensor: Tensor) -> str:
        if tensor.constant and tensor not in self.stored:
            self.stored.add(tensor)
            self.literal(values_for(tensor), tensor.dtype, tensor.name)
            if tensor.overridable:
                self.model.graph.input.append(_info(tensor.name, tensor))
        return tensor.name

    def scales(self, tensor: Tensor) -> list[str]:
        assert tensor.quantization
        key = (tensor.quantization.scale, tensor.quantization.zero_point, tensor.dtype)
        if channels := self.channels.get(tensor):
            return [self.literal(np.full(channels, value), dtype) for value, dtype in ((key[0], "float32"), key[1:])]
        if key not in self.ranges:
            self.ranges[key] = [self.literal(key[0], "float32"), self.literal(key[1], tensor.dtype)]
        return self.ranges[key]

    def with_scales(self, tensor: Tensor) -> list[str]:
        return [self.name(tensor), *self.scales(tensor)]

    def as_float(self, tensor: Tensor) -> str:
        if not tensor.quantization or tensor.dtype == "float32":
            return self.name(tensor)
        if tensor not in self.floats:
            axis: dict[str, Any] = {"axis": 0} if tensor in self.channels else {}
            self.floats[tensor] = self.emit("DequantizeLinear", self.with_scales(tensor), **axis)
        return self.floats[tensor]

    def node(self, node: Node) -> None:
        result, data = node.outputs[0], node.inputs[0]
        if node.op in (Op.QUANTIZE, Op.DEQUANTIZE):
            scaled = result if node.op == Op.QUANTIZE else data
            self.emit(ALIASES[node.op], [self.name(data), *self.scales(scaled)], [result.name])
            return
        if node.op == Op.DENSE and node.inputs[1].dtype == "int4":
            self._four_bits(node)
            return
        if node.op == Op.DENSE and not node.attrs.transposed and self.precision != "dynamic":
            product = Tensor(self.fresh(), result.shape, result.dtype, quantization=result.quantization)
            bias = Tensor(self.fresh(), result.dims[-1:], result.dtype, True, result.quantization)
            self.node(Node("", Op.MATMUL, "", node.inputs[:2], (product,)))
            self.node(Node("", Op.ADD, "", (product, bias), (result,)))
            return
        if node.op in (Op.CONV, Op.DEPTHWISE_CONV) and data.quantization:
            self.channels |= {tensor: tensor.dims[0] for tensor in node.inputs[1:] if tensor.constant}
        op_type, extra, attrs = self._encode(node)
        outputs = [tensor.name for tensor in node.outputs]
        if self.precision == "dynamic" and node.op in (Op.CONV, Op.DENSE) and node.inputs[1].dtype == "int8":
            self._dynamic(node, attrs if node.op == Op.CONV else {})
        elif not data.quantization or data.dtype == "float32":
            self.emit(op_type, [*map(self.name, node.inputs), *extra], outputs, **attrs)
        elif self.precision == "qdq" or not self._integer(node, op_type, extra, attrs):
            floats = [self.fresh() if tensor.quantization else tensor.name for tensor in node.outputs]
            self.emit(op_type, [*map(self.as_float, node.inputs), *extra], floats, **attrs)
            for name, tensor in zip(floats, node.outputs, strict=True):
                if tensor.quantization:
                    self.emit("QuantizeLinear", [name, *self.scales(tensor)], [tensor.name])

    def _integer(self, node: Node, op_type: str, extra: list[str], attrs: dict[str, Any]) -> bool:
        """Write the op's integer form, if it has one."""
        result, outputs = node.outputs[0], [tensor.name for tensor in node.outputs]
        if op_type in _TYPE_BLIND:
            self.emit(op_type, [*map(self.name, node.inputs), *extra], outputs, **attrs)
        elif op_type == "Concat":
            parts = [name for tensor in node.inputs for name in self.with_scales(tensor)]
            self.emit("QLinearConcat", [*self.scales(result), *parts], outputs, **attrs)
        elif op_type in _QLINEAR or op_type in ("Conv", "MatMul"):
            operands = [name for tensor in node.inputs[:2] for name in self.with_scales(tensor)]
            attrs = {**attrs, "opset": OPSET} if op_type == "Softmax" else attrs
            bias = map(self.name, node.inputs[2:])
            self.emit(f"QLinear{op_type}", [*operands, *self.scales(result), *bias], outputs, **attrs)
        else:
            return False
        return True

    def _dynamic(self, node: Node, attrs: dict[str, Any]) -> None:
        data, weights, bias = node.inputs
        quantized, scale, zero_point = self.fresh(), self.fresh(), self.fresh()
        self.emit("DynamicQuantizeLinear", [data.name], [quantized, scale, zero_point])
        # Each matrix has its own scale, as in a real model: equal ones would be merged, which stops a fusion.
        weight_scale, weight_zero = self.literal(1e-3 + self.count * 1e-7, "float32"), self.literal(0, "int8")
        op_type = "ConvInteger" if node.op == Op.CONV else "MatMulInteger"
        sums = self.emit(op_type, [quantized, self.name(weights), zero_point, weight_zero], **attrs)
        scaled = self.emit("Mul", [self.emit("Cast", [sums], to=1), self.emit("Mul", [scale, weight_scale])])
        shape = (-1, *(1,) * (len(data.dims) - 2)) if node.op == Op.CONV else (-1,)
        self.emit("Add", [scaled, self.literal(values_for(bias).reshape(shape), "float32")], [node.outputs[0].name])

    def _four_bits(self, node: Node) -> None:
        """With no bias, as in language models."""
        data, weights, _ = node.inputs
        depth, units = weights.dims
        count = -(-depth // _BLOCK)
        codes = Tensor(weights.name, (units, count, _BLOCK // 2), "uint8", constant=True)
        scales = self.literal(np.full(units * count, 1 / (8 * depth**0.5)), "float32")
        sizes = {"K": depth, "N": units, "bits": 4, "block_size": _BLOCK}
        operands, level = [self.name(data), self.name(codes), scales], 4 if self.precision == "int4" else 0
        self.emit("MatMulNBits", operands, [node.outputs[0].name], accuracy_level=level, **sizes)

    def _encode(self, node: Node) -> tuple[str, list[str], dict[str, Any]]:
        """The operator, the constant inputs that follow the node's own, and its attributes."""
        op, attrs, family, shape = node.op, node.attrs, node.op.family, node.outputs[0].dims
        op_type = ALIASES.get(Op.CONV if op == Op.DEPTHWISE_CONV else op, op.title().replace("_", "")).split()[0]
        if family in ("conv", "pool"):
            window = {"kernel_shape": attrs.kernel, "strides": attrs.strides, "pads": attrs.pads}
            if family == "conv":
                window.update(dilations=attrs.dilations, group=attrs.groups)
            return op_type, [], window
        if op == Op.RELU6:
            return "Clip", [self.literal(0, "float32"), self.literal(6, "float32")], {}
        if op == Op.RESIZE:
            scales = self.literal(np.divide(shape, node.inputs[0].dims), "float32")
            whole = all(after % before == 0 for after, before in zip(shape, node.inputs[0].dims, strict=True))
            exact = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
            extra = ["", scales] if whole else ["", "", self.literal(shape, "int64")]
            return op_type, extra, {"mode": attrs.mode, **(exact if attrs.repeats else {})}
        if op == Op.PAD:
            pads = self.literal(attrs.amounts, "int64")
            return op_type, [pads], {"mode": "reflect"} if attrs.mode == "mirror" else {}
        operands: list[Any] = []
        plain: dict[str, Any] = {}
        if op in (Op.RESHAPE, Op.BROADCAST, Op.TOP_K):
            operands = [shape[-1:] if op == Op.TOP_K else shape]
        elif op == Op.SLICE:
            axes = [axis for axis, size in enumerate(shape) if size != node.inputs[0].dims[axis]] or [0]
            operands = [[each[i] for i in axes] for each in (attrs.starts, attrs.ends, range(len(shape)), attrs.steps)]
        elif op == Op.TILE:
            operands = [[after // before for after, before in zip(shape, node.inputs[0].dims, strict=False)]]
        elif op in (Op.SUM, Op.CUMSUM):
            operands = [attrs.axes if op == Op.SUM else attrs.axis]
        if isinstance(attrs, Axis | Transpose) and op != Op.CUMSUM:
            plain = asdict(attrs)
        elif op == Op.LRN:
            plain["size"] = attrs.size
        elif op == Op.ARG_MAX:
            plain["axis"] = attrs.axes[0]
        elif op_type.startswith("Reduce") and op != Op.SUM:
            plain["axes"] = attrs.axes
        elif op == Op.DENSE:
            plain["transB"] = 1
        elif op == Op.CAST:
            plain["to"] = DTYPES.index(node.outputs[0].dtype)
        elif family == "recurrent":
            plain.update(hidden_size=shape[-1], direction="bidirectional" if shape[1] == 2 else "forward")
        elif op in (Op.DEPTH_TO_SPACE, Op.SPACE_TO_DEPTH):
            plain["blocksize"] = 2
        return op_type, [self.literal(operand, "int64") for operand in operands], plain

"""A builder's Graph to a runnable TFLite file."""

from typing import Any

import flatbuffers
import numpy as np
from flatbuffers import flexbuffers

from edgemeter.formats.extras import need
from edgemeter.formats.probe_values import values_for
from edgemeter.formats.tflite.ops import ACTIVATIONS, ALIASES, BUILTINS, DTYPES
from edgemeter.graph.model import Graph, Node, Quantization, Tensor
from edgemeter.graph.ops import Op

schema = need("ai_edge_litert.schema_py_generated", "writing a TFLite file")

Encoded = tuple[str, list[Tensor | None], str | None, dict[str, Any]]  # name, inputs, options table, its fields

# The kernels of these ops accept one output range only.
_FIXED_RANGE = {
    "softmax": (1 / 256, 0),
    "sigmoid": (1 / 256, 0),
    "tanh": (1 / 128, 128),
    "l2_norm": (1 / 128, 128),
    "log_softmax": (1 / 16, 255),
}
_PLAIN_OPTIONS: dict[str, tuple[str, dict[str, Any]]] = {
    "softmax": ("SoftmaxOptions", {"beta": 1.0}),
    "leaky_relu": ("LeakyReluOptions", {"alpha": 0.1}),
    "gelu": ("GeluOptions", {}),
    "l2_norm": ("L2NormOptions", {}),
    "depth_to_space": ("DepthToSpaceOptions", {"blockSize": 2}),
    "space_to_depth": ("SpaceToDepthOptions", {"blockSize": 2}),
}
_DETECTION_OPTIONS = {
    "nms_score_threshold": 0.1,
    "nms_iou_threshold": 0.6,
    "y_scale": 10.0,
    "x_scale": 10.0,
    "h_scale": 5.0,
    "w_scale": 5.0,
}
_BYTES_A_TENSOR = 4096  # of tables, which is enough that the buffer seldom has to grow


def write_tflite(graph: Graph) -> bytes:
    for node in graph.nodes:
        result = node.outputs[0]
        if node.op in _FIXED_RANGE and result.quantization:
            scale, zero_point = _FIXED_RANGE[node.op]
            result.quantization = Quantization(scale, zero_point - (128 if result.dtype == "int8" else 0))
        elif node.op.family in ("reshape", "transpose", "pool") and result.quantization:
            result.quantization = node.inputs[0].quantization
    indices: dict[Tensor, int] = {}
    codes: dict[str, int] = {}

    def index(tensors: Any) -> Any:
        return np.array([indices.setdefault(t, len(indices)) if t else -1 for t in tensors], np.int32)

    subgraph = schema.SubGraphT()
    subgraph.inputs, subgraph.operators = index(graph.inputs), []
    for node in graph.nodes:
        name, inputs, table, fields = _encode(node)
        operator = schema.OperatorT()
        operator.opcodeIndex = codes.setdefault(name, len(codes))
        operator.inputs, operator.outputs = index(inputs), index(node.outputs)
        if name not in BUILTINS:
            operator.customOptions = np.frombuffer(flexbuffers.Dumps(fields), np.uint8)
        elif table:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, table)
            operator.builtinOptions = getattr(schema, table + "T")()
            vars(operator.builtinOptions).update(fields)
        subgraph.operators.append(operator)
    subgraph.outputs = index(graph.outputs)

    model = schema.ModelT()
    model.version, model.subgraphs, model.buffers = 3, [subgraph], [schema.BufferT()]
    model.operatorCodes = [_code(name) for name in codes]
    subgraph.tensors = [_tensor(tensor, model.buffers) for tensor in indices]
    builder = flatbuffers.Builder(
        sum(buffer.data.size for buffer in model.buffers[1:]) + _BYTES_A_TENSOR * len(indices)
    )
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(memoryview(builder.Bytes)[builder.Head() :])


class _AlignedBuffer:
    """Kernels read weights in place, so they need the alignment that converters give them."""

    def __init__(self, data: Any) -> None:
        self.data = np.ascontiguousarray(data).reshape(-1).view(np.uint8)

    def Pack(self, builder: Any) -> Any:
        builder.StartVector(1, self.data.size, 16)
        builder.head -= self.data.size
        builder.Bytes[builder.head : builder.head + self.data.size] = self.data.data
        vector = builder.EndVector()
        schema.BufferStart(builder)
        schema.BufferAddData(builder, vector)
        return schema.BufferEnd(builder)


def _code(name: str) -> Any:
    code = schema.OperatorCodeT()
    code.builtinCode = BUILTINS.index(name if name in BUILTINS else "CUSTOM")
    code.deprecatedBuiltinCode = min(code.builtinCode, 127)
    code.customCode = None if name in BUILTINS else name
    code.version = 2 if name == "BROADCAST_TO" else 1
    return code


def _tensor(tensor: Tensor, buffers: list[Any]) -> Any:
    table = schema.TensorT()
    table.name, table.shape = tensor.name, np.array(tensor.dims, np.int32)
    table.type, table.isVariable = DTYPES.index(tensor.dtype), tensor.variable
    if tensor.constant:
        table.buffer = len(buffers)
        pairs = tensor.dtype == "int4" and Tensor(tensor.name, (-(-tensor.size // 2),), "int8")
        buffers.append(_AlignedBuffer(values_for(pairs or tensor)))
    if (given := tensor.quantization) and "int" in tensor.dtype:
        table.quantization = schema.QuantizationParametersT()
        table.quantization.scale = np.full(given.scales, given.scale, np.float32)
        table.quantization.zeroPoint = np.full(given.scales, given.zero_point, np.int64)
        table.quantization.quantizedDimension = given.axis if given.scales > 1 else 0
    return table


def _integers(values: Any) -> Tensor:
    array = np.array(values, np.int32)
    # OpenVINO tells tensors apart by name.
    return Tensor(
        "integers_" + "_".join(map(str, array.flat)) + str(list(array.shape)),
        array.shape,
        "int32",
        constant=True,
        value=array,
    )


def _encode(node: Node) -> Encoded:
    op, attrs, family = node.op, node.attrs, node.op.family
    name = ALIASES.get(op, op.upper()).split()[0]
    inputs: list[Tensor | None] = list(node.inputs)
    shape = node.outputs[0].dims
    fused = {"fusedActivationFunction": ACTIVATIONS.index(node.activation)}
    if family in ("conv", "pool"):
        return _window(node, name, fused)
    if op == Op.DENSE:
        return name, inputs, "FullyConnectedOptions", {**fused, "keepNumDims": len(shape) > 2}
    if op == Op.MATMUL:
        return name, inputs, "BatchMatMulOptions", {"adjY": attrs.transposed}
    if op == Op.LSTM:  # gate matrices, no peepholes, biases, no projection, states
        inputs = [*inputs[:9], None, None, None, *inputs[9:13], None, None, *inputs[13:], *[None] * 4]
        return name, inputs, "UnidirectionalSequenceLSTMOptions", {"fusedActivationFunction": 4}
    if op in (Op.ADD, Op.SUB, Op.MUL, Op.DIV):
        return name, inputs, f"{op.title()}Options", fused
    if op == Op.ARG_MAX:
        return (
            name,
            [*inputs, _integers(attrs.axes[0])],
            "ArgMaxOptions",
            {"outputType": DTYPES.index("int64")},
        )
    if family == "reduce":
        return name, [*inputs, _integers(attrs.axes)], "ReducerOptions", {"keepDims": True}
    if op == Op.RESIZE:
        name, table = (name, "Bilinear") if attrs.mode == "linear" else ("RESIZE_NEAREST_NEIGHBOR", "NearestNeighbor")
        fields: dict[str, Any] = {"halfPixelCenters": not attrs.repeats}
        return name, [*inputs, _integers(shape[1:3])], f"Resize{table}Options", fields
    if op == Op.LRN:
        fields = {"radius": attrs.size // 2, "bias": 1.0, "alpha": 2e-5, "beta": 0.75}
        return name, inputs, "LocalResponseNormalizationOptions", fields
    if op == Op.DETECTION_POSTPROCESS:
        limits = {
            "max_detections": shape[1],
            "max_classes_per_detection": 1,
            "num_classes": node.inputs[1].dims[-1] - 1,
        }
        return name, inputs, None, _DETECTION_OPTIONS | limits
    if op == Op.TRANSPOSE:
        return name, [*inputs, _integers(attrs.perm)], None, {}
    if op == Op.REVERSE:
        return name, [*inputs, _integers([attrs.axis])], None, {}
    if op == Op.CUMSUM:
        return name, [*inputs, _integers(attrs.axis)], "CumsumOptions", {}
    if family == "copy":
        return _copy(node, name)
    operands: dict[str, list[Any]] = {
        "reshape": [shape],
        "top_k": [shape[-1]],
        "fft": [(1, node.inputs[0].dims[-1])],
        "space_to_batch": [(2, 2), ((0, 0), (0, 0))],
        "batch_to_space": [(2, 2), ((0, 0), (0, 0))],
    }
    options, fields = _PLAIN_OPTIONS.get(op, (None, {}))
    return name, [*inputs, *map(_integers, operands.get(op, []))], options, fields


def _window(node: Node, name: str, fields: dict[str, Any]) -> Encoded:
    attrs = node.attrs
    inputs: list[Tensor | None] = list(node.inputs)
    fields.update(padding=0 if attrs.same else 1, strideH=attrs.strides[0], strideW=attrs.strides[1])
    if node.op == Op.CONV_TRANSPOSE:
        return (
            name,
            [_integers(node.outputs[0].dims), inputs[1], inputs[0], inputs[2]],
            "TransposeConvOptions",
            fields,
        )
    if node.op.family == "pool":
        fields.update(filterHeight=attrs.kernel[0], filterWidth=attrs.kernel[1])
        return name, inputs, "Pool2DOptions", fields
    fields.update(dilationHFactor=attrs.dilations[0], dilationWFactor=attrs.dilations[1])
    if node.op == Op.CONV:
        return name, inputs, "Conv2DOptions", fields
    fields["depthMultiplier"] = node.outputs[0].dims[-1] // attrs.groups
    return name, inputs, "DepthwiseConv2DOptions", fields


def _copy(node: Node, name: str) -> Encoded:
    op, attrs, shape, source = node.op, node.attrs, node.outputs[0].dims, node.inputs[0].dims
    inputs: list[Tensor | None] = list(node.inputs)
    if op in (Op.CONCAT, Op.GATHER):
        return name, inputs, f"{name.title()}Options", {"axis": attrs.axis}
    if op == Op.PACK:
        return name, inputs, "PackOptions", {"axis": attrs.axis, "valuesCount": len(inputs)}
    if op == Op.UNPACK:
        return name, inputs, "UnpackOptions", {"axis": attrs.axis, "num": len(node.outputs)}
    if op == Op.SPLIT:
        return name, [_integers(attrs.axis), *inputs], "SplitOptions", {"numSplits": len(node.outputs)}
    if op == Op.PAD:
        mirror = attrs.mode == "mirror"
        inputs.append(_integers(np.reshape(attrs.amounts, (2, -1)).T))
        return ("MIRROR_PAD", inputs, "MirrorPadOptions", {}) if mirror else (name, inputs, None, {})
    if op == Op.SLICE and max(attrs.steps) > 1:
        inputs += map(_integers, (attrs.starts, attrs.ends, attrs.steps))
        return "STRIDED_SLICE", inputs, "StridedSliceOptions", {}
    if op == Op.SLICE:
        return name, [*inputs, _integers(attrs.starts), _integers(shape)], None, {}
    operands: dict[str, list[Any]] = {
        "tile": [[after // before for after, before in zip(shape, source, strict=False)]],
        "broadcast": [shape],
    }
    return name, [*inputs, *map(_integers, operands.get(op, []))], None, {}

"""ONNX's operators and types, in our vocabulary."""

import re
from functools import lru_cache

from edgemeter.graph.ops import OPS

MICROSOFT = "com.microsoft"

_DTYPES = """
unknown float32 uint8 int8 uint16 int16 int32 int64 string bool float16 float64 uint32 uint64 complex64
complex128 bfloat16 float8 float8 float8 float8 uint4 int4 float4 float8 uint2 int2
"""
DTYPES = tuple(_DTYPES.split())

# Only where the name is not ours in CamelCase. The first name of a row is the one that probes are written with.
ALIASES = {
    "conv": "Conv FusedConv ConvInteger",
    "dense": "Gemm FusedGemm QGemm MatMulNBits MatMulBnb4",
    "matmul": "MatMul FusedMatMul MatMulInteger DynamicQuantizeMatMul MatMulIntegerToFloat Einsum",
    "lstm": "LSTM DynamicQuantizeLSTM",
    "gru": "GRU",
    "rnn": "RNN",
    "attention": "Attention QAttention MultiHeadAttention GroupQueryAttention",
    "l2_pool": "LpPool",
    "lrn": "LRN",
    "add": "Add Sum Mean",
    "maximum": "Max",
    "minimum": "Min",
    "prelu": "PRelu",
    "batch_norm": "BatchNormalization",
    "select": "Where",
    "greater_equal": "GreaterOrEqual",
    "less_equal": "LessOrEqual",
    "logical_and": "And",
    "logical_or": "Or",
    "logical_xor": "Xor",
    "logical_not": "Not BitwiseNot",
    "bitwise": "BitShift BitwiseAnd BitwiseOr BitwiseXor",
    "relu": "Relu ThresholdedRelu",
    "is_nan": "IsNaN",
    "cast": "Cast CastLike",
    "gelu": "Gelu FastGelu BiasGelu",
    "silu": "QuickGelu Swish",
    "quantize": "QuantizeLinear",
    "dequantize": "DequantizeLinear",
    "dynamic_quantize": "DynamicQuantizeLinear",
    "layer_norm": "LayerNormalization SkipLayerNormalization EmbedLayerNormalization",
    "rms_norm": "RMSNormalization SimplifiedLayerNormalization SkipSimplifiedLayerNormalization",
    "instance_norm": "InstanceNormalization",
    "group_norm": "GroupNormalization",
    "l2_norm": "LpNormalization",
    "cumsum": "CumSum",
    "fft": "DFT",
    "mean": "ReduceMean",
    "sum": "ReduceSum",
    "reduce_norm": "ReduceL2 ReduceL1 ReduceSumSquare ReduceLogSum",
    "resize": "Resize Upsample",
    "reverse": "ReverseSequence",
    "reshape": "Reshape Flatten Squeeze Unsqueeze",
    "identity": "Identity Dropout",
    "shape": "Shape Size",
    "broadcast": "Expand",
    "fill": "ConstantOfShape EyeLike",
    "gather_nd": "GatherND",
    "scatter": "ScatterND ScatterElements Scatter TensorScatter",
    "loop": "Loop Scan",
}
_TO_OP = {name: op for op, names in ALIASES.items() for name in names.split()}

# Where data, weights and bias sit among an integer op's scales and zero points.
OPERANDS = {
    "QLinearConv": (0, 3, 8),
    "QLinearMatMul": (0, 3),
    "QLinearAdd": (0, 3),
    "QLinearMul": (0, 3),
    "QGemm": (0, 3, 6),
    "ConvInteger": (0, 1),
    "MatMulInteger": (0, 1),
    "MatMulIntegerToFloat": (0, 1),
    "DynamicQuantizeMatMul": (0, 1),
}


@lru_cache(maxsize=1024)
def to_op(domain: str, op_type: str) -> str:
    if domain not in ("", MICROSOFT):
        return "custom"
    name = op_type.removeprefix("QLinear")
    snake = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    return _TO_OP.get(name) or (snake if snake in OPS and snake not in ALIASES else "unknown")


def operand_slots(op_type: str, count: int) -> tuple[int, ...]:
    if op_type == "QLinearConcat":
        return tuple(range(2, count, 3))
    default = (0,) if op_type.startswith("QLinear") else range(count)
    return tuple(slot for slot in OPERANDS.get(op_type, default) if slot < count)

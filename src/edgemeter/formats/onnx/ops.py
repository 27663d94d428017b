"""ONNX's operators and types, in our vocabulary."""

import re
from functools import lru_cache

from edgemeter.graph.ops import OPS, Op

MICROSOFT = "com.microsoft"
CHANNELS_LAST = "com.ms.internal.nhwc"  # standard ops, as ONNX Runtime rewrites them for Arm

_DTYPES = """
unknown float32 uint8 int8 uint16 int16 int32 int64 string bool float16 float64 uint32 uint64 complex64
complex128 bfloat16 float8 float8 float8 float8 uint4 int4 float4 float8 uint2 int2
"""
DTYPES = tuple(_DTYPES.split())

# Only where the name is not ours in CamelCase. The first name of a row is the one that probes are written with.
ALIASES = {
    Op.CONV: "Conv FusedConv ConvInteger",
    Op.DENSE: "Gemm FusedGemm QGemm MatMulNBits MatMulBnb4",
    Op.MATMUL: "MatMul FusedMatMul MatMulInteger DynamicQuantizeMatMul MatMulIntegerToFloat Einsum",
    Op.LSTM: "LSTM DynamicQuantizeLSTM",
    Op.GRU: "GRU",
    Op.RNN: "RNN",
    Op.ATTENTION: "Attention QAttention MultiHeadAttention GroupQueryAttention",
    Op.L2_POOL: "LpPool",
    Op.LRN: "LRN",
    Op.ADD: "Add Sum Mean",
    Op.MAXIMUM: "Max",
    Op.MINIMUM: "Min",
    Op.PRELU: "PRelu",
    Op.BATCH_NORM: "BatchNormalization",
    Op.SELECT: "Where",
    Op.GREATER_EQUAL: "GreaterOrEqual",
    Op.LESS_EQUAL: "LessOrEqual",
    Op.LOGICAL_AND: "And",
    Op.LOGICAL_OR: "Or",
    Op.LOGICAL_XOR: "Xor",
    Op.LOGICAL_NOT: "Not BitwiseNot",
    Op.BITWISE: "BitShift BitwiseAnd BitwiseOr BitwiseXor",
    Op.RELU: "Relu ThresholdedRelu",
    Op.IS_NAN: "IsNaN",
    Op.CAST: "Cast CastLike",
    Op.GELU: "Gelu FastGelu BiasGelu",
    Op.SILU: "QuickGelu Swish",
    Op.QUANTIZE: "QuantizeLinear",
    Op.DEQUANTIZE: "DequantizeLinear",
    Op.DYNAMIC_QUANTIZE: "DynamicQuantizeLinear",
    Op.LAYER_NORM: "LayerNormalization SkipLayerNormalization EmbedLayerNormalization",
    Op.RMS_NORM: "RMSNormalization SimplifiedLayerNormalization SkipSimplifiedLayerNormalization",
    Op.INSTANCE_NORM: "InstanceNormalization",
    Op.GROUP_NORM: "GroupNormalization",
    Op.L2_NORM: "LpNormalization",
    Op.CUMSUM: "CumSum",
    Op.FFT: "DFT STFT",
    Op.MEAN: "ReduceMean",
    Op.SUM: "ReduceSum",
    Op.REDUCE_NORM: "ReduceL2 ReduceL1 ReduceSumSquare ReduceLogSum",
    Op.RESIZE: "Resize Upsample",
    Op.REVERSE: "ReverseSequence",
    Op.RESHAPE: "Reshape Flatten Squeeze Unsqueeze",
    Op.IDENTITY: "Identity Dropout",
    Op.SHAPE: "Shape Size",
    Op.BROADCAST: "Expand",
    Op.RANDOM: "RandomNormalLike RandomUniformLike Bernoulli",
    Op.FILL: "ConstantOfShape EyeLike",
    Op.GATHER_ND: "GatherND",
    Op.SCATTER: "ScatterND ScatterElements Scatter TensorScatter",
    Op.LOOP: "Loop Scan",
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
def to_op(domain: str, op_type: str) -> Op:
    if domain not in ("", MICROSOFT, CHANNELS_LAST):
        return Op.CUSTOM
    name = op_type.removeprefix("QLinear").removeprefix("Nhwc")
    snake = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    return _TO_OP.get(name) or (OPS[snake] if snake in OPS and OPS[snake] not in ALIASES else Op.UNKNOWN)


def is_channels_last(domain: str, op_type: str) -> bool:
    """For the ops that have no attribute to say so."""
    return domain == CHANNELS_LAST or (domain == MICROSOFT and op_type.startswith("Nhwc"))


def operand_slots(op_type: str, count: int) -> tuple[int, ...]:
    if op_type == "QLinearConcat":
        return tuple(range(2, count, 3))
    default = (0,) if op_type.startswith("QLinear") else range(count)
    return tuple(slot for slot in OPERANDS.get(op_type, default) if slot < count)

"""The op vocabulary. A new op is one row of `Op`.

The row's family says which attributes it has and how its size is read, and its fallback is the op whose cost it takes
until it is probed. If a format has another name for it, add that to `ALIASES` in the format's `ops.py`. For a cost
model of its own, name it in `GENERATORS` in `training/probes/streams.py`.
"""

from enum import StrEnum
from types import NoneType
from typing import Literal, NamedTuple, Self

from edgemeter.graph import attrs

Family = Literal[
    "conv", "pool", "matmul", "recurrent", "attention", "scan", "lrn", "binary", "unary", "rows", "reduce", "resize",
    "transpose", "rearrange", "reshape", "copy", "detection", "reorder", "run", "control", "opaque",
]  # fmt: skip
HEAVY_FAMILIES: tuple[Family, ...] = ("conv", "matmul", "recurrent", "attention")  # those that do the multiply-adds


class Schema(NamedTuple):
    """What `verify` demands of an op."""

    family: Family  # decides how the op's size is read, and which terms its cost has
    attrs: tuple[type, ...] = (NoneType,)  # the types that its attributes may have
    inputs: int = 1  # at least
    rank: int = 0  # of the first input and of the result, at least


_CONV = Schema("conv", (attrs.Window,), inputs=2, rank=3)
_POOL = Schema("pool", (attrs.Window,), rank=3)
_MATMUL = Schema("matmul", (attrs.MatMul,), inputs=2)
_RECURRENT = Schema("recurrent", (attrs.Recurrent,), inputs=2, rank=1)
_ATTENTION = Schema("attention", (attrs.Attention,), rank=1)
_SCAN = Schema("scan", (attrs.Scan,), rank=2)
_LRN = Schema("lrn", (attrs.Lrn,), rank=2)
_BINARY = Schema("binary")
_BATCH_NORM = Schema("binary", (attrs.BatchNorm,), rank=1)
_UNARY = Schema("unary")
_CLIP = Schema("unary", (attrs.Clip, NoneType))
_ROWS = Schema("rows", (attrs.Axis, attrs.Row, NoneType))  # with neither, it works along the last axis
_REDUCE = Schema("reduce", (attrs.Reduce,))
_RESIZE = Schema("resize", (attrs.Resize,), rank=2)
_TRANSPOSE = Schema("transpose", (attrs.Transpose,))
_REARRANGE = Schema("rearrange", (attrs.Axis, NoneType), rank=1)
_RESHAPE = Schema("reshape")
_COPY = Schema("copy", (attrs.Axis, NoneType))
_SLICE = Schema("copy", (attrs.Slice, NoneType))
_CONCAT = Schema("copy", (attrs.Axis,), rank=1)
_STACK = Schema("copy", (attrs.Axis,))
_PAD = Schema("copy", (attrs.Pad,))
_GATHER = _COPY._replace(inputs=2)
_SOURCE = _COPY._replace(inputs=0)
_DETECTION = Schema("detection", inputs=2)
_REORDER = Schema("reorder", (attrs.Reorder,))
_RUN = Schema("run")
_CONTROL = Schema("control", inputs=0)
_LOOP = Schema("control", (attrs.Loop,), inputs=0)
_OPAQUE = Schema("opaque", inputs=0)


class Op(StrEnum):
    """A row is the name that files store, the schema, and the op whose cost is used until this one is probed."""

    schema: Schema
    family: Family
    _fallback: str | None

    def __new__(cls, name: str, schema: Schema = _OPAQUE, fallback: str | None = None) -> Self:
        op = str.__new__(cls, name)
        op._value_, op.schema, op.family, op._fallback = name, schema, schema.family, fallback
        return op

    @property
    def fallback(self) -> "Op | None":
        return Op(self._fallback) if self._fallback else None

    CONV = "conv", _CONV
    DEPTHWISE_CONV = "depthwise_conv", _CONV, "conv"
    CONV_TRANSPOSE = "conv_transpose", _CONV, "conv"
    DENSE = "dense", _MATMUL
    MATMUL = "matmul", _MATMUL, "dense"
    LSTM = "lstm", _RECURRENT, "dense"
    GRU = "gru", _RECURRENT, "lstm"
    RNN = "rnn", _RECURRENT, "lstm"
    ATTENTION = "attention", _ATTENTION
    CAUSAL_CONV = "causal_conv", _SCAN, "matmul"
    SELECTIVE_SCAN = "selective_scan", _SCAN, "matmul"
    DELTA_RULE = "delta_rule", _SCAN, "selective_scan"
    MAX_POOL = "max_pool", _POOL
    AVERAGE_POOL = "average_pool", _POOL, "max_pool"
    L2_POOL = "l2_pool", _POOL, "max_pool"
    LRN = "lrn", _LRN

    ADD = "add", _BINARY
    SUB = "sub", _BINARY, "add"
    MUL = "mul", _BINARY, "add"
    DIV = "div", _BINARY, "add"
    MAXIMUM = "maximum", _BINARY, "add"
    MINIMUM = "minimum", _BINARY, "add"
    SQUARED_DIFFERENCE = "squared_difference", _BINARY, "add"
    PRELU = "prelu", _BINARY, "add"
    BATCH_NORM = "batch_norm", _BATCH_NORM, "add"
    SELECT = "select", _BINARY, "add"
    GREATER = "greater", _BINARY, "add"
    LESS = "less", _BINARY, "greater"
    EQUAL = "equal", _BINARY, "greater"
    NOT_EQUAL = "not_equal", _BINARY, "greater"
    GREATER_EQUAL = "greater_equal", _BINARY, "greater"
    LESS_EQUAL = "less_equal", _BINARY, "greater"
    LOGICAL_AND = "logical_and", _BINARY, "greater"
    LOGICAL_OR = "logical_or", _BINARY, "greater"
    LOGICAL_XOR = "logical_xor", _BINARY, "greater"
    BITWISE = "bitwise", _BINARY, "greater"
    POW = "pow", _BINARY, "div"
    FLOOR_DIV = "floor_div", _BINARY, "div"
    MOD = "mod", _BINARY, "floor_div"
    ATAN2 = "atan2", _BINARY, "pow"
    ROTARY_EMBEDDING = "rotary_embedding", _BINARY, "mul"

    RELU = "relu", _UNARY
    RELU6 = "relu6", _UNARY, "relu"
    CLIP = "clip", _CLIP, "relu"
    LEAKY_RELU = "leaky_relu", _UNARY, "relu"
    HARD_SWISH = "hard_swish", _UNARY, "relu"
    HARD_SIGMOID = "hard_sigmoid", _UNARY, "relu"
    ABS = "abs", _UNARY, "relu"
    NEG = "neg", _UNARY, "relu"
    SQUARE = "square", _UNARY, "relu"
    FLOOR = "floor", _UNARY, "relu"
    CAST = "cast", _UNARY, "relu"
    CEIL = "ceil", _UNARY, "floor"
    ROUND = "round", _UNARY, "floor"
    SIGN = "sign", _UNARY, "floor"
    LOGICAL_NOT = "logical_not", _UNARY, "neg"
    IS_NAN = "is_nan", _UNARY, "neg"
    IS_INF = "is_inf", _UNARY, "neg"
    REAL = "real", _UNARY, "neg"
    IMAG = "imag", _UNARY, "neg"
    TRILU = "trilu", _UNARY, "neg"
    SIGMOID = "sigmoid", _UNARY
    SQRT = "sqrt", _UNARY
    TANH = "tanh", _UNARY, "sigmoid"
    EXP = "exp", _UNARY, "sigmoid"
    GELU = "gelu", _UNARY, "sigmoid"
    SILU = "silu", _UNARY, "sigmoid"
    ERF = "erf", _UNARY, "sigmoid"
    ELU = "elu", _UNARY, "sigmoid"
    LOG = "log", _UNARY, "sigmoid"
    SIN = "sin", _UNARY, "sigmoid"
    SOFTPLUS = "softplus", _UNARY, "sigmoid"
    SELU = "selu", _UNARY, "elu"
    CELU = "celu", _UNARY, "elu"
    MISH = "mish", _UNARY, "softplus"
    RANDOM = "random", _UNARY, "sin"
    COS = "cos", _UNARY, "sin"
    TAN = "tan", _UNARY, "sin"
    ATAN = "atan", _UNARY, "sin"
    ASIN = "asin", _UNARY, "sin"
    ACOS = "acos", _UNARY, "sin"
    SINH = "sinh", _UNARY, "sin"
    COSH = "cosh", _UNARY, "sin"
    RSQRT = "rsqrt", _UNARY, "sqrt"
    RECIPROCAL = "reciprocal", _UNARY, "sqrt"
    SOFTSIGN = "softsign", _UNARY, "sqrt"
    COMPLEX_ABS = "complex_abs", _UNARY, "sqrt"
    QUANTIZE = "quantize", _UNARY, "cast"
    DEQUANTIZE = "dequantize", _UNARY, "cast"
    DYNAMIC_QUANTIZE = "dynamic_quantize", _UNARY, "quantize"
    DENSIFY = "densify", _UNARY, "cast"

    SOFTMAX = "softmax", _ROWS
    LOG_SOFTMAX = "log_softmax", _ROWS, "softmax"
    LAYER_NORM = "layer_norm", _ROWS, "softmax"
    L2_NORM = "l2_norm", _ROWS, "softmax"
    CUMSUM = "cumsum", _ROWS, "softmax"
    RMS_NORM = "rms_norm", _ROWS, "layer_norm"
    INSTANCE_NORM = "instance_norm", _ROWS, "layer_norm"
    GROUP_NORM = "group_norm", _ROWS, "instance_norm"
    TOP_K = "top_k", _ROWS
    FFT = "fft", _ROWS

    MEAN = "mean", _REDUCE
    SUM = "sum", _REDUCE, "mean"
    REDUCE_MAX = "reduce_max", _REDUCE, "mean"
    GLOBAL_AVERAGE_POOL = "global_average_pool", _REDUCE, "mean"
    ARG_MAX = "arg_max", _REDUCE, "mean"
    REDUCE_MIN = "reduce_min", _REDUCE, "reduce_max"
    REDUCE_PROD = "reduce_prod", _REDUCE, "reduce_max"
    REDUCE_ANY = "reduce_any", _REDUCE, "reduce_max"
    REDUCE_ALL = "reduce_all", _REDUCE, "reduce_max"
    GLOBAL_MAX_POOL = "global_max_pool", _REDUCE, "reduce_max"
    REDUCE_NORM = "reduce_norm", _REDUCE, "sum"
    ARG_MIN = "arg_min", _REDUCE, "arg_max"

    RESIZE = "resize", _RESIZE
    TRANSPOSE = "transpose", _TRANSPOSE
    DEPTH_TO_SPACE = "depth_to_space", _REARRANGE, "slice"
    SPACE_TO_DEPTH = "space_to_depth", _REARRANGE, "slice"
    SPACE_TO_BATCH = "space_to_batch", _REARRANGE, "slice"
    BATCH_TO_SPACE = "batch_to_space", _REARRANGE, "slice"
    REVERSE = "reverse", _REARRANGE, "slice"
    RESHAPE = "reshape", _RESHAPE
    IDENTITY = "identity", _RESHAPE, "reshape"
    SHAPE = "shape", _RESHAPE, "reshape"
    INITIALIZE = "initialize", _CONTROL  # finds a variable, or gives it its first value, and then never works again

    SLICE = "slice", _SLICE
    CONCAT = "concat", _CONCAT, "slice"
    SPLIT = "split", _COPY, "slice"
    PAD = "pad", _PAD, "slice"
    TILE = "tile", _COPY, "slice"
    GATHER = "gather", _GATHER, "slice"
    PACK = "pack", _STACK, "slice"
    UNPACK = "unpack", _STACK, "slice"
    BROADCAST = "broadcast", _COPY, "tile"
    FILL = "fill", _SOURCE, "tile"
    RANGE = "range", _COPY, "tile"
    ONE_HOT = "one_hot", _COPY, "tile"
    GATHER_ND = "gather_nd", _GATHER, "gather"
    GATHER_ELEMENTS = "gather_elements", _COPY, "gather"
    NON_ZERO = "non_zero", _COPY, "gather_elements"
    SCATTER = "scatter", _COPY, "slice"
    UPDATE_SLICE = "update_slice", _COPY, "slice"
    VARIABLE = "variable", _SOURCE, "slice"

    DETECTION_POSTPROCESS = "detection_postprocess", _DETECTION
    REORDER = "reorder", _REORDER, "transpose"  # in no file: runtimes add these between layouts
    TRANSFER = "transfer", Schema("reorder"), "slice"  # in no file: a tensor's way from one unit to another
    RUN = "run", _RUN  # in no file: the cost of one call to the runtime
    IF = "if", _CONTROL
    LOOP = "loop", _LOOP
    CALL = "call", _CONTROL
    CUSTOM = "custom", _OPAQUE
    UNKNOWN = "unknown", _OPAQUE


OPS = {op.value: op for op in Op}
WEIGHTED_FAMILIES = frozenset(("conv", "matmul", "recurrent"))


def ops_named(names: str) -> frozenset[Op]:
    """From names with spaces between them. A name that is no op raises ValueError."""
    return frozenset(map(Op, names.split()))

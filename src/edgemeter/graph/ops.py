"""The op vocabulary. A new op is one row, or one more name in a row."""

from typing import NamedTuple


class OpInfo(NamedTuple):
    family: str  # decides how the op's size is read
    fallback: str | None  # the op whose cost stands in when a predictor has none for this one


# family, ops, stand-in
_ROWS: tuple[tuple[str, str, str | None], ...] = (
    ("conv", "conv", None),
    ("conv", "depthwise_conv conv_transpose", "conv"),
    ("matmul", "dense", None),
    ("matmul", "matmul", "dense"),
    ("recurrent", "lstm", "dense"),
    ("recurrent", "gru rnn", "lstm"),
    ("attention", "attention", None),
    ("pool", "max_pool", None),
    ("pool", "average_pool l2_pool", "max_pool"),
    ("lrn", "lrn", None),
    ("binary", "add", None),
    ("binary", "sub mul div maximum minimum squared_difference prelu batch_norm select", "add"),
    ("binary", "greater", "add"),
    ("binary", "less equal not_equal greater_equal less_equal", "greater"),
    ("binary", "logical_and logical_or logical_xor bitwise", "greater"),
    ("binary", "pow floor_div", "div"),
    ("binary", "mod", "floor_div"),
    ("binary", "atan2", "pow"),
    ("binary", "rotary_embedding", "mul"),
    ("unary", "relu", None),
    ("unary", "relu6 clip leaky_relu hard_swish hard_sigmoid abs neg square floor cast", "relu"),
    ("unary", "ceil round sign", "floor"),
    ("unary", "logical_not is_nan is_inf real imag trilu", "neg"),
    ("unary", "sigmoid sqrt", None),
    ("unary", "tanh exp gelu silu erf elu log sin softplus", "sigmoid"),
    ("unary", "selu celu", "elu"),
    ("unary", "mish", "softplus"),
    ("unary", "cos tan atan asin acos sinh cosh", "sin"),
    ("unary", "rsqrt reciprocal softsign complex_abs", "sqrt"),
    ("unary", "quantize dequantize", "cast"),
    ("unary", "dynamic_quantize", "quantize"),
    ("unary", "densify", "cast"),
    ("rows", "softmax", None),
    ("rows", "log_softmax layer_norm l2_norm cumsum", "softmax"),
    ("rows", "rms_norm instance_norm", "layer_norm"),
    ("rows", "group_norm", "instance_norm"),
    ("rows", "top_k fft", None),
    ("reduce", "mean", None),
    ("reduce", "sum reduce_max global_average_pool arg_max", "mean"),
    ("reduce", "reduce_min reduce_prod reduce_any reduce_all global_max_pool", "reduce_max"),
    ("reduce", "reduce_norm", "sum"),
    ("reduce", "arg_min", "arg_max"),
    ("resize", "resize", None),
    ("transpose", "transpose", None),
    ("rearrange", "depth_to_space space_to_depth space_to_batch batch_to_space reverse", "slice"),
    ("reshape", "reshape", None),
    ("reshape", "identity shape", "reshape"),
    ("copy", "slice", None),
    ("copy", "concat split pad tile gather pack unpack", "slice"),
    ("copy", "broadcast fill range one_hot", "tile"),
    ("copy", "gather_nd gather_elements", "gather"),
    ("copy", "scatter update_slice variable", "slice"),
    ("detection", "detection_postprocess", None),
    ("reorder", "reorder", "transpose"),  # in no file: runtimes add these between layouts
    ("run", "run", None),  # in no file: the cost of one call to the runtime
    ("control", "if loop call", None),
    ("opaque", "custom unknown", None),
)

OPS: dict[str, OpInfo] = {op: OpInfo(family, fallback) for family, ops, fallback in _ROWS for op in ops.split()}

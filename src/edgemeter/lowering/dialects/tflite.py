"""Runtimes that read TFLite, whose images have their channels last."""

from functools import partial

from edgemeter.graph.ops import ops_named
from edgemeter.lowering.passes import FUSION, Converter, Dialect, quantizer
from edgemeter.lowering.quantizers import WEIGHTED, narrow_all, narrow_weights
from edgemeter.lowering.rules.converters import TO_TFLITE

_INT8 = WEIGHTED | ops_named(
    "add sub mul div maximum squared_difference select equal not_equal relu relu6 sigmoid tanh gelu hard_swish rsqrt "
    "sqrt softmax mean sum reduce_min average_pool max_pool resize reshape transpose concat split slice pad pack "
    "unpack broadcast gather gather_nd update_slice space_to_depth"
)
_QUANTIZERS = {  # float16 weights are widened at load
    "int8": partial(narrow_all, _INT8, "int8"),
    "int16": partial(narrow_all, _INT8, "int16"),  # for published tables
    "dynamic": partial(narrow_weights, WEIGHTED, "int8"),
    "int4": partial(narrow_weights, ops_named("dense conv"), "int4"),
}
_OWN_PROBES = """
fold:weights lstm_dynamic rsqrt square squared_difference pack unpack reverse space_to_batch batch_to_space floor_div
hard_swish_integer relu6_integer tanh_integer leaky_relu_integer gelu_integer rsqrt_integer
add_rescaled sub_rescaled mul_rescaled fft detection
"""

TFLITE = Dialect(
    passes=(*FUSION, quantizer(_QUANTIZERS)),
    converter=Converter(TO_TFLITE, channels_last=True),
    own_probes=frozenset(_OWN_PROBES.split()),
)

"""ncnn, whose models come from ONNX."""

from functools import partial

from edgemeter.lowering.dialects.onnx import ONNX, to_int4
from edgemeter.lowering.passes import FUSION, quantizer
from edgemeter.lowering.quantizers import WEIGHTED, narrow_weights

# It rounds the input inside each layer that has integer weights, and chooses float16 by itself.
_to_int8 = partial(narrow_weights, WEIGHTED, "int8")

NCNN = ONNX._replace(passes=(*FUSION, quantizer({"int8": _to_int8, "dynamic": _to_int8, "int4": to_int4})))

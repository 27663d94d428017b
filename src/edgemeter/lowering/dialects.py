"""For each family of runtimes: the layout of its images, and what its converter and its quantizers do to a model."""

from collections.abc import Mapping
from typing import NamedTuple

from edgemeter.formats.catalog import FORMATS
from edgemeter.lowering import quantizers
from edgemeter.lowering.kernel_graph import Rules
from edgemeter.lowering.quantizers import Quantizer
from edgemeter.lowering.rules import converters

ANY_FORMAT = "any"  # of a predictor that was fitted to a table, whose models came in whichever format


class Dialect(NamedTuple):
    name: str  # as a rule or a generator of probes asks for it, and as a format's `ops_like` gives it
    channels_last: bool
    converter: Rules
    quantizers: Mapping[str, Quantizer]  # by precision. One that is missing changes nothing


TFLITE = Dialect("tflite", True, converters.TO_TFLITE, quantizers.OF_LITERT)
ONNX = Dialect("onnx", False, converters.TO_ONNX, quantizers.OF_ONNX_RUNTIME)

_DIALECTS = {
    TFLITE.name: TFLITE,
    ONNX.name: ONNX,
    "ncnn": ONNX._replace(quantizers={**ONNX.quantizers, **quantizers.OF_NCNN}),
    ANY_FORMAT: TFLITE._replace(converter=converters.TO_ANY),
}


def dialect_of(model_format: str) -> Dialect:
    """Of the runtimes that read this format."""
    return _DIALECTS.get(model_format) or _DIALECTS[FORMATS[model_format].ops_like or ""]

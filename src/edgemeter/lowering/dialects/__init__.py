"""The Dialect of each family of runtimes."""

from edgemeter.formats.catalog import FORMATS
from edgemeter.lowering.dialects.executorch import EXECUTORCH
from edgemeter.lowering.dialects.ncnn import NCNN
from edgemeter.lowering.dialects.onnx import ONNX
from edgemeter.lowering.dialects.tflite import TFLITE
from edgemeter.lowering.passes import Converter, Dialect
from edgemeter.lowering.rules.converters import TO_ANY

ANY_FORMAT = "any"  # of a predictor that was fitted to a table, whose models came in whichever format
_DIALECTS = {
    "tflite": TFLITE,
    "onnx": ONNX,
    "ncnn": NCNN,
    "pte": EXECUTORCH,
    ANY_FORMAT: TFLITE._replace(converter=Converter(TO_ANY, channels_last=True)),
}


def dialect_of(model_format: str) -> Dialect:
    """Of the runtimes that read this format."""
    return _DIALECTS.get(model_format) or _DIALECTS[FORMATS[model_format].ops_like or ""]


def is_probed(name: str, dialect: Dialect) -> bool:
    """Whether a build tries this generator or rule: it is the dialect's own, or no one's."""
    return name in dialect.own_probes or not any(name in other.own_probes for other in _DIALECTS.values())

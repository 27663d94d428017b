"""The formats of models."""

from edgemeter.formats.format import Format
from edgemeter.records.registry import Registry, records_in

_RECORDS = """
tflite:TFLITE onnx:ONNX onnx:ORT tensorflow:TENSORFLOW ncnn:NCNN language:GGUF tensorflow:KERAS
torch:PYTORCH executorch:PTE nn_meter:IR
"""
FORMATS = Registry("format", Format, records_in("edgemeter.formats.{}", _RECORDS))

EXPORTED = tuple(each.name for each in FORMATS.builtin.values() if each.is_exported)
CONVERTED_TO = (*EXPORTED, *(each.name for each in FORMATS.builtin.values() if each.made_from))
USUAL_FORMAT = EXPORTED[0]  # where no model or runtime says otherwise


def is_for_language(model_format: str) -> bool:
    return model_format in FORMATS.builtin and FORMATS[model_format].is_for_language

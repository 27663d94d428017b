"""A builder's Graph to a runnable file."""

from pkgutil import resolve_name

from edgemeter.formats.catalog import FORMATS
from edgemeter.graph.builder import GraphBuilder
from edgemeter.records.errors import EdgemeterError


def new_builder(model_format: str, precision: str = "float32") -> GraphBuilder:
    found = FORMATS[model_format]
    return GraphBuilder(
        model_format, channels_last=found.channels_last, precision=precision, narrows_depthwise=found.narrows_depthwise
    )


def write_model(net: GraphBuilder) -> bytes:
    found = FORMATS[net.format]
    if not found.write:
        raise EdgemeterError(found.name, "edgemeter cannot write this format", "Use a runtime that reads another")
    return bytes(resolve_name(found.write)(net.graph()))

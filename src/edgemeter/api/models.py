"""Reading models, and listing what can read and run them."""

from collections.abc import Mapping
from typing import Any, Unpack

from edgemeter.api.arguments import ModelArguments, reading_of
from edgemeter.formats.input_shapes import with_arrays
from edgemeter.graph.model import Graph
from edgemeter.jobs import models
from edgemeter.records.files import StrPath
from edgemeter.records.registry import Plugin
from edgemeter.records.results.inspection import Inspection
from edgemeter.runtimes.inputs import read_inputs
from edgemeter.runtimes.loading import Model, load_graph


def load(path: Model, **arguments: Unpack[ModelArguments]) -> Graph:
    """Read a model once, to pass to the other functions. Its weights are not kept."""
    return load_graph(path, *reading_of(arguments))


def inspect(
    model: Model, *, inputs: Mapping[str, Any] | None = None, **arguments: Unpack[ModelArguments]
) -> Inspection:
    """A model's inputs, outputs, ops and size. `inputs` settles the sizes that follow an input's values."""
    shapes, signature = reading_of(arguments)
    return models.inspect(load_graph(model, with_arrays(shapes, read_inputs(inputs)), signature))


def example(path: StrPath) -> None:
    """Write a small image classifier with random weights: `path` ends in .tflite, .onnx or a plug-in's format."""
    models.write_example(path)


def plugins() -> list[Plugin]:
    """Each runtime, format, transport and log parser, built in or installed. One that cannot be used has an `error`."""
    from edgemeter.devices.schemes import SCHEMES
    from edgemeter.formats.catalog import FORMATS
    from edgemeter.runtimes.catalog import RUNTIMES
    from edgemeter.runtimes.log_files import LOGS

    return [*RUNTIMES.listing(), *FORMATS.listing(), *SCHEMES.listing(), *LOGS.listing()]

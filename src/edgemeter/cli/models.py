"""`inspect` and `example`."""

from functools import partial

import click

from edgemeter.cli import options
from edgemeter.cli.output import Output
from edgemeter.records.errors import EdgemeterError
from edgemeter.reports import terminal


@click.command(epilog=options.example("inspect model.tflite", "inspect bert.onnx --input-shape input_ids=1,128"))
@options.models
@options.reading
@options.inputs
@options.as_json
def inspect(
    models: tuple[str, ...],
    input_shapes: dict[str, tuple[int, ...]],
    signature: str | None,
    inputs: dict[str, str],
    as_json: bool,
) -> int:
    """Show a model's inputs, outputs, ops and size."""
    from edgemeter.api import models as api
    from edgemeter.formats.input_shapes import with_arrays
    from edgemeter.measuring.references import graphs_in
    from edgemeter.runtimes.inputs import read_inputs

    out, shapes = Output(as_json), with_arrays(options.shared_by(models, input_shapes), read_inputs(inputs))
    for model, graph in (each for path in models for each in graphs_in(path, shapes, signature)):
        with out.guarding(model):
            if isinstance(graph, EdgemeterError):
                raise graph
            found = api.inspect(graph)
            out.result(found.to_dict(), partial(terminal.inspection, found))
            out.warn(model, found.warnings)
    return out.status


@click.command(epilog=options.example("example example.tflite", "example example.onnx"))
@click.argument("file")
@options.as_json
def example(file: str, as_json: bool) -> None:
    """Write a small TFLite or ONNX model to try the other commands on."""
    from edgemeter.api import models as api

    api.example(file)
    Output(as_json).result({"model": file}, lambda: [f"wrote {file}"])

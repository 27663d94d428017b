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
@options.as_json
def inspect(
    models: tuple[str, ...], input_shapes: dict[str, tuple[int, ...]], signature: str | None, as_json: bool
) -> int:
    """Show a model's inputs, outputs, ops and size."""
    from edgemeter.api import models as api
    from edgemeter.measuring.references import graphs_in

    out, shapes = Output(as_json), options.shared_by(models, input_shapes)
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

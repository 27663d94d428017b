"""`freeze`, `convert`, `quantize` and `weights`."""

from functools import partial
from typing import TYPE_CHECKING, Any

import click

from edgemeter.cli import options, parsing
from edgemeter.cli.output import Output
from edgemeter.cli.progress import progress

if TYPE_CHECKING:
    from collections.abc import Callable

    from edgemeter.records.results.preparation import Preparation

model = click.argument("model")
output = click.option("-o", "output", required=True, metavar="FILE", help="The result.")
checkpoint = click.option(
    "--checkpoint", metavar="PREFIX", help="TensorFlow's variables, if they are not beside the model."
)
nodes = click.option(
    "--output", "outputs", multiple=True, metavar="NODE", help="A TensorFlow output.  [default: found]"
)
values = click.option(
    "--input", "inputs", multiple=True, metavar="NAME=FILE.npy|VALUE", callback=parsing.to_named, help="Feed this."
)
random_weights = click.option("--random-weights", is_flag=True, help="For a named model: download no weights.")
checking = options.together(
    click.option("--data", metavar="DIR", help="Samples to run on: .npy or .npz files, images, or lines of text."),
    click.option("--pixels", metavar="LOW,HIGH|MEAN/STD|imagenet", help="How images are scaled.  [default: -1,1]"),
    values,
    click.option("--tolerance", type=float, metavar="X", help="Write nothing if an output differs by more."),
    options.as_json,
)
choosing = options.together(checkpoint, nodes, options.reading, checking)
choosing_in_graph = options.together(checkpoint, nodes, options.input_shapes, options.signature, checking)  # no --dim


def show(name: str, as_json: bool, work: "Callable[[], Preparation]") -> int:
    from edgemeter.records.results.preparation import NoGain
    from edgemeter.reports.preparations import preparation, trade_off_lines

    out = Output(as_json)
    with out.guarding(name):
        try:
            found = work()
        except NoGain as error:
            out.error(name, error, partial(trade_off_lines, error.trade_offs), trade_offs=error.trade_offs)
            return out.status
        out.result(found.to_dict(), partial(preparation, found))
        out.warn(name, found.warnings)
    return out.status


@click.command(
    epilog=options.example("freeze saved_model/ -o frozen.pb", "freeze graph.pbtxt --checkpoint train/ -o frozen.pb")
)
@model
@output
@click.option(
    "--set", "constants", multiple=True, metavar="INPUT=VALUE", callback=parsing.to_named, help="Fix an input."
)
@click.option("--meta-graph", metavar="FILE", help="Also write a MetaGraph, with the initializer collection.")
@choosing
def freeze(model: str, output: str, as_json: bool, **settings: Any) -> int:
    """Write a TensorFlow model as one graph that needs no checkpoint, vocabulary file or initializer."""
    from edgemeter.api import preparing

    return show(model, as_json, partial(preparing.freeze, model, output, **settings))


@click.command(epilog=options.example("convert frozen.pb -o model.tflite", "convert timm:resnet18 -o model.onnx"))
@model
@output
@random_weights
@choosing
def convert(model: str, output: str, as_json: bool, **settings: Any) -> int:
    """Convert a TensorFlow, Keras or PyTorch model to TFLite or ONNX.

    A name that ends in .json gives nn-Meter's IR, from any model.
    """
    from edgemeter.api import preparing

    return show(model, as_json, partial(preparing.convert, model, output, **settings))


@click.command(epilog=options.example("quantize model.tflite --to int8 --data images/ -o int8.tflite"))
@model
@output
@click.option(
    "--to",
    type=click.Choice(["int8", "int16", "dynamic", "weights", "fp16", "int4"], case_sensitive=False),
    required=True,
)
@click.option("--min-agreement", type=float, metavar="0.98", help="Find the fastest form that agrees this well.")
@click.option("--labels", metavar="FILE", help="The class of each sample, for accuracy.")
@click.option("--plot", metavar="FILE.html", help="Also write the trade-off as a page.")
@options.on_one_device
@click.option("--predictor", metavar="NAME|FILE", help="Predict the times, and measure nothing.")
@click.option(
    "--task",
    type=click.Choice(["classifier", "detector", "embedding"]),
    help="What agreeing means.  [default: guessed]",
)
@click.option(
    "--calibration",
    type=click.Choice(["minmax", "error", "percentile", "average", "entropy"]),
    help="How activations' ranges are found.  [default: by the error on your samples]",
)
@click.option("--weight-bits", type=int, metavar="7|8", help="In ONNX. 7 suits x86 CPUs without VNNI.  [default: 8]")
@random_weights
@click.option("--skip", multiple=True, metavar="OP", help="Leave in float: a name, a scope, a glob or a type.")
@click.option(
    "--step", "steps", multiple=True, metavar="OP=STEP", help="Give these ops int16, dynamic, weights or float."
)
@click.option("--no-repair", is_flag=True, help="Equalize no channels, and correct no biases.")
@choosing
@options.running
@click.option("--duration", metavar="TIME", help="How long to time the model, before and after.  [default: 1s]")
def quantize(model: str, output: str, as_json: bool, steps: tuple[str, ...], no_repair: bool, **settings: Any) -> int:
    """Quantize a model, and report its size, error and latency before and after. It may well get slower."""
    from edgemeter.api import preparing

    settings["steps"] = dict(each.rpartition("=")[::2] for each in steps)

    def work() -> "Preparation":
        with progress("quantizing") as report:
            return preparing.quantize(
                model, output, on_progress=report, repair=not no_repair, **options.given(settings)
            )

    return show(model, as_json, work)


@click.command(
    epilog=options.example(
        "weights model.tflite -o weights",
        "weights mobilenet_v2.tgz --for compute-library --to qasymm8 --data images/ -o data",
    )
)
@model
@click.option("-o", "output", required=True, metavar="DIR", help="A new or empty folder.")
@click.option("--for", "target", type=click.Choice(["compute-library"]), help="With its examples' names and layouts.")
@click.option("--to", type=click.Choice(["qasymm8"], case_sensitive=False), help="Per-tensor uint8, for that library.")
@choosing
def weights(model: str, output: str, as_json: bool, **settings: Any) -> int:
    """Export each weight tensor as a NumPy file. A manifest has their shapes, layouts, scales and zero points."""
    from edgemeter.api import preparing

    return show(model, as_json, partial(preparing.weights, model, output, **settings))

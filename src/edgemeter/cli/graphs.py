"""`graph` and its commands."""

from functools import partial
from typing import Any

import click

from edgemeter.cli import options
from edgemeter.cli.group import Group
from edgemeter.cli.output import Output
from edgemeter.cli.preparing import checking, checkpoint, choosing_in_graph, model, nodes, output, show, values
from edgemeter.records.errors import printable

_STEPS = {
    "replace": ("NODE=OP[,KEY=VALUE...]", "Give a node another op, such as Placeholder."),
    "collapse": ("SCOPE=OP[,KEY=VALUE...]", "Put one plugin node in place of a scope. The key `name` names it."),
    "rewire": ("OLD=NEW", "What read one tensor reads another."),
    "bypass": ("NODE", "Remove a node, and hand its first input on."),
    "remove": ("NAME", "Remove a node or a scope."),
}


@click.group(cls=Group, epilog=options.example("graph list frozen.pb"))
def graph() -> None:
    """Look into TensorFlow graphs, and rewrite them."""


@graph.command("list", epilog=options.example("graph list frozen.pb", "graph list model.tgz:frozen.pb --json"))
@options.models
@options.input_shapes
@options.signature
@options.as_json
def list_nodes(models: tuple[str, ...], as_json: bool, **settings: Any) -> int:
    """List a graph's nodes, inputs and outputs."""
    from edgemeter.prepare.tf import viewing as graphs
    from edgemeter.reports.preparations import listing

    out = Output(as_json)
    for name in models:
        with out.guarding(name):
            found = graphs.list_nodes(name, **settings)
            out.result(found.to_dict(), partial(listing, found))
            out.warn(name, found.warnings)
    return out.status


@graph.command(
    epilog=options.example(
        "graph run frozen.pb --input image=cat.npy", "graph run words.pb --input word=a --input word=b"
    )
)
@model
@values
@nodes
@checkpoint
@options.input_shapes
@options.signature
@click.option("-o", "output", metavar="FILE.npz", help="Save the outputs.")
@options.as_json
def run(model: str, inputs: dict[str, Any], output: str | None, as_json: bool, **settings: Any) -> int:
    """Run a graph on .npy files, strings or numbers. `@FILE` feeds a file's bytes."""
    from edgemeter.prepare.tf import viewing as graphs
    from edgemeter.reports.preparations import arrays, dtype_name, readable

    out = Output(as_json)
    with out.guarding(model), graphs.load(model, inputs=list(inputs), **settings) as function:
        results = function.run(inputs, output)
        described = [
            {"name": name, "shape": array.shape, "dtype": dtype_name(array), "values": readable(array).tolist()}
            for name, array in (results.items() if as_json else ())
        ]
        out.result({"model": model, "outputs": described, "warnings": function.warnings}, partial(arrays, results))
        out.warn(model, function.warnings)
    return out.status


@graph.command(epilog=options.example("graph diff before.pb after.pbtxt"))
@click.argument("a")
@click.argument("b")
@click.option("--nan-equal", is_flag=True, help="Take NaN as equal to NaN.")
@options.as_json
def diff(a: str, b: str, nan_equal: bool, as_json: bool) -> int:
    """Show what differs between two graphs. Exits with 0 for nothing, 1 for something, and 2 for trouble."""
    from edgemeter.prepare.tf import viewing as graphs

    out = Output(as_json)
    with out.guarding(a):
        found = graphs.diff(a, b, nan_equal=nan_equal)
        out.result({"a": a, "b": b, "equal": not found, "differences": found}, lambda: list(map(printable, found)))
        return int(bool(found))
    return 2


@graph.command(epilog=options.example("graph merge part0.pbtxt part1.pbtxt -o whole.pb"))
@click.argument("parts", nargs=-1, required=True, metavar="PART...")
@output
@click.option("--keep-devices", is_flag=True, help="Leave each node on its partition's device.")
@options.input_shapes
@checking
def merge(parts: tuple[str, ...], output: str, as_json: bool, **settings: Any) -> int:
    """Join the partitions of a graph over their sends and receives."""
    from edgemeter.prepare.tf import surgery

    return show(parts[0], as_json, partial(surgery.merge, parts, output, **settings))


@graph.command(epilog=options.example("graph obfuscate frozen.pb -o shipped.pb --mapping names.txt --keep input:x"))
@model
@output
@click.option("--mapping", required=True, metavar="FILE", help="Write each old:new here.")
@click.option("--keep", multiple=True, metavar="NAME|OLD:NEW", help="Keep this name too, or give it another.")
@choosing_in_graph
def obfuscate(model: str, output: str, as_json: bool, **settings: Any) -> int:
    """Rename all but a graph's inputs and outputs."""
    from edgemeter.prepare.tf import surgery

    return show(model, as_json, partial(surgery.obfuscate, model, output, **settings))


@graph.command(
    epilog=options.example(
        "graph rewrite frozen.pb --replace decode=Placeholder --output logits -o cut.pb",
        "graph rewrite ssd.pb --collapse Postprocessor=NMS_TRT,topK=100 -o plugin.pb",
        "graph rewrite ssd.pb --preprocessor config.py -o plugin.pb",
    )
)
@model
@output
@options.together(
    *(click.option(f"--{kind}", multiple=True, metavar=form, help=text) for kind, (form, text) in _STEPS.items())
)
@click.option("-p", "--preprocessor", "preprocess", metavar="FILE.py", help="Run this file's preprocess(graph).")
@click.option("--text", metavar="FILE", help="Also write the result as text.")
@click.option("--tensorboard", metavar="DIR", help="Also write it for TensorBoard.")
@choosing_in_graph
def rewrite(model: str, output: str, as_json: bool, **settings: Any) -> int:
    """Edit a graph. The steps are taken in the order of this list, and --output then prunes."""
    from edgemeter.prepare.tf import surgery

    steps = [(kind, text) for kind in _STEPS for text in settings.pop(kind)]
    return show(model, as_json, partial(surgery.rewrite, model, output, steps=steps, **settings))


@graph.command(epilog=options.example("graph quantize frozen.pb --skip logits -o small.pb"))
@model
@output
@click.option("--skip", multiple=True, metavar="NAME", help="Leave as it is: a constant, a scope or a glob.")
@choosing_in_graph
def quantize(model: str, output: str, as_json: bool, **settings: Any) -> int:
    """Store a graph's large constants as codes, in a QuantizedGraph."""
    from edgemeter.prepare.tf import surgery

    return show(model, as_json, partial(surgery.quantize, model, output, **settings))


@graph.command(epilog=options.example("graph dequantize small.pb -o frozen.pb"))
@model
@output
@nodes
@options.input_shapes
@checking
def dequantize(model: str, output: str, as_json: bool, **settings: Any) -> int:
    """Make a QuantizedGraph a GraphDef again."""
    from edgemeter.prepare.tf import surgery

    return show(model, as_json, partial(surgery.dequantize, model, output, **settings))


@graph.command("fake-quantize", epilog=options.example("graph fake-quantize frozen.pb --bits 8 -o rounded.pb"))
@model
@output
@click.option("--bits", type=int, default=8, show_default=True)
@choosing_in_graph
def fake_quantize(model: str, output: str, as_json: bool, **settings: Any) -> int:
    """Apply TensorFlow's quantize-training rewrite."""
    from edgemeter.prepare.tf import surgery

    return show(model, as_json, partial(surgery.fake_quantize, model, output, **settings))

"""nn-Meter's commands and flags. `docs/nn-meter.md` maps the two tools."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from edgemeter.cli import options
from edgemeter.cli.output import Output
from edgemeter.records.errors import EdgemeterError, UsageError, printable

if TYPE_CHECKING:
    from edgemeter.graph.model import Graph

_SUFFIXES = {"tensorflow": ".pb", "onnx": ".onnx", "nn_meter_ir": ".json"}

# What takes the place of each of its builder's commands and lists.
_REPLACED = {
    "create": "No workspace is needed. Run `edgemeter build --budget 10m -o NAME.predictor`",
    "connect": "Run `edgemeter devices DEVICE`",
    "register": "Run `edgemeter build` or `edgemeter fit TABLE -o FILE`, then give the file to --predictor",
    "unregister": "Delete the file that `edgemeter predictors --json` names",
    "--list-backends": "`edgemeter build --help` lists the runtimes",
    "--list-kernels": "`edgemeter build` chooses its own kernels, and `edgemeter predict MODEL` shows a model's",
    "--list-operators": "`edgemeter build` probes every op, and `edgemeter inspect MODEL` shows a model's",
    "--list-testcases": "`edgemeter build` finds the fusion rules by itself",
}


def say_as_nn_meter(text: str) -> list[str]:
    return [printable(f"(nn-Meter) {text}")]


def _refuse(name: str) -> None:
    raise UsageError(name, "this belongs to nn-Meter's builder", _REPLACED[name])


def _builder_command(name: str) -> click.Command:
    return click.Command(
        name,
        callback=lambda arguments: _refuse(name),
        params=[click.Argument(["arguments"], nargs=-1)],
        context_settings={"ignore_unknown_options": True},
        add_help_option=False,
        hidden=True,
    )


BUILDER_COMMANDS = [_builder_command(name) for name in _REPLACED if not name.startswith("-")]


def _list_predictors() -> None:
    from edgemeter.predictor.catalogue import stored_paths

    lines = ["Supported latency predictors:", *(f"[Predictor] {path.stem}: version=1.0" for path in stored_paths())]
    click.echo("\n".join(say_as_nn_meter(line)[0] for line in lines))


def _flag(name: str, action: Callable[[], None], **more: Any) -> Callable[[Any], Any]:
    def act(context: click.Context, _: click.Parameter, given: bool) -> None:
        if given:
            action()
            context.exit()

    return click.option(name, is_flag=True, expose_value=False, callback=act, **more)


global_flags = options.together(
    _flag("--list-predictors", _list_predictors, help="List the predictors, as nn-Meter does."),
    *(_flag(name, partial(_refuse, name), hidden=True) for name in _REPLACED if name.startswith("-")),
    click.option("-v", "--verbose", is_flag=True, expose_value=False, hidden=True),
)


def _only_version(context: click.Context, _: click.Parameter, version: float | None) -> None:
    if version not in (None, 1.0):
        raise click.BadParameter(f"every predictor has the version 1.0, and none has {version}")


predict_flags = options.together(
    click.option("--tensorflow", metavar="PATH", help="As in nn-Meter: a .pb file, or a folder of them."),
    click.option("--onnx", metavar="PATH", help="As in nn-Meter: an .onnx file, or a folder of them."),
    click.option("--nn-meter-ir", metavar="PATH", help="As in nn-Meter: a .json file, or a folder of them."),
    click.option("--torchvision", metavar="NAME...", help="As in nn-Meter: torchvision's classifiers."),
    click.option("--predictor-version", type=float, expose_value=False, callback=_only_version, hidden=True),
)


def named_models(
    flags: dict[str, str], more: tuple[str, ...], shapes: Any, signature: str | None
) -> Iterator["Graph | EdgemeterError"]:
    """The models that one of nn-Meter's flags names, followed by `more` of the same kind."""
    from edgemeter.jobs.models import torchvision_model
    from edgemeter.measuring.references import graphs_in

    if len(flags) > 1:
        raise click.UsageError("Give only one of --tensorflow, --onnx, --nn-meter-ir and --torchvision")
    ((flag, first),) = flags.items()
    for name in (first, *more):
        try:
            if flag == "torchvision":
                if getattr(shapes, "dims", None):
                    raise click.UsageError("a torchvision model has no named dimensions; use --input-shape")
                yield torchvision_model(name, *list(shapes.values())[:1])
                continue
            paths = _files(name, _SUFFIXES[flag])
            for path in paths:
                yield from (
                    graph for _, graph in graphs_in(path, options.shared_by((*paths, *more), shapes), signature)
                )
        except EdgemeterError as error:
            yield error


def _files(path: str, suffix: str) -> list[str]:
    """A folder is read one level deep, unless it is a SavedModel."""
    names = sorted(os.listdir(path)) if os.path.isdir(path) else None
    if names is None or {"saved_model.pb", "saved_model.pbtxt"}.intersection(names):
        return [path]
    if found := [os.path.join(path, n) for n in names if n.lower().endswith(suffix) and not n.startswith(".")]:
        return found
    raise EdgemeterError(path, f"the folder holds no {suffix} file", "Check the path")


@click.command("get_ir", epilog=options.example("get_ir --onnx model.onnx", "get_ir model.tflite -o model.json"))
@click.argument("model", required=False)
@click.option("--tensorflow", metavar="FILE", help="The same as MODEL.")
@click.option("--onnx", metavar="FILE", help="The same as MODEL.")
@options.reading
@click.option("-o", "--output", metavar="FILE", help="[default: X_pb_ir.json or X_onnx_ir.json, beside the model]")
@options.as_json
def get_ir(
    input_shapes: Any,
    signature: str | None,
    output: str | None,
    as_json: bool,
    **named: str | None,
) -> int:
    """Write a model of any format as nn-Meter's IR."""
    from edgemeter.formats.nn_meter.exporting import save_ir
    from edgemeter.runtimes.loading import load_graph

    models = list(options.given(named).values())
    if len(models) != 1:
        raise click.UsageError("Name one model")
    stem, suffix = os.path.splitext(os.path.abspath(models[0]) if os.path.isdir(models[0]) else models[0])
    output = output or f"{stem}_{suffix[1:].lower() or 'pb'}_ir"
    output += "" if output.lower().endswith(".json") else ".json"
    out = Output(as_json)
    with out.guarding(models[0]):
        graph = load_graph(models[0], input_shapes, signature)
        warnings = [*graph.notes, *save_ir(graph, output)]
        saved = f"The nn-meter ir graph has been saved. Saved path: {os.path.abspath(output)}"
        out.result({"model": models[0], "output": output, "warnings": warnings}, lambda: say_as_nn_meter(saved))
        out.warn(models[0], warnings)
    return out.status

"""`predict` and `predictors`."""

from functools import partial
from typing import TYPE_CHECKING

import click

from edgemeter.cli import options
from edgemeter.cli.output import Output, say
from edgemeter.cli.training import build_with_progress, summary
from edgemeter.reports import terminal

if TYPE_CHECKING:
    from edgemeter.predictor.prediction import Prediction


@click.command(
    epilog=options.example(
        "predict model.tflite", "predict *.tflite --predictor pi.predictor --predictor laptop.predictor"
    )
)
@options.models
@click.option(
    "--predictor",
    "names",
    multiple=True,
    metavar="NAME|FILE",
    help="Repeat it to compare.  [default: this machine's]",
)
@options.reading
@options.op_costs
@options.top
@options.max_ms
@options.as_json
def predict(
    models: tuple[str, ...],
    names: tuple[str, ...],
    input_shapes: dict[str, tuple[int, ...]],
    signature: str | None,
    op_costs: dict[str, float],
    top: int,
    max_ms: float | None,
    as_json: bool,
) -> int:
    """Predict the latency of models, without timing them."""
    from edgemeter.api.predicting import local_predictor
    from edgemeter.predictor.predictor import Predictor
    from edgemeter.runtimes.loading import load_graph

    out, named = Output(as_json), [Predictor.load(name) for name in names]
    local: dict[str, Predictor] = {}
    grid: list[tuple[str, list[Prediction | None]]] = []
    for model in models:
        with out.guarding(model):
            graph = load_graph(model, options.shared_by(models, input_shapes), signature)
            if not named and graph.format not in local:
                local[graph.format] = local_predictor(graph, partial(say, "note"), build_with_progress)
            row: list[Prediction | None] = []
            for predictor in named or [local[graph.format]]:
                row.append(None)
                with out.guarding(model, predictor=predictor.name):
                    row[-1] = found = predictor.predict(graph, op_costs=op_costs)
                    out.result(found.to_dict(), partial(terminal.prediction, found, top) if len(named) < 2 else list)
                    out.warn(model if len(named) < 2 else f"{model} on {predictor.name}", found.warnings)
                    _gate(out, found, max_ms)
            grid += [(model, row)] * (len(named) > 1 and not as_json)
    if grid:
        out.result({}, partial(terminal.side_by_side, named, grid))
    return out.status


def _gate(out: Output, found: "Prediction", max_ms: float | None) -> None:
    if max_ms is None:
        return
    subject = f"{found.model} on {found.predictor}"
    if found.latency_ms > max_ms:
        out.miss_budget(f"{subject}: {terminal.ms(found.latency_ms)} is over {max_ms:g} ms")
    elif found.lower_bound:
        out.miss_budget(f"{subject}: {max_ms:g} ms is unproven while {', '.join(found.unsupported)} has no cost")
    elif found.high_ms > max_ms:
        out.warn(subject, [f"the budget of {max_ms:g} ms lies inside the interval; measure to be sure"])


@click.command(epilog=options.example("predictors"))
@options.as_json
def predictors(as_json: bool) -> int:
    """List the stored predictors."""
    from edgemeter.predictor.predictor import Predictor
    from edgemeter.predictor.stored import store_folder, stored_paths

    out, paths = Output(as_json), stored_paths()
    for path in paths:
        with out.guarding(str(path)):
            found = Predictor.load(path)
            out.result(
                {"name": found.name, "path": str(path), **summary(found)},
                partial(terminal.predictor_summary, found),
            )
    if not paths:
        say("note", f"no predictors are stored in {store_folder()}; `edgemeter build` makes one")
    return out.status

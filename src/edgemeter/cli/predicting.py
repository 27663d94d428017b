"""`predict` and `predictors`."""

import os
from collections.abc import Iterable, Iterator
from copy import copy
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from edgemeter.cli import nn_meter, options, parsing
from edgemeter.cli.output import Output, say
from edgemeter.cli.training import build_with_progress, summary, summary_lines
from edgemeter.records.errors import EdgemeterError
from edgemeter.records.results.shown import Results
from edgemeter.reports import terminal

if TYPE_CHECKING:
    from edgemeter.predicting.options import PredictOptions
    from edgemeter.predicting.predictor import Predictor
    from edgemeter.predictor.prediction import Prediction

_MAX_RANKED, _MAX_COLUMNS, _MAX_DESCRIBED = 100, 5, 3


@click.command(
    epilog=options.example(
        "predict model.onnx --on pi5,galaxy-s25 --min-fps 30",
        "predict model.tflite",
        "predict model.onnx --predictor 'pi5-*' --predictor galaxy-s25-qnn-npu --max-ms 30",
        "predict detector.onnx classifier.onnx --pipeline --calls 1,2 --on pi5 --max-ms 200",
        "predict hf:openai/whisper-tiny --audio-seconds 30 --on pi5",
        "predict bert.onnx --dim sequence=32,64,128",
        "predict *.tflite --predictor pi.predictor --predictor laptop.predictor",
    )
)
@click.argument("models", nargs=-1, metavar="MODEL...")
@click.option("--on", multiple=True, metavar="DEVICE,...", help="Devices, by name or by words such as 'android'.")
@click.option(
    "--predictor",
    "names",
    multiple=True,
    metavar="NAME|FILE",
    help="Repeat it, or give a pattern such as 'pi5-*', to compare.  [default: this machine's]",
)
@options.sweeping
@options.op_costs
@click.option(
    "--precision",
    type=click.Choice(("fp32", "fp16", "int8", "dynamic", "int4")),
    help="Predict a float model as if it were quantized.",
)
@click.option(
    "--resize", metavar="224[x224]", callback=parsing.to_lengths, help="Predict it for an input of this size."
)
@options.thread_counts("Which of the predictor's thread counts.  [default: its fewest]")
@options.top
@options.max_ms
@options.min_fps
@options.max_mb
@options.max_mj
@options.tokens
@options.pipeline
@options.audio
@options.inputs
@click.option("--images", type=int, metavar="N", help="That a vision-language model reads.  [default: 1]")
@click.option("--weights", metavar="TYPE", help="Predict a language model with weights of this type, such as Q4_K_M.")
@click.option(
    "--workers", type=click.IntRange(1, 1024), metavar="N", help="Processes.  [default: all cores, for a long input]"
)
@options.ray
@nn_meter.predict_flags
@options.as_json
def predict(
    models: tuple[str, ...],
    on: tuple[str, ...],
    names: tuple[str, ...],
    input_shapes: dict[str, tuple[int, ...]],
    dims: dict[str, tuple[int, ...]],
    threads: tuple[int, ...] | None,
    top: int,
    workers: int | None,
    ray: str | None,
    as_json: bool,
    **flags: Any,
) -> int:
    """Predict the latency of models, without timing them. A JSON Lines file is many models."""
    from edgemeter.formats.sweeps import points
    from edgemeter.jobs.predicting import answers
    from edgemeter.predicting.answers import swept
    from edgemeter.predicting.options import PredictArguments, options_from
    from edgemeter.predicting.predictor import Predictor, on_threads
    from edgemeter.predictor.catalogue import expand, is_pattern
    from edgemeter.predictor.engine import OtherKind

    arguments = {name: flags.pop(name) for name in PredictArguments.__annotations__ if name in flags}
    given: Iterable[Any] = models
    of_steps = {name: flags.pop(name) for name in ("pipeline", "calls", "units")}
    steps = None
    if any(of_steps.values()):
        from edgemeter.cli.pipelines import steps_in

        sizes = {"input_shapes": input_shapes, "dims": dims, "inputs": arguments["inputs"], "threads": threads}
        steps = steps_in(models, of_steps | sizes)
    every = points(options.shared_by(models, input_shapes), dims)
    if flags := options.given(flags):
        given = nn_meter.named_models(flags, models, every[0], arguments["signature"])
    elif not models:
        raise click.UsageError("Missing argument 'MODEL...'")
    predict_options = options_from(input_shapes=every[0], **arguments)
    if on:
        from edgemeter.jobs.by_device import check_alone

        check_alone(predictor=names, threads=threads, ray=ray)
    if steps:
        from edgemeter.cli.pipelines import predict_steps

        return predict_steps(steps, on, names, threads[0] if threads else None, predict_options, top, Output(as_json))
    if on:
        from edgemeter.cli.by_device import predict_on

        return predict_on(on, given, every, predict_options, Output(as_json))
    max_ms = predict_options.budget.max_ms
    if len(every) > 1:
        if ray:
            raise click.UsageError("A sweep of --dim runs here, so leave out --ray")
        given, workers = swept(given, every, predict_options), 1
        predict_options = predict_options._replace(shapes={})
    out, named = Output(as_json, spaced=not flags), list(map(Predictor.load, expand(names)))
    is_sweep = len(threads or ()) > 1 or len(every) > 1
    side_by_side = len(named) > 1 and not flags and not is_sweep
    if len(named) > 1 or is_sweep:
        click.get_current_context().with_resource(out.grouping())
    for predictor in named:
        out.warn(predictor.name, predictor.notes)
    named = [on_threads(predictor, count) for predictor in named for count in threads or (None,)]
    grid: list[tuple[str, list[Prediction | None]]] = []
    ranked: list[Prediction] = []
    for predictors, share in (
        [(named, given)]
        if named
        else _for_this_machine(given, predict_options, threads or (1,), out, whole=ray is not None)
    ):
        for model, outcomes in answers(share, predictors, predict_options, workers, ray):
            if isinstance(outcomes, EdgemeterError):
                out.error(model, outcomes)
                continue
            has_answer = not all(isinstance(outcome, EdgemeterError) for outcome in outcomes)
            for predictor, found in zip(predictors, outcomes, strict=True):
                if isinstance(found, OtherKind) and has_answer and any(map(is_pattern, names)):
                    continue
                if isinstance(found, EdgemeterError):
                    out.error(model, found, predictor=predictor.name)
                    continue
                lines = partial(_result_line, found) if flags else partial(terminal.result, found, top)
                out.result(found, list if side_by_side or (is_sweep and not flags) else lines)
                subject = model if not side_by_side and len(names) < 2 else f"{model} on {predictor.name}"
                out.warn(subject, found.warnings[(len(predictor.notes) if named else 0) :])
                out.gate(f"{model} on {predictor.name}", found.verdict, found.verdict_reason)
                ranked += [found] if len(ranked) <= _MAX_RANKED or (is_sweep and not as_json) else []
            if side_by_side and not as_json:
                grid.append((model, [None if isinstance(outcome, EdgemeterError) else outcome for outcome in outcomes]))
    if is_sweep and ranked and not as_json and not flags:
        out.result({}, partial(terminal.result, Results(ranked)))
    elif len(named) > _MAX_COLUMNS or (len(grid) == 1 and any(map(is_pattern, names))):
        for results in filter(None, (list(filter(None, each)) for _, each in grid)):
            out.result({}, partial(terminal.ranking, results, max_ms, by_predictor=True))
    elif grid:
        out.result({}, partial(terminal.side_by_side, [(each.name, each.setup) for each in named], grid))
    elif 1 < len(ranked) <= _MAX_RANKED and not as_json and not flags and not is_sweep:
        out.result({}, partial(terminal.ranking, ranked, max_ms))
    return out.status


def _for_this_machine(
    models: Iterable[Any], predict_options: "PredictOptions", threads: tuple[int, ...], out: Output, *, whole: bool
) -> Iterator[tuple[list["Predictor"], list[Any]]]:
    """Each model, with the local predictor for its format. With `whole`, files are left unread."""
    from edgemeter.formats.nn_meter.json_lines import holds_many
    from edgemeter.jobs.predicting import local_predictor, local_runtime
    from edgemeter.predicting.answers import load_for

    local: dict[str, list[Predictor]] = {}
    for model in models:
        with out.guarding(model.subject if isinstance(model, EdgemeterError) else getattr(model, "name", model)):
            if isinstance(model, EdgemeterError):
                raise model
            graph = None if whole or holds_many(model) else load_for(model, predict_options)
            if (runtime := local_runtime(graph).name) not in local:
                local[runtime] = [
                    local_predictor(graph, partial(say, "note"), build_with_progress, each) for each in threads
                ]
            yield local[runtime], [graph or model]


lat_pred = copy(predict)
lat_pred.name, lat_pred.hidden = "lat_pred", True


def _result_line(found: "Prediction") -> list[str]:
    name = os.path.basename(found.model.rstrip("/"))
    return nn_meter.say_as_nn_meter(f"[RESULT] predict latency for {name}: {found.latency_ms} ms")


@click.command(epilog=options.example("predictors pi 5", "predictors galaxy npu"))
@click.argument("words", nargs=-1, metavar="[WORD]...")
@options.as_json
def predictors(words: tuple[str, ...], as_json: bool) -> int:
    """List the stored predictors and those in the package, or those of them that match every word."""
    from edgemeter.predicting.predictor import Predictor, stored_of
    from edgemeter.predictor.catalogue import matches, nothing_matches, stored_paths

    out, found = Output(as_json), {}
    for path in stored_paths():
        with out.guarding(str(path)):
            if matches(words, (each := Predictor.load(path)).name, each.setup):
                found[path] = each
    if not found:
        raise nothing_matches(words)
    if len(found) > _MAX_DESCRIBED and not as_json:
        out.result({}, partial(terminal.predictor_list, [(each.name, stored_of(each)) for each in found.values()]))
        return out.status
    for path, each in found.items():
        out.result({"name": each.name, "path": str(path), **summary(each)}, partial(summary_lines, each))
    return out.status

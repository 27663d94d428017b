"""`--pipeline`: its steps, from the options that name one."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from edgemeter.cli.output import Output
from edgemeter.records.pipeline import Step, check_no_calls, check_unswept, steps_of, take_own

if TYPE_CHECKING:
    from edgemeter.predicting.options import PredictOptions


def steps_in(models: Sequence[str], settings: dict[str, Any]) -> list[Step] | None:
    """Takes out of `settings` all that is of the pipeline or of one step. None if there is no pipeline."""
    is_pipeline, calls, units = (settings.pop(name) for name in ("pipeline", "calls", "units"))
    if not is_pipeline:
        check_no_calls(calls)
        if units:
            raise click.UsageError("--unit is for the steps of a pipeline, so give --pipeline too")
        return None
    shapes = settings.get("input_shapes") or {}
    dims = settings.get("dims") or getattr(shapes, "dims", {})
    check_unswept(any(isinstance(x, tuple) and len(x) > 1 for x in (*dims.values(), settings.get("threads"))))
    given = {"--dim": dims, "--input-shape": shapes, "--input": settings.get("inputs") or {}, "--unit": units}
    own = [take_own(flag, values, len(models)) for flag, values in given.items()]
    steps = [
        Step(model, 1, {name: _one(size) for name, size in dims.items()}, shapes, inputs, unit.get(""))
        for model, dims, shapes, inputs, unit in zip(models, *own, strict=True)
    ]
    return steps_of(steps, calls)


def _one(size: int | tuple[int, ...]) -> int:
    return size[0] if isinstance(size, tuple) else size


def predict_steps(
    steps: Sequence[Step],
    on: Sequence[str],
    names: Sequence[str],
    threads: int | None,
    options: "PredictOptions",
    top: int,
    out: Output,
) -> int:
    from edgemeter.cli.by_device import show_devices
    from edgemeter.jobs.pipelines import pipeline_on, predict_pipeline
    from edgemeter.predicting.by_device import devices_named
    from edgemeter.predicting.pipelines import stages_of
    from edgemeter.predicting.predictor import Predictor
    from edgemeter.predictor.catalogue import expand
    from edgemeter.reports import terminal

    devices, predictors = devices_named(on) if on else [], list(map(Predictor.load, expand(names)))
    stages = stages_of(steps, options)
    name = " + ".join(stage.name for stage in stages)
    click.get_current_context().with_resource(out.grouping())
    if devices:
        show_devices(name, pipeline_on(stages, devices, options), out)
        return out.status
    results = []
    for predictor in predictors or (None,):
        with out.guarding(name):
            results.append(found := predict_pipeline(stages, predictor, options, threads))
            out.result(found, list if len(predictors) > 1 else partial(terminal.result, found, top))
            out.warn(f"{name} on {found.predictor}", found.warnings)
            out.gate(f"{name} on {found.predictor}", found.verdict, found.verdict_reason)
    if len(predictors) > 1 and results and not out.as_json:
        out.result({}, partial(terminal.ranking, results, options.budget.max_ms, by_predictor=True))
    return out.status

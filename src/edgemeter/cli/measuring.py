"""`measure`."""

from functools import partial
from typing import Any

import click

from edgemeter.cli import options
from edgemeter.cli.output import Output
from edgemeter.cli.pipelines import steps_in
from edgemeter.cli.progress import progress
from edgemeter.records.errors import EdgemeterError
from edgemeter.reports import terminal


@click.command(
    epilog=options.example("measure model.tflite --profile", "measure bert.onnx --dim sequence=32,128 --threads 1,2")
)
@options.models
@options.running_on_many
@options.sweeping
@options.timing
@click.option("--seed", type=click.IntRange(0), help="The seed of the generated inputs.  [default: 0]")
@click.option("--pace-ms", type=float, help="Sleep this long before each run.")
@click.option("--profile", is_flag=True, help="Also time each op, in a separate pass.")
@click.option("--tune-trials", type=click.IntRange(0), metavar="N", help="Tune TVM, up to N trials in all.")
@options.top
@options.max_ms
@options.min_fps
@options.percentile
@options.max_mb
@options.tokens
@options.pipeline
@options.audio
@click.option("--sustain", metavar="TIME", help="Then keep it running this long, as for 10m, with no cooling.")
@click.option("-o", "--output", metavar="FILE", help="Save the measurements, with their samples.")
@options.as_json
def measure(
    models: tuple[str, ...],
    top: int,
    output: str | None,
    as_json: bool,
    **settings: Any,
) -> int:
    """Time models on a real runtime. By default that is the runtime of each model's format."""
    from edgemeter.api.measuring import measure_many
    from edgemeter.records.results.measurement import Interrupted, Measurement, Unsaved

    steps = steps_in(models, settings)
    settings["input_shapes"] = options.shared_by(models, settings["input_shapes"])
    out = Output(as_json)
    is_sweep = any(len(each or ()) > 1 for each in (settings["threads"], *settings["dims"].values()))

    def show(found: Measurement) -> None:
        out.result(found.to_dict(), list if is_sweep else partial(terminal.result, found, top))
        out.warn(found.model, found.warnings)

    if steps:
        from edgemeter.measuring.pipelines import measure_steps

        if settings.pop("ray") or len(settings["device"]) > 1:
            raise click.UsageError("A pipeline runs on one device, so give one --device and no --ray")
        settings["device"] = next(iter(settings["device"]), None)
        with progress("measuring") as report:
            whole = measure_steps(steps, output, report, **settings)
        show(whole)
        out.gate(whole.model, whole.verdict, whole.verdict_reason)
        return out.status
    try:
        with progress("measuring") as report:
            results = measure_many(models, output=output, on_progress=report, **settings)
    except (Interrupted, Unsaved) as stop:
        for found in stop.measurements:
            show(found)
        raise
    for position, result in enumerate(results):
        model = models[position * len(models) // len(results)]
        if isinstance(result, EdgemeterError):
            out.error(model, result)
            continue
        show(result)
        out.gate(model, result.verdict, result.verdict_reason)
    if is_sweep and not as_json:
        out.result({}, partial(terminal.result, results))
    return out.status

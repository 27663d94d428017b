"""`build` and `evaluate`."""

from functools import partial
from typing import TYPE_CHECKING, Any

import click

from edgemeter.cli import options
from edgemeter.cli.output import Output, say
from edgemeter.cli.progress import progress
from edgemeter.reports import terminal

if TYPE_CHECKING:
    from edgemeter.predicting.predictor import Predictor
    from edgemeter.training.building import Progress


def build_with_progress(**settings: Any) -> "Predictor":
    from edgemeter.api.training import build

    with progress() as show:

        def report(state: "Progress") -> None:
            minutes, seconds = divmod(round(max(state.budget_s - state.elapsed_s, 0)), 60)
            show(
                state.elapsed_s / state.budget_s,
                state.stage,
                (f"{state.probes or 0:,} probes, " if state.probes is not None else "")
                + f"{minutes}:{seconds:02} left",
            )

        try:
            return build(on_progress=report, **settings)
        except KeyboardInterrupt:
            say("note", "the timings so far are kept; run the same command to resume")
            raise


def summary_lines(predictor: "Predictor") -> list[str]:
    from edgemeter.predicting.predictor import stored_of

    return terminal.predictor_summary(predictor.name, stored_of(predictor))


def summary(predictor: "Predictor") -> dict[str, Any]:
    import msgspec

    keys = ("setup", "validation", "calibration", "notes", "scope", "credit", "threads", "date")
    return dict(msgspec.to_builtins({key: getattr(predictor, key) for key in keys}))


@click.command(
    epilog=options.example(
        "build --runtime litert --budget 10m -o here.predictor", "build --threads 1,2 --for *.tflite -o mine.predictor"
    )
)
@options.building
@click.option(
    "--for", "models", multiple=True, metavar="FILE", help="Time mostly the kinds of layer that these models use."
)
@click.argument("more_models", nargs=-1, metavar="")
@options.reading
@click.option("--budget", default="10m", metavar="TIME", show_default=True, help="How long the build may take.")
@click.option("-o", "--output", metavar="FILE", help="Without it, the predictor is stored under the device's name.")
@click.option("--keep-journal", is_flag=True, help="Keep the timings, so that a larger budget can add to them.")
@options.as_json
def build(as_json: bool, models: tuple[str, ...], more_models: tuple[str, ...], **settings: Any) -> None:
    """Build a predictor by timing generated test models. It is for LiteRT by default, and resumes if interrupted."""
    if more_models and not models:
        raise click.UsageError(f"Got unexpected extra argument ({more_models[0]}); models follow --for")
    out, models = Output(as_json), models + more_models
    settings["input_shapes"] = options.shared_by(models, settings["input_shapes"])
    predictor = build_with_progress(models=models, **options.given(settings))
    record = {
        "predictor": settings["output"] or predictor.name,
        "seconds": predictor.seconds,
        **summary(predictor),
    }
    out.result(record, lambda: [*summary_lines(predictor), f"  built in {predictor.seconds:.0f} s"])
    out.warn("", predictor.validation.warnings if predictor.validation else ())


@click.command(
    epilog=options.example(
        "evaluate --predictor here.predictor *.tflite", "evaluate --predictor here.predictor times.csv"
    )
)
@click.argument("models", nargs=-1, required=True, metavar="TABLE | MODEL...")
@click.option("--predictor", required=True, metavar="NAME|FILE", help="The predictor to score.")
@options.tables
@options.running
@options.reading
@options.timing
@options.as_json
def evaluate(models: tuple[str, ...], predictor: str, as_json: bool, **settings: Any) -> int:
    """Check a predictor against measurements. Give models to measure now, a table, or a file from `measure -o`."""
    from edgemeter.api import training as api

    with progress("measuring") as show:
        found = api.evaluate(predictor, models, on_progress=show, **options.given(settings))
    out = Output(as_json)
    for failure in found.failures:
        out.error(failure.model, failure.error)
    out.result(found.to_dict(), partial(terminal.evaluation, found))
    out.warn("", found.warnings)
    return out.status

"""`fit` and `calibrate`."""

from typing import TYPE_CHECKING, Any

import click

from edgemeter.cli import options
from edgemeter.cli.output import Output
from edgemeter.cli.progress import progress
from edgemeter.cli.training import summary, summary_lines

if TYPE_CHECKING:
    from edgemeter.predicting.predictor import Predictor


@click.command(
    epilog=options.example(
        "fit times.csv -o board.predictor --setup device='Raspberry Pi 4' --setup threads=1",
        "fit networks.jsonl --column adreno640gpu_tflite21 -o gpu.predictor",
    )
)
@click.argument("tables", nargs=-1, required=True, metavar="TABLE...")
@options.tables
@options.setup
@options.reading
@options.predictor_output
@options.as_json
def fit(tables: tuple[str, ...], output: str, as_json: bool, **settings: Any) -> int:
    """Fit a predictor to a table of whole models' latencies."""
    from edgemeter.api import training as api

    out = Output(as_json)
    with progress("reading") as show:
        found = api.fit(
            tables,
            output,
            on_error=lambda error: out.error(error.subject, error),
            on_progress=lambda rows: show(None, details=f"{rows:,} networks"),
            **options.given(settings),
        )
    return _report(out, found, output)


@click.command(
    epilog=options.example(
        "calibrate times.csv -o phone.predictor --setup runtime=benchmark_model --setup threads=4",
        "calibrate --predictor other.predictor *.tflite --device local -o here.predictor",
    )
)
@click.argument("models", nargs=-1, required=True, metavar="TABLE | MODEL...")
@click.option(
    "--predictor", metavar="NAME|FILE", help="The predictor to adapt.  [default: the nearest in the catalogue]"
)
@options.tables
@options.setup
@options.running
@options.reading
@options.timing
@options.predictor_output
@options.as_json
def calibrate(models: tuple[str, ...], predictor: str | None, output: str, as_json: bool, **settings: Any) -> int:
    """Adapt a predictor to another device, binary or clock, from 1 to 200 latencies. Models are measured now."""
    from edgemeter.api import training as api

    out = Output(as_json)
    with progress("measuring") as show:
        found = api.calibrate(
            predictor,
            models,
            output,
            on_error=lambda error: out.error(error.subject, error),
            on_progress=show,
            **options.given(settings),
        )
    return _report(out, found, output)


def _report(out: Output, found: "Predictor", output: str) -> int:
    out.result({"predictor": output, "seconds": found.seconds, **summary(found)}, lambda: summary_lines(found))
    out.warn(
        "",
        found.validation.warnings
        if found.validation
        else ["one model cannot show how large the error is; measure more models to learn it"],
    )
    if not any(getattr(found.setup, name) for name in ("device", "cpu", "runtime")):
        out.warn("", ["the table does not say where it was measured; --setup device=NAME records that"])
    return out.status

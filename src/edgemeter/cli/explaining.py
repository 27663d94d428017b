"""`explain`."""

from functools import partial
from typing import Any

import click

from edgemeter.cli import options
from edgemeter.cli.output import Output
from edgemeter.cli.progress import progress
from edgemeter.reports import findings


@click.command(
    epilog=options.example(
        "explain benchmark.log",
        "explain before.json after.json --device local",
        "explain --predictor cortexA76cpu_tflite21 model.tflite benchmark.log",
    )
)
@click.argument("a")
@click.argument("b", required=False)
@click.option("--predictor", metavar="NAME|FILE", help="A is then a model, which is predicted.")
@click.option("--models", "models_file", metavar="FILE", help="JSON Lines, in which the tables' names are ids.")
@click.option("--device", metavar="DEVICE", help="Measure again there, changing one suspected factor at a time.")
@click.option("--model", metavar="FILE", help="The model to measure, if the results name none that is here.")
@click.option("--binary", "binaries", multiple=True, metavar="PATH", help="For --device. Twice: A's, then B's.")
@click.option("--duration", metavar="TIME", help="How long each measurement on --device takes.  [default: 3s]")
@click.option("--timeout", metavar="TIME", help="As in `measure`.")
@options.reading
@options.top
@options.as_json
def explain(a: str, b: str | None, top: int, as_json: bool, **settings: Any) -> int:
    """Say why a latency is what it is, or why B differs from A. Each is a log, a saved result or a table."""
    from edgemeter.api import explaining as api

    out = Output(as_json)
    with out.guarding(a):
        with progress("measuring") as show:
            found = api.explain(a, b, on_progress=show, **options.given(settings))
        out.result(found.to_dict(), partial(findings.explanation, found, top))
        out.warn("", found.warnings)
    return out.status

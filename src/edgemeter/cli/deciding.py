"""`compare` and `advise`."""

from functools import partial
from typing import Any

import click

from edgemeter.cli import options
from edgemeter.cli.output import Output
from edgemeter.cli.pipelines import steps_in
from edgemeter.cli.progress import progress
from edgemeter.records.results.advice import best_judgement, budget_words
from edgemeter.reports import terminal


@click.command(
    epilog=options.example(
        "compare main.onnx branch.onnx --predictor pi5-ncnn-4threads --max-slower 10% --format markdown",
        "compare old.tflite new.tflite --device local",
    )
)
@click.argument("base")
@click.argument("new")
@options.predictor
@options.on_one_device
@options.pipeline
@click.option("--max-slower", metavar="10%", help="Exit with 3 if NEW is slower by more.")
@click.option("--format", "form", type=click.Choice(("text", "markdown")), help="Markdown suits a pull request.")
@options.reading
@options.op_costs
@options.running_if("Measure both there, in place of predicting")
@options.duration
@options.top
@options.as_json
def compare(base: str, new: str, form: str | None, top: int, as_json: bool, **settings: Any) -> int:
    """Say how much slower a new model is than its base, and where. A pipeline's files have commas between them."""
    from edgemeter.api import deciding as api
    from edgemeter.reports.markdown import to_markdown
    from edgemeter.reports.views import view_of

    if form and as_json:
        raise click.UsageError("Give --format or --json, and not both")
    out = Output(as_json, spaced=form != "markdown")
    sides: list[Any] = [base, new]
    if steps := steps_in(base.split(","), settings):
        if len(others := new.split(",")) != len(steps):
            raise click.UsageError("The two pipelines must have as many steps")
        sides = [steps, [step._replace(model=model) for step, model in zip(steps, others, strict=True)]]
    with out.guarding(new):
        with progress("measuring") as show:
            found = api.compare(*sides, pipeline=bool(steps), on_progress=show, **options.given(settings))
        view = view_of(found, top)
        out.result(
            found, partial(to_markdown, view, found.warnings) if form == "markdown" else partial(terminal.lines, view)
        )
        out.warn("", found.warnings)
        if found.passed is False:
            out.gate(f"{new} against {base}", "over", found.passed_reason)
    return out.status


@click.command(
    epilog=options.example(
        "advise model.onnx --max-ms 20 --predictor pi5-ncnn-4threads",
        "advise model.tflite --max-ms 5 --verify -o options",
    )
)
@click.argument("model")
@click.option("--max-ms", type=float, metavar="X", help="The budget of time. Exit with 3 if nothing fits it.")
@click.option("--min-fps", type=float, metavar="X", help="The same, as runs a second.")
@click.option("--max-mb", type=float, metavar="X", help="The budget of memory, beside that or alone.")
@options.predictor
@options.on_one_device
@click.option("-o", "--output", metavar="DIR", help="Write each option there, as a file that runs.")
@click.option("--verify", is_flag=True, help="Also measure each option.")
@options.reading
@options.op_costs
@options.reply_tokens
@options.running_if("Where --verify measures")
@options.duration
@options.as_json
def advise(model: str, as_json: bool, **settings: Any) -> int:
    """Find the least changes that bring a model within a budget."""
    from edgemeter.api import deciding as api

    out = Output(as_json)
    with out.guarding(model):
        with progress("measuring") as show:
            found = api.advise(model, on_progress=show, **options.given(settings))
        out.result(found, partial(terminal.result, found))
        out.warn(model, found.warnings)
        verdict, reason = best_judgement(found)
        if verdict == "over":
            reason = f"no option fits {budget_words(found)}, and as it is, {found.verdict_reason}"
        out.gate(model, verdict, reason)
    return out.status

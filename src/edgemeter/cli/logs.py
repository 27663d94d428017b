"""`import` and `report`."""

import sys
from functools import partial

import click

from edgemeter.cli import options
from edgemeter.cli.output import Output
from edgemeter.records.errors import EdgemeterError
from edgemeter.reports import terminal


@click.command("import", epilog=options.example("import benchmark.log -o benchmark.json", "import - < pasted.txt"))
@click.argument("logs", nargs=-1, metavar="LOG...")
@options.top
@click.option("-o", "--output", metavar="FILE", help="Save the measurements.")
@options.as_json
def import_logs(logs: tuple[str, ...], top: int, output: str | None, as_json: bool) -> int:
    """Read the logs of other benchmark tools.

    They are benchmark_model, llama-bench, ExecuteNetwork, onnxruntime_perf_test, benchmark_app, benchncnn, trtexec,
    executor_runner and VLab.
    """
    from edgemeter.jobs.importing import STDIN, read_results
    from edgemeter.records.files import check_output
    from edgemeter.records.results.measurement import save_measurements

    if not logs and sys.stdin.isatty():
        raise click.UsageError("Name a log, or - for standard input")
    if output:
        check_output(output, logs)
    out, found = Output(as_json), []
    for result in (result for log in logs or [STDIN] for result in read_results(log)):
        if isinstance(result, EdgemeterError):
            out.error(result.subject, result)
        else:
            found.append(result)
            out.result(result.to_dict(), partial(terminal.result, result, top))
            out.warn(result.model, result.warnings)
    if output and found:
        save_measurements(output, found)
    return out.status


@click.command(
    epilog=options.example(
        "report measured.json --format html -o page.html",
        "report a.log b.log --format html -o gap.html",
        "report measured.json --format vlab -o out",
    )
)
@click.argument("files", nargs=-1, required=True, metavar="FILE...")
@click.option("--format", "form", required=True, metavar="html|csv|vlab", help="A page, the layers, or VLab's report.")
@click.option("-o", "--output", required=True, metavar="OUT", help="The file. For vlab, also a folder.")
@options.as_json
def report(files: tuple[str, ...], form: str, output: str, as_json: bool) -> None:
    """Write logs or saved results as a web page, a spreadsheet or a VLab report. Two files are compared."""
    from edgemeter.api import explaining as api

    out = Output(as_json, spaced=False)
    for path in api.report(files, output, format=form):
        out.result({"report": str(path)}, partial(terminal.wrote, path))

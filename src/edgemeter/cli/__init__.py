"""The command line: parse arguments, call one function, print."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

import click

from edgemeter.cli import (
    deciding,
    devices,
    explaining,
    fitting,
    graphs,
    logs,
    measuring,
    models,
    nn_meter,
    options,
    predicting,
    preparing,
    training,
)
from edgemeter.cli.group import Group, complete_files
from edgemeter.cli.output import Settings, drop_unwritable_output, open_streams, say
from edgemeter.records.errors import EdgemeterError, InternalError, UsageError, brief
from edgemeter.records.signals import stoppable
from edgemeter.records.version import VERSION


@click.group(
    cls=Group,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog=options.example("example model.tflite", "predict model.tflite --predictor 'pixel4-tflite-*'"),
    jobs={
        "Predict and decide": ["predict", "predictors", "compare", "advise", "inspect", "example"],
        "Measure and explain": ["measure", "devices", "import", "explain", "report"],
        "Make a predictor for your device": ["build", "calibrate", "fit", "evaluate"],
        "Prepare a model": ["convert", "quantize", "freeze", "weights", "graph", "get_ir"],
        "Extend": ["plugins"],
    },
    commands=[
        models.inspect,
        models.example,
        measuring.measure,
        devices.devices,
        devices.plugins,
        logs.import_logs,
        explaining.explain,
        deciding.compare,
        deciding.advise,
        logs.report,
        training.build,
        training.evaluate,
        fitting.fit,
        fitting.calibrate,
        predicting.predict,
        predicting.lat_pred,
        nn_meter.get_ir,
        *nn_meter.BUILDER_COMMANDS,
        predicting.predictors,
        preparing.freeze,
        preparing.convert,
        preparing.quantize,
        preparing.weights,
        graphs.graph,
    ],
)
@click.version_option(VERSION, "--version", prog_name="edgemeter")
@click.option("--debug", is_flag=True, help="Print an error's traceback. Give it before the command.")
@nn_meter.global_flags
@click.pass_context
def commands(context: click.Context, debug: bool) -> None:
    """Measure and predict how fast a neural network runs on a device."""
    context.ensure_object(Settings).debug = debug


complete_files(commands)


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    open_streams()
    with stoppable() as stop:
        try:
            status, message = _run(arguments)
        except (click.Abort, KeyboardInterrupt):
            status, message = stop.status, "interrupted"
        if stop.number:  # a library that was being imported may have raised an error of its own instead
            status, message = stop.status, "interrupted"
        with suppress(OSError):
            if message:
                say("error", message)
        drop_unwritable_output()
    sys.exit(status)


def _run(arguments: Sequence[str] | None) -> tuple[int, str | None]:
    """The exit status, and the error to print."""
    settings = Settings()
    try:
        return commands.main(arguments, "edgemeter", standalone_mode=False, obj=settings) or 0, None
    except click.Abort:
        raise
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return 2, None
    except click.UsageError as error:
        where = error.ctx.command_path if error.ctx else "edgemeter"
        return 2, f"{brief(error.format_message())}. See `{where} --help`."
    except BrokenPipeError:
        return 1, None
    except Exception as error:
        settings.trace(error)
        return 2 if isinstance(error, UsageError) else 1, _in_words(error)


def _in_words(error: Exception) -> str:
    if isinstance(error, EdgemeterError):
        return str(error)
    if isinstance(error, MemoryError):
        return "system: out of memory. Close other programs, or use a machine with more memory."
    if isinstance(error, OSError):
        return f"{error.filename or 'system'}: {brief(error.strerror or error)}. Fix that and run it again."
    return str(InternalError.of("edgemeter", error))

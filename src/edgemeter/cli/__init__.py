"""The command line: parse arguments, call one function, print."""

import os
import sys
from collections.abc import Sequence
from typing import NoReturn

import click

from edgemeter.cli import (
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
from edgemeter.cli.output import say
from edgemeter.records.errors import EdgemeterError, UsageError, brief
from edgemeter.records.version import VERSION


@click.group(
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="\b\nExample:\n  edgemeter example model.tflite\n  edgemeter predict model.tflite",
    commands=[
        models.inspect,
        models.example,
        measuring.measure,
        devices.devices,
        logs.import_logs,
        explaining.explain,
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
@nn_meter.global_flags
def commands() -> None:
    """Measure and predict how fast a neural network runs on a device."""


options.complete_files(commands)


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    try:
        status = commands.main(arguments, "edgemeter", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        status = 2
    except click.UsageError as error:
        where = error.ctx.command_path if error.ctx else "edgemeter"
        say("error", f"{brief(error.format_message())}. See `{where} --help`.")
        status = 2
    except EdgemeterError as error:
        say("error", str(error))
        status = 2 if isinstance(error, UsageError) else 1
    except (click.Abort, KeyboardInterrupt):
        say("error", "interrupted")
        status = 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 1
    except OSError as error:
        say(
            "error",
            f"{error.filename or 'system'}: {brief(error.strerror or error)}. Mend that and run it again.",
        )
        status = 1
    sys.exit(status or 0)

"""`devices` and `plugins`: what there is to measure with."""

from functools import partial

import click

from edgemeter.cli import options
from edgemeter.cli.output import Output, say
from edgemeter.reports import terminal


@click.command(
    epilog=options.example("devices", "devices ssh://pi@raspberrypi", "devices adb:// --binary benchmark_model")
)
@click.argument("device", required=False)
@options.binary
@options.as_json
def devices(device: str | None, binary: str | None, as_json: bool) -> int:
    """List the devices, or check what works on one and how to fix the rest."""
    from edgemeter.api import measuring as api

    out = Output(as_json, spaced=False)
    with out.guarding(device or "devices"):
        found = [api.check_device(device or "local", binary=binary)] if device or binary else api.list_devices()
        for each in found:
            out.result(each.to_dict(), partial(terminal.device, each, details=bool(device or binary)))
            out.warn(each.name, each.warnings)
    return out.status


@click.command(epilog=options.example("plugins"))
@options.as_json
def plugins(as_json: bool) -> int:
    """List the runtimes, formats, transports and log parsers, and the package that provides each."""
    from edgemeter.api import models as api

    out = Output(as_json, spaced=False)
    for each in api.plugins():
        out.result(each.to_dict(), partial(terminal.plugin, each))
        if each.error:
            out.failed = True
            say("error", each.error)
    return out.status

"""Listing the formats, runtimes, transports and log parsers."""

from edgemeter.devices.schemes import SCHEMES
from edgemeter.formats.catalog import FORMATS
from edgemeter.records.registry import Plugin
from edgemeter.runtimes.catalog import RUNTIMES
from edgemeter.runtimes.log_files import LOGS


def plugins() -> list[Plugin]:
    """Each runtime, format, transport and log parser, built in or installed. One that cannot be used has an `error`."""
    return [*RUNTIMES.listing(), *FORMATS.listing(), *SCHEMES.listing(), *LOGS.listing()]

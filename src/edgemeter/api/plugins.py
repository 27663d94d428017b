"""Listing the formats, runtimes and transports."""

from edgemeter.devices.schemes import SCHEMES
from edgemeter.formats.catalog import FORMATS
from edgemeter.records.registry import Plugin
from edgemeter.runtimes.catalog import RUNTIMES


def plugins() -> list[Plugin]:
    """Each runtime, format and transport, built in or installed. One that cannot be used has an `error`."""
    return [*RUNTIMES.listing(), *FORMATS.listing(), *SCHEMES.listing()]

"""Which runtimes a device has."""

import sys
from shlex import quote
from typing import NamedTuple
from weakref import WeakKeyDictionary

from edgemeter.devices.device import Device
from edgemeter.runtimes.catalog import RUNTIMES

# Nothing is imported, so this is quick and starts no runtime's telemetry.
_ASK_PYTHON = """
import importlib.metadata as m, importlib.util as u, sys
sys.path = [each for each in sys.path if each]
for name, package, module in (each.split() for each in sys.argv[2:]):
    if u.find_spec(module):
        print("found", name, next((d.version for d in m.distributions(name=package)), "-"), sys.argv[1])
"""


class Found(NamedTuple):
    version: str | None
    path: str  # of the Python that has the package, or of the program


class InstalledRuntimes(NamedTuple):
    packages: dict[str, Found]  # both by the runtime's name
    programs: dict[str, Found]

    def names(self) -> tuple[str, ...]:
        found = self.programs | self.packages
        return tuple(
            f"{name} {found[name].version or ''}".strip() for name in (each.name for each in RUNTIMES) if name in found
        )


_INSTALLED: WeakKeyDictionary[Device, InstalledRuntimes] = WeakKeyDictionary()


def installed_runtimes(device: Device) -> InstalledRuntimes:
    if device not in _INSTALLED:
        _INSTALLED[device] = _look(device) if device.facts.uid is not None else InstalledRuntimes({}, {})
    return _INSTALLED[device]


def _look(device: Device) -> InstalledRuntimes:
    first = sys.executable if device.is_local else "python3"
    pythons = [device.spec.python] if device.spec.python else [first, "/usr/bin/python3"]
    wanted = " ".join(quote(f"{r.name} {r.package} {r.module}") for r in RUNTIMES if r.package)
    script = f'for p in {" ".join(map(quote, pythons))}; do "$p" -c {quote(_ASK_PYTHON)} "$p" {wanted}; done\n'
    for runtime in RUNTIMES:
        if name := runtime.program:
            places = f'"$(command -v {name})" /data/local/tmp/{name} /data/local/tmp/*_{name} "$HOME/{name}"'
            script += f'for p in {places}; do [ -f "$p" ] && [ -x "$p" ] && echo "program {runtime.name} - $p"; done\n'
    found = InstalledRuntimes({}, {})
    for words in (line.split(" ", 3) for line in device.transport.run(script).output.split("\n")):
        if len(words) == 4 and words[0] in ("found", "program"):
            where = found.packages if words[0] == "found" else found.programs
            where.setdefault(words[1], Found(None if words[2] == "-" else words[2], words[3]))
    return found

"""Which runtimes a device has."""

import re
import sys
from importlib.util import find_spec
from shlex import quote
from typing import NamedTuple
from weakref import WeakKeyDictionary

from edgemeter.devices import local
from edgemeter.devices.device import Device
from edgemeter.records.errors import EdgemeterError, RunError, brief
from edgemeter.runtimes.catalog import RUNTIMES
from edgemeter.runtimes.runtime import Runtime

_LEAST_S = 5.0  # for Python to start, however short the time-out is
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
    python_fault: str | None = None  # why no Python started

    def names(self) -> tuple[str, ...]:
        found = self.programs | self.packages
        return tuple(
            f"{name} {found[name].version or ''}".strip() for name in (each.name for each in RUNTIMES) if name in found
        )


_INSTALLED: WeakKeyDictionary[Device, InstalledRuntimes] = WeakKeyDictionary()


def installed_runtimes(device: Device) -> InstalledRuntimes:
    if device.is_simulated:
        return InstalledRuntimes({}, {})
    if device not in _INSTALLED:
        _INSTALLED[device] = _look_here() if device.is_local and not local.HAS_SHELL else _look(device)
    return _INSTALLED[device]


def how_to_install(device: Device, runtime: Runtime) -> str:
    """Advice that works on that device."""
    if device.is_android or device.spec.scheme.is_phone:
        return "A phone has no Python: convert the model to TFLite, and give a benchmark_model with --binary"
    facts = device.facts
    machine = "Intel Macs" if (facts.system, facts.abi) == ("Darwin", "x86_64") else facts.abi
    if machine in runtime.lacks_builds:
        return f"It has no build for {machine}: use a TFLite model, and give a benchmark_model with --binary"
    if device.is_local and not device.spec.python:
        wanted = f'".[{runtime.extra}]"` in edgemeter\'s folder' if runtime.extra else f"{runtime.package}`"
        return f"Run `pip install {wanted}"
    # Debian and Raspberry Pi OS refuse pip outside a virtual environment.
    made = f"Run `python3 -m venv ~/venv && ~/venv/bin/python -m pip install {runtime.package}` there"
    if device.spec.python and not device.spec.python.startswith(("/usr/bin/", "python")):
        return f"Run `{device.spec.python} -m pip install {runtime.package}` there"
    return f"{made}, and use the device '{device.name}?python=~/venv/bin/python'"


def _look_here() -> InstalledRuntimes:
    from importlib.metadata import distributions

    packages = {
        each.name: Found(next((found.version for found in distributions(name=each.package)), None), sys.executable)
        for each in RUNTIMES
        if each.package and each.module and find_spec(each.module)
    }
    return InstalledRuntimes(packages, {})


def _look(device: Device) -> InstalledRuntimes:
    first = sys.executable if device.is_local else "python3"
    pythons = [device.expanded(device.spec.python)] if device.spec.python else [first, "/usr/bin/python3"]
    wanted = " ".join(quote(f"{r.name} {r.package} {r.module}") for r in RUNTIMES if r.package)
    ask = f'{device.tracked("survey")} "$p" -c {quote(_ASK_PYTHON)} "$p" {wanted}'
    script = f'for p in {" ".join(map(quote, pythons))}; do o=$({ask} 2>&1) && echo "$o\nstarted" || '
    script += 'echo "fault $? $(echo "$o" | tail -n 1)"; done\n'
    for runtime in RUNTIMES:
        if name := runtime.program:
            places = f'"$(command -v {name})" /data/local/tmp/{name} /data/local/tmp/*_{name} "$HOME/{name}"'
            script += f'for p in {places}; do [ -f "$p" ] && [ -x "$p" ] && echo "program {runtime.name} - $p"; done\n'
    try:
        lines = device.transport.run(script, timeout_s := max(device.timeout_s, _LEAST_S)).output.split("\n")
    except RunError as error:
        device.end("survey")
        cause = f"its {pythons[0]} did not start within {timeout_s:g} s"
        raise EdgemeterError(device.name, cause, "Check that it runs there, or raise --timeout") from error
    found = InstalledRuntimes({}, {})
    for words in (line.split(" ", 3) for line in lines):
        if len(words) == 4 and words[0] in ("found", "program"):
            where = found.packages if words[0] == "found" else found.programs
            where.setdefault(words[1], Found(None if words[2] == "-" else words[2], words[3]))
    faults = [line.split(" ", 2)[1:] for line in lines if line.startswith("fault ")]
    if "started" in lines or not faults:
        return found
    status, said = faults[0]
    if re.search(rf"{re.escape(pythons[0])}: (?:.*not found|No such file or directory)$", said):
        return found._replace(python_fault=f"it has no {pythons[0]}")
    return found._replace(
        python_fault=f"its {pythons[0]} does not start ({brief(said or f'exit status {status}', 160)})"
    )

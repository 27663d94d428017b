"""Starting the worker on a device."""

import io
import subprocess
import zipfile
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from shlex import join, quote
from typing import IO

from edgemeter.devices.device import Device
from edgemeter.devices.local import start_python
from edgemeter.records.errors import EdgemeterError
from edgemeter.runtimes.catalog import Runtime
from edgemeter.runtimes.survey import how_to_install, installed_runtimes
from edgemeter.runtimes.target import Target

_CHILD = "edgemeter.runtimes.child"


def start_worker(target: Target, stderr: IO[bytes], scratch: str, key: str) -> "subprocess.Popen[bytes]":
    """In this Python where it has the runtime. Anywhere else, the worker's source is pushed.

    A worker is often killed, so its temporary files go in a folder that outlives it: `scratch`, or its pushed folder.
    The device's `end` finds a pushed worker by `key`.
    """
    device, runtime, cpus = target.device, target.runtime, list(map(str, target.cpus or ()))
    assert runtime.worker and runtime.module
    is_this_python = device.is_local and not device.spec.python
    if is_this_python and find_spec(runtime.module):
        return start_python(f"{_CHILD}.worker", [runtime.worker, *cpus], stderr, scratch)
    if not (found := installed_runtimes(device).packages.get(runtime.name)):
        raise missing_runtime(device, runtime)
    home, _, name = runtime.worker.rpartition(".")
    added = None if home == _CHILD else runtime.worker
    folder = device.put({"worker.zip": _worker_zip(added)}, f"worker-{runtime.name}" if added else "worker")
    # The shell stays, so that a signal comes back as a status and not as ssh's own failure.
    command = join([found.path, f"{folder}/worker.zip", "child.added" if added else f"child.{name}", *cpus])
    return device.transport.start(f"TMPDIR={quote(folder)} {device.tracked(key)} {command}; exit $?", stderr)


def missing_runtime(device: Device, runtime: Runtime) -> EdgemeterError:
    fault, fix = installed_runtimes(device).python_fault, how_to_install(device, runtime)
    if fault and not (device.is_android or device.spec.scheme.is_phone):
        fix = "Correct the device's `python`" if device.spec.python else f"Install Python 3.8 or later. {fix}"
    return EdgemeterError(device.name, fault or f"its {device.spec.python or 'python3'} has no {runtime.package}", fix)


@cache
def _worker_zip(module: str | None) -> bytes:
    """The `child` package, with a plug-in's `module` in it as `added`."""
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        archive.writestr("__main__.py", "from child.worker import main\n\nmain()\n")
        if module:
            if not (found := find_spec(module)) or not found.origin:
                raise EdgemeterError(module, "this runtime's worker is not installed", "Reinstall its plug-in")
            archive.writestr("child/added.py", Path(found.origin).read_bytes())
        for path in sorted(Path(__file__).with_name("child").glob("*.py")):
            archive.writestr(f"child/{path.name}", path.read_bytes())
    return packed.getvalue()

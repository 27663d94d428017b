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
from edgemeter.runtimes.runtime import Runtime
from edgemeter.runtimes.survey import how_to_install, installed_runtimes
from edgemeter.runtimes.target import Target


def start_worker(target: Target, stderr: IO[bytes], scratch: str, key: str) -> "subprocess.Popen[bytes]":
    """In this Python where it has the runtime. Anywhere else, the worker's source is pushed.

    A worker is often killed, so its temporary files go in a folder that outlives it: `scratch`, or its pushed folder.
    The device's `end` finds a pushed worker by `key`.
    """
    device = target.device
    runtime = target.runtime
    cpus = list(map(str, target.cpus or ()))
    assert runtime.worker and runtime.module
    is_this_python = device.is_local and not device.spec.python
    if is_this_python and find_spec(runtime.module):
        return start_python("edgemeter.runtimes.child.worker", [runtime.worker, *cpus], stderr, scratch)
    if not (found := installed_runtimes(device).packages.get(runtime.name)):
        raise missing_runtime(device, runtime)
    folder = device.put({"worker.zip": worker_zip(runtime.worker)}, f"worker-{runtime.name}")
    # The shell stays, so that a signal comes back as a status and not as ssh's own failure.
    command = join([found.path, f"{folder}/worker.zip", "runtime.worker", *cpus])
    return device.transport.start(f"TMPDIR={quote(folder)} {device.tracked(key)} {command}; exit $?", stderr)


def missing_runtime(device: Device, runtime: Runtime) -> EdgemeterError:
    fault = installed_runtimes(device).python_fault
    fix = how_to_install(device, runtime)
    if fault and not (device.is_android or device.spec.scheme.is_phone):
        fix = "Correct the device's `python`" if device.spec.python else f"Install Python 3.8 or later. {fix}"
    return EdgemeterError(device.name, fault or f"its {device.spec.python or 'python3'} has no {runtime.package}", fix)


@cache
def worker_zip(module: str) -> bytes:
    """The `child` package, and `module` as `runtime.worker`. One of ours brings its `worker_*` files."""
    if not (found := find_spec(module)) or not found.origin:
        raise EdgemeterError(module, "this runtime's worker is not installed", "Reinstall its plug-in")
    worker = Path(found.origin)
    helpers = worker.parent.glob("worker_*.py") if module.startswith(f"{__package__}.") else ()
    files = {f"child/{path.name}": path for path in Path(__file__).with_name("child").glob("*.py")}
    files |= {"runtime/worker.py": worker} | {f"runtime/{path.name}": path for path in helpers}
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        archive.writestr("__main__.py", "from child.worker import main\n\nmain()\n")
        archive.writestr("runtime/__init__.py", "")
        for name, path in sorted(files.items()):
            archive.writestr(name, path.read_bytes())
    return packed.getvalue()

"""Starting the worker on a device."""

import io
import subprocess
import zipfile
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from shlex import join, quote
from typing import IO

from edgemeter.devices.local import start_python
from edgemeter.records.errors import EdgemeterError
from edgemeter.runtimes.survey import installed_runtimes
from edgemeter.runtimes.target import Target

_CHILD = "edgemeter.runtimes.child"


def start_worker(target: Target, stderr: IO[bytes], scratch: str) -> "subprocess.Popen[bytes]":
    """In this Python where it has the runtime. Anywhere else, the worker's source is pushed.

    A worker is often killed, so its temporary files go in a folder that outlives it: `scratch`, or its pushed folder.
    """
    device, runtime, cpus = target.device, target.runtime, list(map(str, target.cpus or ()))
    assert runtime.worker and runtime.module
    is_this_python = device.is_local and not device.spec.python
    if is_this_python and find_spec(runtime.module):
        return start_python(f"{_CHILD}.worker", [runtime.worker, *cpus], stderr, scratch)
    if not (found := installed_runtimes(device).packages.get(runtime.name)):
        python = device.spec.python or "python3"
        fix = f"Run `{python} -m pip install {runtime.package}` there, or name another with {device.name}?python=PATH"
        if is_this_python and runtime.extra:
            fix = f'Run `pip install ".[{runtime.extra}]"` in edgemeter\'s folder'
        raise EdgemeterError(device.name, f"its {python} has no {runtime.package}", fix)
    home, _, name = runtime.worker.rpartition(".")
    added = None if home == _CHILD else runtime.worker
    folder = device.put({"worker.zip": _worker_zip(added)}, f"worker-{runtime.name}" if added else "worker")
    # The shell stays, so that a signal comes back as a status and not as ssh's own failure.
    command = join([found.path, f"{folder}/worker.zip", "child.added" if added else f"child.{name}", *cpus])
    return device.transport.start(f"TMPDIR={quote(folder)} {command}; exit $?", stderr)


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

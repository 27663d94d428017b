"""Starting the worker on a device."""

import io
import subprocess
import zipfile
from functools import cache
from pathlib import Path
from shlex import join, quote
from typing import IO

from edgemeter.devices.local import start_python
from edgemeter.records.errors import EdgemeterError
from edgemeter.runtimes.survey import installed_runtimes
from edgemeter.runtimes.target import Target

_OWN_DEPENDENCIES = ("litert", "onnxruntime")
_EXTRAS = ("openvino", "tvm")


def start_worker(target: Target, stderr: IO[bytes], scratch: str) -> "subprocess.Popen[bytes]":
    """In this Python where it has the runtime. Anywhere else, the worker's source is pushed.

    A worker is often killed, so its temporary files go in a folder that outlives it: `scratch`, or its pushed folder.
    """
    device, runtime = target.device, target.runtime
    arguments = [runtime.name, *map(str, target.cpus or ())]
    if device.is_local and not device.spec.python and (runtime.name in _OWN_DEPENDENCIES or _is_here(target)):
        return start_python("edgemeter.runtimes.child.worker", arguments, stderr, scratch)
    if not (found := installed_runtimes(device).packages.get(runtime.name)):
        python = device.spec.python or "python3"
        fix = f"Run `{python} -m pip install {runtime.package}` there, or name another with {device.name}?python=PATH"
        if device.is_local and not device.spec.python and runtime.name in _EXTRAS:
            fix = f'Run `pip install ".[{runtime.name}]"` in edgemeter\'s folder'
        raise EdgemeterError(device.name, f"its {python} has no {runtime.package}", fix)
    folder = device.put({"worker.zip": _worker_zip()}, "worker")
    # The shell stays, so that a signal comes back as a status and not as ssh's own failure.
    command = join([found.path, f"{folder}/worker.zip", *arguments])
    return device.transport.start(f"TMPDIR={quote(folder)} {command}; exit $?", stderr)


def _is_here(target: Target) -> bool:
    from importlib.util import find_spec

    return find_spec(target.runtime.module or "") is not None


@cache
def _worker_zip() -> bytes:
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        archive.writestr("__main__.py", "from child.worker import main\n\nmain()\n")
        for path in sorted(Path(__file__).with_name("child").glob("*.py")):
            archive.writestr(f"child/{path.name}", path.read_bytes())
    return packed.getvalue()

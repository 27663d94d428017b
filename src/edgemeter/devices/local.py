"""This machine."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from edgemeter.devices.transport import Files, Transport, failed, write_files
from edgemeter.records.errors import EdgemeterError

HAS_SHELL = os.name == "posix"


class Local(Transport):
    def command(self, script: str) -> list[str]:
        if not HAS_SHELL:
            cause = "a benchmark program or another Python needs a POSIX shell, which Windows lacks"
            raise EdgemeterError(self.name, cause, "Run the program yourself, and then `edgemeter import LOG`")
        return ["sh", "-c", script]

    def push(self, files: Files, folder: str) -> None:
        try:
            write_files(files, Path(folder))
        except OSError as error:
            raise failed(self.name, "copy files", str(error)) from error

    def read(self, root: str, patterns: Sequence[str]) -> dict[str, str]:
        found = {}
        for path in (path for pattern in patterns for path in sorted(Path(root).glob(pattern))):
            with contextlib.suppress(OSError):
                found[path.relative_to(root).as_posix()] = path.read_text(errors="replace").rstrip("\n")
        return found


def start_python(
    module: str, arguments: list[str], stderr: IO[bytes], scratch: str | None = None
) -> "subprocess.Popen[bytes]":
    """Run one of our modules in a child that Ctrl-C does not reach and that imports nothing from the current folder."""
    environment = dict(os.environ) | ({"TMPDIR": scratch} if scratch else {})
    environment["PYTHONPATH"] = os.pathsep.join(entry for entry in sys.path if entry and entry != os.getcwd())
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module, *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=stderr,
        env=environment,
        start_new_session=True,
    )

"""What every way of reaching a device provides: a POSIX shell, and a way to get files there."""

import contextlib
import os
import re
import shlex
import subprocess
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

from edgemeter.devices.spec import DeviceSpec
from edgemeter.records.errors import EdgemeterError, LinkError, RunError, brief

Files = Mapping[str, bytes | Path]  # by their paths inside a folder on the device

SHORT_S = 30.0  # for a call that only looks at the device
MAX_OUTPUT_BYTES = 64 << 20
_SLOWEST_BYTES_PER_S = 100_000


class Reply(NamedTuple):
    status: int
    output: str  # standard output and standard error, as they came


class NoSpace(EdgemeterError):
    """The device's disk is full."""


class Transport(ABC):
    def __init__(self, name: str, spec: DeviceSpec) -> None:
        self.name, self.spec = name, spec

    @abstractmethod
    def command(self, script: str) -> list[str]:
        """The local command that runs `script` on the device."""

    @abstractmethod
    def push(self, files: Files, folder: str) -> None:
        """Write `files` into `folder`, which exists."""

    def open(self) -> None:  # noqa: B027
        """Connect, or connect again. Raises LinkError."""

    def close(self) -> None:  # noqa: B027
        pass

    def start(self, script: str, stderr: IO[bytes] | int) -> "subprocess.Popen[bytes]":
        """Start a script that talks on its standard streams. Ctrl-C does not reach it."""
        pipe = subprocess.PIPE
        return subprocess.Popen(self.command(script), stdin=pipe, stdout=pipe, stderr=stderr, start_new_session=True)

    def run(self, script: str, timeout_s: float = SHORT_S, stdin: IO[bytes] | None = None) -> Reply:
        """The output stands between two markers, since a login script may print too.

        The second has the status, since ssh's can be the link's and adb's can be always 0.
        """
        marker = f"edgemeter-{os.urandom(4).hex()}"
        framed = f"echo; echo {marker}; ({script}\n) 2>&1; s=$?; echo; echo {marker} $s"
        text = self.call(self.command(framed), timeout_s, stdin).output
        if not (match := re.search(rf"\n{marker} (\d+)\n", text)):
            raise LinkError(self.name, f"the link dropped ({last_line(text) or 'no message'})", "Check the connection")
        return Reply(int(match[1]), text[: match.start()].split(f"\n{marker}\n", 1)[-1])

    def check(self, script: str, what: str, timeout_s: float = SHORT_S, stdin: IO[bytes] | None = None) -> str:
        """The output of a script that must succeed."""
        status, output = self.run(script, timeout_s, stdin)
        if status:
            raise failed(self.name, what, output or f"exit status {status}")
        return output

    def read(self, root: str, patterns: Sequence[str]) -> dict[str, str]:
        """The text of the readable files that match `patterns`, by their paths under `root`."""
        found: dict[str, str] = {}
        for line in self.run(f"cd {shlex.quote(root)} && grep -H '' {' '.join(patterns)} 2>/dev/null").output.split(
            "\n"
        ):
            path, colon, text = line.partition(":")
            if colon:
                found[path] = f"{found[path]}\n{text}" if path in found else text
        return found

    def call(self, command: Sequence[str], timeout_s: float, stdin: IO[bytes] | None = None) -> Reply:
        """Run a local program. Its output goes to a file, which a daemon that it starts can't hold up."""
        with tempfile.TemporaryFile() as log:
            try:
                status = subprocess.run(
                    command,
                    stdin=stdin or subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    timeout=timeout_s,
                    start_new_session=True,
                ).returncode
            except FileNotFoundError:
                raise missing_program(self.name, command[0]) from None
            except subprocess.TimeoutExpired:
                raise RunError(self.name, f"no answer within {timeout_s:g} s", "Check it, or raise --timeout") from None
            log.seek(max(log.seek(0, os.SEEK_END) - MAX_OUTPUT_BYTES, 0))
            return Reply(status, re.sub(r"\r+\n", "\n", log.read().decode(errors="replace")))


def failed(device: str, what: str, output: str) -> EdgemeterError:
    """In the words of the first complaint. Those after it are only its effects."""
    if re.search(r"No space left|Disk quota exceeded|Wrote only [0-9]+ of|short write", output):  # the last are tar's
        return NoSpace(
            device, f"could not {what}, because no space is left", "Free some space there, or set another `folder`"
        )
    if absent := re.search(r"([\w.-]+): (?:command |applet |inaccessible or )?not found", output):
        return EdgemeterError(device, f"could not {what}, because it has no {absent[1]}", "Install that there")
    cause = f"could not {what} ({first_line(output)})"
    return EdgemeterError(device, cause, "Check the device's free space and permissions")


def missing_program(device: str, program: str) -> EdgemeterError:
    package = {"ssh": "OpenSSH's client", "adb": "Android's platform tools"}.get(program, program)
    return EdgemeterError(device, f"`{program}` is not on the PATH", f"Install {package}")


def push_timeout_s(files: Files) -> float:
    size = sum(len(file) if isinstance(file, bytes) else file.stat().st_size for file in files.values())
    return SHORT_S + size / _SLOWEST_BYTES_PER_S


def files_of(path: str, name: str, beside: Sequence[str]) -> dict[str, Path]:
    """A model under a new `name`, and the files that it names `beside` it."""
    files = {name: Path(path)}
    for each in beside:
        if PurePosixPath(each).is_absolute() or ".." in PurePosixPath(each).parts or each == name:
            raise EdgemeterError(path, f"it names the file {each}, outside its folder", "Put its weights beside it")
        files[each] = Path(path).parent / each
    return files


def write_files(files: Files, folder: Path) -> None:
    import shutil

    for name, source in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(source, bytes):
            (folder / name).write_bytes(source)
        else:
            shutil.copyfile(source, folder / name)


def first_line(text: str) -> str:
    return brief(text.strip().partition("\n")[0], 200)


def last_line(text: str) -> str:
    return brief(text.strip().rpartition("\n")[2], 200)


def first_reply(process: "subprocess.Popen[bytes]", prefix: bytes, timeout_s: float) -> tuple[str | None, str]:
    """The rest of the first line that starts with `prefix`, and all before it. A silent process is killed."""
    import threading

    assert process.stdout
    watchdog, before = threading.Timer(timeout_s, process.kill), b""
    watchdog.daemon = True
    watchdog.start()
    try:
        for line in process.stdout:
            if line.startswith(prefix):
                return line[len(prefix) :].decode(errors="replace").strip(), before.decode(errors="replace")
            before = before[-4000:] + line
    finally:
        watchdog.cancel()
    return None, before.decode(errors="replace")


def stop(process: "subprocess.Popen[bytes]", grace_s: float = 0) -> None:
    """End its input, give it `grace_s` to leave, then kill it."""
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        if process.stdin and grace_s:
            process.stdin.close()
            process.wait(grace_s)
    process.kill()
    process.wait()
    for stream in (process.stdin, process.stdout):
        with contextlib.suppress(OSError):
            if stream:
                stream.close()

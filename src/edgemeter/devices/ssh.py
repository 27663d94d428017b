"""A board, through the user's own OpenSSH: their config, keys and host-key checks apply as they are."""

import io
import os
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile

from edgemeter.devices.spec import DeviceSpec
from edgemeter.devices.transport import Files, Transport, first_reply, last_line, missing_program, push_timeout_s, stop
from edgemeter.records.errors import EdgemeterError, LinkError

_PROMPT_S, _CONNECT_S = 120.0, 30.0
_OURS = ("ClearAllForwardings=yes", "RemoteCommand=none", "ControlPersist=no")
_KEEPALIVE = ("ConnectTimeout=15", "ServerAliveInterval=5", "ServerAliveCountMax=3")
_REFUSED = re.compile(r"Permission denied|Host key verification failed|Too many authentication|Bad configuration")


class Ssh(Transport):
    """One connection carries every call. It lasts as long as this process holds its input open."""

    def __init__(self, name: str, spec: DeviceSpec) -> None:
        super().__init__(name, spec)
        user, host, port = (spec.parts[key] for key in ("user", "host", "port"))
        self._where = [*(["-l", user] if user else []), *(["-p", port] if port else []), "--", str(host).strip("[]")]
        self._folder = ""
        self._master: subprocess.Popen[bytes] | None = None

    def _ssh(self, script: str, *options: str) -> list[str]:
        settings = [word for option in (*options, *_OURS) for word in ("-o", option)]
        socket = os.path.join(self._folder, "link")
        return ["ssh", "-T", "-S", socket, *settings, *self._where, f"sh -c {shlex.quote(script)}"]

    def command(self, script: str) -> list[str]:
        # Without the failing proxy, ssh would open a second connection when the first is gone.
        return self._ssh(script, "ControlMaster=no", "ProxyCommand=false")

    def open(self) -> None:
        self.close()
        # A socket's path must be short.
        self._folder = tempfile.mkdtemp(prefix="edgemeter-", dir="/tmp" if len(tempfile.gettempdir()) > 50 else None)
        can_ask = bool(sys.stdin and sys.stdin.isatty())
        options = ("ControlMaster=yes", *_KEEPALIVE, *(() if can_ask else ("BatchMode=yes",)))
        try:
            self._master = subprocess.Popen(
                self._ssh("echo; echo edgemeter-open; read _", *options),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
        except FileNotFoundError:
            raise missing_program(self.name, "ssh") from None
        reply, before = first_reply(self._master, b"edgemeter-open", _PROMPT_S if can_ask else _CONNECT_S)
        if reply is None:
            self.close()
            kind = EdgemeterError if _REFUSED.search(before) else LinkError
            fix = f"Check that `ssh {' '.join(word for word in self._where if word != '--')}` works"
            raise kind(self.name, f"ssh could not connect ({last_line(before) or 'no answer'})", fix)

    def close(self) -> None:
        if self._master:
            stop(self._master, 1)
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
        self._master, self._folder = None, ""

    def push(self, files: Files, folder: str) -> None:
        generated = all(isinstance(source, bytes) for source in files.values())  # probes, whose weights repeat
        with tempfile.TemporaryFile() as packed:
            with tarfile.open(fileobj=packed, mode="w:gz", compresslevel=4 if generated else 0) as archive:
                for name, source in files.items():
                    with io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb") as file:
                        member = tarfile.TarInfo(name)
                        member.size = file.seek(0, os.SEEK_END)
                        file.seek(0)
                        archive.addfile(member, file)
            packed.seek(0)
            self.check(f"cd {shlex.quote(folder)} && gzip -d | tar -xmf -", "copy files", push_timeout_s(files), packed)

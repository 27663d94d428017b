"""A board, through the user's own OpenSSH: their config, keys and host-key checks apply as they are."""

import io
import os
import re
import shlex
import subprocess
import sys
import tarfile
import tempfile

from edgemeter.devices.spec import DeviceSpec
from edgemeter.devices.transport import Files, Transport, first_reply, last_line, missing_program, push_timeout_s, stop
from edgemeter.records.errors import EdgemeterError, LinkError
from edgemeter.records.scratch import ScratchFolder

SHARES_CONNECTION = sys.platform != "win32"

_PROMPT_S, _CONNECT_S = 120.0, 30.0
_OURS = ("ClearAllForwardings=yes", "RemoteCommand=none", "ControlPersist=no")
_KEEPALIVE = ("ConnectTimeout=15", "ServerAliveInterval=5", "ServerAliveCountMax=3")
_REFUSED = re.compile(r"Permission denied|Host key verification failed|Too many authentication|Bad configuration")


def for_any_shell(script: str) -> str:
    """A command that gives `script` to sh, whatever the login shell is.

    tcsh acts on a newline and on `!` even inside single quotes, and fish on a backslash, so those go as escapes.
    """
    escaped = re.sub(rb"""[^ -~]|[!"$%'\\`]""", lambda found: b"\\%03o" % found[0][0], os.fsencode(script))
    return f"""sh -c 'eval "$(printf " {escaped.decode()}")"'"""


class Ssh(Transport):
    """One connection carries every call. It lasts as long as this process holds its input open.

    Windows' OpenSSH cannot share a connection, so there each call makes its own.
    """

    def __init__(self, name: str, spec: DeviceSpec) -> None:
        super().__init__(name, spec)
        user, host, port = (spec.parts[key] for key in ("user", "host", "port"))
        self._where = [*(["-l", user] if user else []), *(["-p", port] if port else []), "--", str(host).strip("[]")]
        self._marker, self._shell = f"edgemeter-{os.urandom(6).hex()}", ""
        self._folder: ScratchFolder | None = None
        self._master: subprocess.Popen[bytes] | None = None

    def _ssh(self, script: str, *options: str) -> list[str]:
        settings = [word for option in (*options, *_OURS) for word in ("-o", option)]
        socket = os.path.join(self._folder.name, "link") if SHARES_CONNECTION and self._folder else "none"
        return ["ssh", "-T", "-S", socket, *settings, *self._where, for_any_shell(script)]

    def command(self, script: str) -> list[str]:
        # Without the failing proxy, ssh would open a second connection when the first is gone.
        alone = ("ProxyCommand=false",) if SHARES_CONNECTION else ("BatchMode=yes", *_KEEPALIVE)
        return self._ssh(script, "ControlMaster=no", *alone)

    def open(self) -> None:
        self.close()
        # A socket's path must be short.
        is_long = SHARES_CONNECTION and len(tempfile.gettempdir()) > 50
        self._folder = ScratchFolder("/tmp" if is_long else None)
        can_ask = SHARES_CONNECTION and bool(sys.stdin and sys.stdin.isatty())
        master = f"ControlMaster={'yes' if SHARES_CONNECTION else 'no'}"
        script = f"echo; echo {self._marker} $$; read _"
        if self._shell.isdigit():  # the shell of a link that went silent is still waiting
            is_ours = f"tr '\\0' ' ' < /proc/{self._shell}/cmdline | grep -q {self._marker}"
            script = f"{{ [ $$ != {self._shell} ] && {is_ours} && kill {self._shell}; }} 2>/dev/null; {script}"
        try:
            self._master = subprocess.Popen(
                self._ssh(script, master, *_KEEPALIVE, *(() if can_ask else ("BatchMode=yes",))),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
        except FileNotFoundError:
            raise missing_program(self.name, "ssh") from None
        reply, before = first_reply(self._master, self._marker.encode(), _PROMPT_S if can_ask else _CONNECT_S)
        if reply is None:
            self.close()
            kind = EdgemeterError if _REFUSED.search(before) else LinkError
            fix = f"Check that `ssh {' '.join(word for word in self._where if word != '--')}` works"
            raise kind(self.name, f"ssh could not connect ({last_line(before) or 'no answer'})", fix)
        self._shell = reply

    def close(self) -> None:
        if self._master:
            stop(self._master, 1)
        if self._folder:
            self._folder.cleanup()
        self._master, self._folder = None, None

    def push(self, files: Files, folder: str) -> None:
        generated = all(isinstance(source, bytes) for source in files.values())  # probes, whose weights repeat
        with tempfile.TemporaryFile() as packed:
            with tarfile.open(fileobj=packed, mode="w:gz", compresslevel=4 if generated else 0) as archive:
                for name, source in files.items():
                    with io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb") as file:
                        member = tarfile.TarInfo(name)
                        member.size, member.mtime = file.seek(0, os.SEEK_END), 1  # tar warns of 0, and of the future
                        file.seek(0)
                        archive.addfile(member, file)
            packed.seek(0)
            self.check(f"cd {shlex.quote(folder)} && gzip -d | tar -xf -", "copy files", push_timeout_s(files), packed)

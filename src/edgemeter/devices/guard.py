"""The lock on a device, held by a shell on the device itself.

That shell waits on its input. However the run ends, even by `kill -9` or a closed link, the input ends too, and the
shell ends the run's processes, puts the clock back, removes the pushed files and unlocks. If the shell dies first,
the next run does that.

The shell works only in a folder that edgemeter made, which it knows by the file `MARK`. It runs no file's content:
the command that puts the clock back comes from the caller, on its input.
"""

import contextlib
import os
import re
import socket
import subprocess
from shlex import quote

from edgemeter.devices.transport import SHORT_S, Transport, failed, first_reply, last_line, stop
from edgemeter.records.errors import EdgemeterError, LinkError

RUN, CLOCK, MARK = "run", "clock", "made-by-edgemeter"  # inside edgemeter's folder

# `reap FILE...` ends the processes whose ids the files hold, and their children. An id may have been given to another
# process since, so ours are known by a variable in their environment. BusyBox's grep stops at a NUL.
_REAP = r"""
has() { tr '\0' '\n' 2>/dev/null < "$2" | grep -qF "$1"; }
end() { for c in $(cat /proc/$1/task/*/children 2>/dev/null); do (end $c); done; kill -9 $1; }
reap() {
 for p in $(cat "$@" 2>/dev/null); do
  for try in 1 2 3 4 5 6 7 8 9; do has "EDGEMETER_RUN=$d" /proc/$p/environ || break; end $p; sleep 0.1; done
 done 2>/dev/null
}
"""
# The mark is made after the lock and removed before it, so a folder of ours without the mark holds a lock at most.
# A run that is ending may remove its lock and the folder at any moment, so `own` tries again, and a lock is read once.
_SCRIPT = f"""{_REAP}
say() {{ echo; echo "edgemeter-$token" "$*"; }}
own() {{
 for try in 1 2 3; do e=$(mkdir -p -m 700 "$1" 2>&1) && [ -O "$1" ] && [ ! -L "$1" ] && [ -w "$1" ] && return; done
 case $e in *"No space"*|*quota*) say write $e;; *) say "folder $1";; esac; exit
}}
[ -z "$around" ] || own "$around"
own "$d"; cd "$d" || {{ say "busy - another run"; exit; }}
case $(ls -A) in
 ""|*{MARK}*) ;;
 lock) case $(cat lock 2>/dev/null) in ""|[0-9]*" "[0-9a-f]*" process "*) ;; *) say foreign; exit;; esac;;
 *) say foreign; exit;;
esac
alive() {{ kill -0 "$1" 2>/dev/null && {{ [ ! -d /proc/self ] || has "$2" "/proc/$1/cmdline"; }}; }}
take() {{
 if e=$( (set -C; : > lock) 2>&1); then
  e=$(echo "$$ $token $owner" | cat 2>&1 >> lock) && return
  rm -f lock
 else
  case $e in *"No space"*|*quota*|*Read-only*|*denied*) ;; *) return 1;; esac
 fi
 cd .. && rmdir "${{d##*/}}" 2>/dev/null; say write $e; exit
}}
tidy() {{ reap {RUN}/pid*; rm -rf {RUN}; }}
leave() {{
 grep -qF "$token" lock || return
 tidy; eval "$undo" </dev/null
 [ "$(ls -A | grep -c .)" -gt 2 ] || rm -f {MARK}
 rm -f lock; cd .. && rmdir "${{d##*/}}"
}}
if ! take; then
 [ -s lock ] || sleep 1
 read p t o < lock
 if alive "$p" "$t"; then
  case " $evict " in *" $t "*) kill -9 "$p";; *) say "busy $t $o"; exit;; esac
 fi
 {{ [ ! -s lock ] || grep -qF "$t" lock; }} && rm -f lock
 take || {{ say "busy - another run"; exit; }}
fi
undo=
trap 'leave >/dev/null 2>&1' EXIT
trap exit HUP INT TERM PIPE
e=$( (touch {MARK} && tidy && mkdir {RUN}) 2>&1) || {{ say write $e; exit; }}
[ -f {CLOCK} ] && say ready pinned || say ready
while read -r line && [ -n "$line" ]; do undo=$line; done
"""


class Busy(EdgemeterError):
    """Another run holds the device."""


class Guard:
    def __init__(self, transport: Transport, folder: str, around: str = "") -> None:
        """`folder` is edgemeter's own. `around` is the folder that the user chose to hold it, if any."""
        self.transport, self.folder, self.around = transport, folder, around
        self._tokens: list[str] = []  # of holders known to be abandoned: our own, after a dropped link
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def held(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def acquire(self) -> bool:
        """Returns whether an earlier run left the clock pinned."""
        self.release()
        name, token = self.transport.name, os.urandom(6).hex()
        settings = {"d": self.folder, "token": token, "owner": _owner(), "evict": " ".join(self._tokens[-4:])}
        settings["around"] = self.around
        script = "".join(f"{key}={quote(value)}\n" for key, value in settings.items()) + _SCRIPT
        self._process = self.transport.start(script, subprocess.STDOUT)
        reply, before = first_reply(self._process, f"edgemeter-{token} ".encode(), SHORT_S)
        word, _, rest = (reply or "").partition(" ")
        if word == "ready":
            self._tokens.append(token)
            return rest == "pinned"
        self.release()
        if word == "folder":
            cause = f"{rest} cannot be written, is a link, or belongs to someone else"
            raise EdgemeterError(name, cause, "Set another `folder` for the device")
        if word == "write":
            raise failed(name, f"write in {self.folder}", rest)
        if word == "foreign":
            cause = f"{self.folder} holds files that edgemeter did not make, so it was left alone"
            raise EdgemeterError(name, cause, "Move that folder away, or set another `folder` for the device")
        if word != "busy":
            raise LinkError(
                name, f"it could not be locked ({last_line(before) or 'no answer'})", "Check the connection"
            )
        held_by, _, owner = rest.partition(" ")
        if held_by not in self._tokens and _has_ended(owner):
            self._tokens.append(held_by)
            return self.acquire()
        raise Busy(name, f"it is in use by {owner}", f"Wait, or if that run is gone, delete {self.folder}/lock on it")

    def tracked(self, key: str, then: str = 'exec "$@"') -> str:
        """Words to put before a command, so that its process ends with the run. A later one may reuse the `key`."""
        record = quote(f'echo $$ > "$0"; {then}')
        return f"env {quote(f'EDGEMETER_RUN={self.folder}')} sh -c {record} {quote(f'{self.folder}/{RUN}/pid-{key}')}"

    def end(self, key: str) -> None:
        """End a tracked process now."""
        self.transport.run(f'd={quote(self.folder)}{_REAP}reap "$d/{RUN}/pid-{key}"')

    def on_release(self, command: str) -> None:
        """Have the shell run `command`, which is one line, however the run ends. It replaces an earlier one."""
        assert self._process and self._process.stdin
        try:
            self._process.stdin.write(os.fsencode(command) + b"\n")
            self._process.stdin.flush()
        except OSError as error:
            raise LinkError(self.transport.name, "the link dropped", "Check the connection") from error

    def release(self) -> None:
        process, self._process = self._process, None
        if process:
            if process.stdin:  # a line, since an old adb does not pass on the end of input
                with contextlib.suppress(OSError):
                    process.stdin.write(b"\n")
            stop(process, 10)


def _owner() -> str:
    return f"process {os.getpid()} on {socket.gethostname()}"


def _has_ended(owner: str) -> bool:
    """Whether the holder was a process of this machine that is gone, though its link never closed."""
    match = re.fullmatch(r"process ([0-9]{1,9}) on (.+)", owner)
    if match and match[2] == socket.gethostname() and os.name == "posix":
        try:
            os.kill(int(match[1]), 0)
        except OSError as error:
            return isinstance(error, ProcessLookupError)
    return False

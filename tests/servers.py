"""A real sshd on loopback, and a real adbd that can reach nothing."""

import contextlib
import ctypes
import getpass
import os
import platform
import shutil
import signal
import socket
import struct
import subprocess
import sys
import time
from pathlib import Path

ADBD = Path(__file__).resolve().parents[1] / "build" / "adbd"
SSHD = shutil.which("sshd", path=f"{os.defpath}:/usr/sbin")
NOBODY = 65534


def wait_for(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited too long"
        time.sleep(0.05)
    return found


def descendants(pid):
    children = []
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # it may end at any moment
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                children += map(int, (thread / "children").read_text().split())
    return children + [each for child in children for each in descendants(child)]


def processes_with(text):
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            found += [int(path.parent.name)] * (text.encode() in path.read_bytes())
    return found


class Sshd:
    """Its keys are thrown away. `path` has an `ssh` that reads this server's config in place of the user's.

    `login` is a line of sh that stands for the login shell: it is followed by `-c` and the command.
    With `disk`, which is a tmpfs's options, the device's folder is such a file system, in a namespace of its own.
    """

    def __init__(self, folder, login=None, disk=None):
        self.disk = disk
        self.folder, self.path = folder, f"{folder}{os.pathsep}{os.environ['PATH']}"
        self.work = folder / "on device"
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        for name in ("host", "user"):
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / name], check=True)
        (folder / "known_hosts").write_text(f"[127.0.0.1]:{self.port} {(folder / 'host.pub').read_text()}")
        (folder / "sshd_config").write_text(
            f"ListenAddress 127.0.0.1:{self.port}\nHostKey {folder}/host\nAuthorizedKeysFile {folder}/user.pub\n"
            f"PidFile none\nStrictModes no\nPasswordAuthentication no\nKbdInteractiveAuthentication no\n"
            f"SetEnv HOME={folder}\nPermitUserRC no\n"
            + (f'ForceCommand {login} -c "$SSH_ORIGINAL_COMMAND"\n' if login else "")
        )
        (folder / "config").write_text(
            f"Host board\n  HostName 127.0.0.1\n  Port {self.port}\n  User {getpass.getuser()}\n"
            f"Host *\n  IdentityFile {folder}/user\n  IdentitiesOnly yes\n  UserKnownHostsFile {folder}/known_hosts\n"
        )
        (folder / "ssh").write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} -F {folder}/config "$@"\n')
        (folder / "ssh").chmod(0o755)
        self.device = f"ssh://board?python={sys.executable}&folder={self.work}"
        self.start()

    def start(self):
        if os.geteuid() == 0:
            os.makedirs("/run/sshd", exist_ok=True)
        with open(self.folder / "log", "ab") as log:
            seen = log.tell()
            mount = f'mkdir -p "$0" && mount -t tmpfs -o {self.disk} none "$0" && exec "$@"'
            apart = ["unshare", "--mount", "sh", "-c", mount, self.work] if self.disk else []
            self.process = subprocess.Popen([*apart, SSHD, "-D", "-e", "-f", self.folder / "sshd_config"], stderr=log)
        wait_for(lambda: b"Server listening" in (self.folder / "log").read_bytes()[seen:])

    def kill(self, *, everything=False):
        """The server and its connections. With `everything`, as a power cut does: what they started, too."""
        for pid in [self.process.pid, *descendants(self.process.pid)]:
            try:
                if everything or Path(f"/proc/{pid}/comm").read_text().startswith("sshd"):
                    os.kill(pid, signal.SIGSTOP if everything else signal.SIGKILL)
            except OSError:
                continue
        for pid in [*descendants(self.process.pid), self.process.pid] if everything else ():
            os.kill(pid, signal.SIGKILL)
        self.process.wait()

    @property
    def seen(self):
        """The device's folder, as the device sees it."""
        return Path(f"/proc/{self.process.pid}/root{self.work}")

    def running(self):
        """The processes whose command names the device's folder."""
        return processes_with(str(self.work))

    @property
    def logins(self):
        return (self.folder / "log").read_text().count("Accepted publickey")


class Adbd:
    """adbd gives anyone a shell, on every interface and on vsock.

    So it runs as nobody, in new network and process namespaces, with vsock denied. The adb client joins it there.
    """

    serial = "127.0.0.1:5599"

    @staticmethod
    def obstacle():
        if not (ADBD.is_dir() and shutil.which("adb") and shutil.which("ip")):
            return "adbd, adb or ip is missing; .ci/install-system fetches them"
        if platform.machine() not in _SYSCALLS or os.geteuid() != 0:
            return "adbd can't be confined here"
        trial = subprocess.run(["unshare", "--net", "--pid", "--fork", sys.executable, __file__], capture_output=True)
        return "adbd can't be confined here" if trial.returncode else None

    def __init__(self, folder):
        """`folder` must be open to all users."""
        shutil.copytree(ADBD / "usr" / "lib", folder / "lib", symlinks=True)
        self.folder, self.work = folder, folder / "tmp"
        self.work.mkdir()
        os.chown(self.work, NOBODY, NOBODY)
        libraries = f"{folder}/lib/{platform.machine()}-linux-gnu"
        environment = {"PATH": "/usr/sbin:/usr/bin:/bin", "ADBD_PORT": "5599"}
        self.process = subprocess.Popen(
            [
                *("unshare", "--net", "--pid", "--mount-proc", "--fork", "--kill-child", sys.executable, __file__),
                *("/usr/bin/env", f"LD_LIBRARY_PATH={libraries}:{libraries}/android"),
                folder / "lib/android-sdk/platform-tools/adbd",
            ],
            env=environment,
            cwd=self.work,
            stderr=subprocess.DEVNULL,
        )
        self.pid = wait_for(lambda: descendants(self.process.pid))[0]
        wait_for(
            lambda: (
                ":15DF "
                in Path(f"/proc/{self.pid}/net/tcp6").read_text() + Path(f"/proc/{self.pid}/net/tcp").read_text()
            )
        )
        assert os.readlink(f"/proc/{self.pid}/ns/net") != os.readlink("/proc/self/ns/net")

    def run(self, *command):
        """In adbd's namespaces, so that the adb server that this starts ends with it."""
        return subprocess.run(
            [
                "nsenter",
                "--target",
                str(self.pid),
                "--net",
                "--pid",
                "--mount",
                f"--wd={os.getcwd()}",
                *map(str, command),
            ],
            env=os.environ | {"HOME": str(self.folder), "ADB_MDNS": "0"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=120,
        )

    def stop(self):
        self.process.kill()
        self.process.wait()


# The audit architecture, and the number of socket(2).
_SYSCALLS = {"x86_64": (0xC000003E, 41), "aarch64": (0xC00000B7, 198)}


def _confine():
    """Raises unless this process ends up with loopback alone, no privileges and no vsock."""
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    links = subprocess.run(["ip", "-o", "link", "show", "up"], check=True, capture_output=True).stdout
    assert len(links.splitlines()) == 1
    architecture, socket_call = _SYSCALLS[platform.machine()]
    load, equal, at_least, answer, allow, deny = 0x20, 0x15, 0x35, 0x06, 0x7FFF0000, 0x50000 | 97  # EAFNOSUPPORT
    program = [
        (load, 0, 0, 4),
        (equal, 0, 7, architecture),
        (load, 0, 0, 0),
        (at_least, 5, 0, 0x40000000),  # the x32 numbers
        (equal, 4, 0, 425),  # io_uring_setup, which can make sockets too
        (equal, 0, 2, socket_call),
        (load, 0, 0, 16),
        (equal, 1, 0, socket.AF_VSOCK),
        (answer, 0, 0, allow),
        (answer, 0, 0, deny),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in program))
    header = ctypes.create_string_buffer(struct.pack("HP", len(program), ctypes.addressof(code)))
    libc, word = ctypes.CDLL(None), ctypes.c_ulong
    assert libc.prctl(38, word(1), word(0), word(0), word(0)) == 0  # PR_SET_NO_NEW_PRIVS
    assert libc.prctl(22, word(2), header, word(0), word(0)) == 0  # PR_SET_SECCOMP
    os.setgroups([])
    os.setgid(NOBODY)
    os.setuid(NOBODY)
    libc.prctl(1, word(signal.SIGKILL))  # PR_SET_PDEATHSIG, which the change of user cleared
    try:
        socket.socket(socket.AF_VSOCK, socket.SOCK_STREAM)
    except OSError:
        return
    raise AssertionError("vsock is not denied")


if __name__ == "__main__":
    _confine()
    if sys.argv[1:]:
        os.execv(sys.argv[1], sys.argv[1:])

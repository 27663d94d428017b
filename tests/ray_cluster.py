"""A real Ray cluster. Ray asks cloud metadata addresses as it starts, so it gets a network with only loopback."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from servers import descendants, wait_for

_UNSHARE = ("unshare", "--net", "--pid", "--mount-proc", "--fork", "--kill-child")
_START = """
set -e
ip link set lo up
[ "$(ip -o link show up | wc -l)" = 1 ]
"$0" -m ray.scripts.scripts start --head --port 6399 --node-ip-address 127.0.0.1 --num-cpus 2 --temp-dir "$1" \\
    --object-store-memory 500000000 --include-dashboard false --disable-usage-stats
touch "$1/ready"
while :; do sleep 1; done
"""


class RayCluster:
    address = "127.0.0.1:6399"

    @staticmethod
    def obstacle():
        if not (shutil.which("unshare") and shutil.which("ip")):
            return "unshare or ip is missing"
        trial = subprocess.run([*_UNSHARE, "ip", "link", "set", "lo", "up"], capture_output=True)
        return "Ray can't be confined here" if trial.returncode else None

    def __init__(self):
        self.folder = tempfile.mkdtemp(prefix="ray")  # short, for the sockets in it
        self.settings = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        self.settings["RAY_AUTH_TOKEN"] = os.urandom(32).hex()  # thrown away with the cluster
        command = [*_UNSHARE, "sh", "-c", _START, sys.executable, self.folder]
        with open(f"{self.folder}/log", "wb") as log:
            self.process = subprocess.Popen(command, env=os.environ | self.settings, stdout=log, stderr=log)
        wait_for(lambda: self.process.poll() is not None or Path(self.folder, "ready").exists(), 120)
        assert self.process.poll() is None, Path(self.folder, "log").read_text()
        self.pid = descendants(self.process.pid)[0]
        assert os.readlink(f"/proc/{self.pid}/ns/net") != os.readlink("/proc/self/ns/net")

    def start(self, *arguments, **streams):
        """An edgemeter command, in the cluster's namespaces."""
        enter = ["nsenter", "--target", str(self.pid), "--net", "--pid", "--mount", f"--wd={os.getcwd()}"]
        command = [*enter, sys.executable, "-m", "edgemeter", *map(str, arguments)]
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
        return subprocess.Popen(command, env=os.environ | self.settings, text=True, **streams)

    def workers(self, doing):
        """The ids of the cluster's own processes whose title has `doing` in it."""
        found = []
        try:
            for pid in descendants(self.pid):
                found += [pid] * (doing.encode() in Path(f"/proc/{pid}/cmdline").read_bytes()[:60])
        except OSError:  # one ended meanwhile
            return []
        return found

    def stop(self):
        self.process.kill()
        self.process.wait()
        shutil.rmtree(self.folder, ignore_errors=True)

"""The time and the memory of edgemeter's own work."""

import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import psutil

# The child reports its own peak, which would otherwise include this process's at the fork.
_PEAK = """
import atexit, re, sys
from edgemeter.cli import main
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1], file=sys.stderr))
main(sys.argv[1:])
"""


def command(*arguments):
    """Its seconds, and its peak in MB."""
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-c", _PEAK, *map(str, arguments)],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        check=True,
    )
    return time.perf_counter() - start, int(done.stderr.split()[-1]) / 1024


@contextmanager
def peak_memory():
    """Its `mb` is the most that this process and its children held together, read once a second."""
    peak, done, own = SimpleNamespace(mb=0), threading.Event(), psutil.Process()

    def watch():
        while not done.wait(1):
            with suppress(psutil.NoSuchProcess):
                held = sum(each.memory_info().rss for each in (own, *own.children(recursive=True)))
                peak.mb = max(peak.mb, held / 2**20)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield peak
    finally:
        done.set()

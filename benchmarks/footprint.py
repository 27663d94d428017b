"""The time and the memory of one edgemeter command."""

import subprocess
import sys
import time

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

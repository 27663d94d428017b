"""What the yardstick alone does not feel: a neighbour that loads the memory, and one on another core in use."""

from __future__ import annotations

import os
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path
from time import perf_counter
from typing import Callable

import numpy as np

_SLICE_BYTES, _SLICES = 256 << 10, 4
_LAST_CORE = 36  # the field of /proc/PID/stat, counted from the one after the name


class MemoryGauge:
    """Reads a large buffer a little at a time. Each part has left the caches by its next turn, and evicts little."""

    def __init__(self, size_bytes: int) -> None:
        self._slices = cycle(np.ones((max(size_bytes // _SLICE_BYTES, 1), _SLICE_BYTES // 8), np.uint64))

    def read(self) -> float:
        """The milliseconds for one MB."""
        times = []
        for part in islice(self._slices, _SLICES):
            start = perf_counter()
            part.max()
            times.append(perf_counter() - start)
        return sorted(times)[1] * 1000 * (1 << 20) / _SLICE_BYTES


def on_cores_in_use(threads: int, read: Callable[[], float]) -> dict[int, float]:
    """A reading on each. Where there are more cores than threads, those are the ones that a thread last ran on."""
    if not hasattr(os, "sched_getaffinity"):
        return {}
    allowed = os.sched_getaffinity(0)
    readings = {}
    for core in sorted(allowed if len(allowed) <= threads else allowed & _last_cores()):
        os.sched_setaffinity(0, [core])
        readings[core] = read()
    os.sched_setaffinity(0, allowed)
    return readings


def _last_cores() -> set[int]:
    cores = set()
    for path in Path("/proc/self/task").glob("*/stat"):
        with suppress(OSError):  # the thread has ended
            cores.add(int(path.read_bytes().rpartition(b")")[2].split()[_LAST_CORE]))
    return cores

"""The child process. It holds the runtime, so a crash or a hang costs the caller nothing but an error.

A request is one line of JSON, then `size` bytes of model, which are deflated over a link. A reply is one line of JSON
after `REPLY`, since a board's shell may print too.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import importlib
import importlib.metadata
import json
import os
import platform
import re
import signal
import sys
import zlib
from pathlib import Path
from time import perf_counter, process_time, sleep
from typing import Any, Callable, Protocol

YARDSTICK = -1  # the key that the yardstick model is loaded under
REPLY = b"edgemeter-reply "
_NAP_S, _MOST_NAPS = 0.008, 40


class LoadedModel(Protocol):
    """The `Model` class of a runtime's module. It is made from a path or the file's bytes, and a dict of options."""

    run: Callable[[], Any]

    def feed(self) -> None:
        """Make the inputs, which is no part of the load time."""

    def delegation(self) -> dict[str, Any] | None:
        """The fields of a Delegation."""

    def profile(self, runs: int) -> Any:
        """For each run with the profiler on, each kernel's name, type and milliseconds."""

    def shapes(self, names: list[str]) -> dict[str, tuple[list[int], str]]:
        """The shape and dtype of at least these tensors. Only a format's own runtime is asked."""

    def compute(self, arrays: list[Any]) -> list[Any]:
        """The outputs for these inputs. Only a format's own runtime and a compiler are asked."""


class Worker:
    def __init__(self, runtime: str) -> None:
        self.runtime, self.moves = runtime, 0
        self.models: dict[int, LoadedModel] = {}

    def start(self, package: str, module: str) -> dict[str, Any]:
        self.module = importlib.import_module(self.runtime)
        gc.disable()
        try:
            version = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:  # a build under another name, such as onnxruntime-gpu
            version = str(getattr(sys.modules.get(module), "__version__", ""))
        cpus = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
        return {
            "version": version,
            "cpus": cpus,
            "machine": platform.machine(),
            "bits": 64 if sys.maxsize >> 32 else 32,
        }

    def load(self, key: int, source: str | bytes, options: dict[str, Any]) -> float:
        from .arrays import make_input

        start = perf_counter()
        model = self.module.Model(source, {**options, "make_input": make_input})
        elapsed = perf_counter() - start
        model.feed()
        self.models[key] = model
        return elapsed * 1000

    def try_out(self, probes: list[dict[str, Any]], source: bytes) -> list[dict[str, Any]]:
        """Load each of the models that `source` holds end to end, and run it once. One that fails has no time."""
        results, offset = [], 0
        for probe in probes:
            start, key, first_ms = perf_counter(), probe["key"], None
            try:
                self.load(key, source[offset : offset + probe["size"]], probe["options"])
                first_ms = self.time(key, 1)[0]
            except Exception:
                self.models.pop(key, None)
            offset += probe["size"]
            results.append({"first_ms": first_ms, "seconds": perf_counter() - start})
        return results

    def tune(self, source: str, options: dict[str, Any], trials: int) -> Any:
        return self.module.tune(source, options, trials)

    def unload(self, keys: list[int]) -> None:
        for key in keys:
            del self.models[key]
        gc.collect(0)

    def time(self, key: int, runs: int, ms: float = 0, pace_ms: float = 0) -> list[float]:
        """At least `runs` runs, and more until `ms` have passed."""
        run = self.models[key].run
        samples: list[float] = []
        deadline = perf_counter() + ms / 1000
        while True:
            if pace_ms:
                sleep(pace_ms / 1000)
            start = perf_counter()
            run()
            end = perf_counter()
            samples.append((end - start) * 1000)
            if len(samples) >= runs and (end >= deadline or len(samples) >= 1000):
                return samples

    def yardstick(self) -> float:
        return min(self.time(YARDSTICK, 5))  # the first runs refill the caches and the branch predictor

    def start_memory_gauge(self, size_bytes: int) -> None:
        from .gauges import MemoryGauge

        self.memory_gauge = MemoryGauge(size_bytes)

    def yardstick_by_core(self, threads: int) -> dict[int, float]:
        from .gauges import on_cores_in_use

        return on_cores_in_use(threads, self.yardstick)

    def bursts(self, plans: list[dict[str, Any]], quiet_ms: float, wait_ms: float, roam: bool) -> list[dict[str, Any]]:
        """Time each plan between two yardstick readings. Stop early once the device has stayed noisy for `wait_ms`."""
        results = []
        reading = self.yardstick()
        for plan in plans:
            force, deadline = plan.pop("force"), perf_counter() + wait_ms / 1000
            reads_memory = plan.pop("reads_memory")
            while reading > quiet_ms and (wait_ms or not force):
                if roam:
                    self.next_core()
                reading = self.yardstick()
                if perf_counter() >= deadline:
                    break
            if reading > quiet_ms and not force:
                break
            waited = _waited_ms()
            samples, before = self.time(**plan), reading
            waited = None if waited is None else (_waited_ms() or waited) - waited
            reading = self.yardstick()
            results.append({"samples_ms": samples, "before_ms": before, "after_ms": reading, "waited_ms": waited})
            results[-1]["memory_ms"] = self.memory_gauge.read() if reads_memory else None
        return results

    def settle(self) -> None:
        """Wait for the runtime's idle threads to stop spinning, which takes ONNX Runtime's some 50 ms."""
        for _ in range(_MOST_NAPS):
            used = process_time()
            sleep(_NAP_S)
            if process_time() - used < _NAP_S / 4:
                break

    def next_core(self) -> None:
        """Each core has its own neighbours, so another may be quiet. The process stays free to move."""
        if hasattr(os, "sched_getaffinity") and len(allowed := sorted(os.sched_getaffinity(0))) > 1:
            self.moves += 1
            os.sched_setaffinity(0, [allowed[self.moves % len(allowed)]])
            os.sched_setaffinity(0, allowed)

    def memory(self) -> tuple[float, float] | None:
        """Resident megabytes: now, and at the peak."""
        with contextlib.suppress(OSError, TypeError):
            status = Path("/proc/self/status").read_text()
            now, peak = (re.findall(rf"{key}:\s*(\d+)", status) for key in ("VmRSS", "VmHWM"))
            return int(now[0]) / 1024, int(peak[0]) / 1024
        return None

    def in_use(self, key: int) -> dict[str, Any]:
        """What the runtime says that it gave the model. A `Model` has these attributes if its runtime can tell."""
        return {name: getattr(self.models[key], f"{name}_in_use", None) for name in ("threads", "delegate")}

    def delegation(self, key: int) -> Any:
        return self.models[key].delegation()

    def profile(self, key: int, runs: int) -> Any:
        return self.models[key].profile(runs)

    def shapes(self, key: int, names: list[str]) -> Any:
        return self.models[key].shapes(names)

    def compute(self, key: int, source: bytes) -> Any:
        from .arrays import decode_array, encode_array

        return list(map(encode_array, self.models[key].compute(list(map(decode_array, json.loads(source))))))


def _waited_ms() -> float | None:
    """How long this thread has been ready to run while others held its core."""
    try:
        return int(Path("/proc/thread-self/schedstat").read_bytes().split()[1]) / 1e6
    except (OSError, ValueError, IndexError):
        return None


def main(worker_class: type[Worker] = Worker) -> None:
    runtime, cpus = sys.argv[1], sys.argv[2:]
    os.environ.update(OPENBLAS_NUM_THREADS="1", ORT_DISABLE_TELEMETRY="1")
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # runtimes print
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG: never outlive the caller
        if cpus:
            os.sched_setaffinity(0, map(int, cpus))
    worker, alarm = worker_class(runtime), getattr(signal, "alarm", int)
    while line := sys.stdin.buffer.readline():
        request = json.loads(line)
        deflated, limit_s = request.pop("deflated"), request.pop("limit_s")
        if size := request.pop("size"):
            data = sys.stdin.buffer.read(size)
            request["source"] = zlib.decompress(data) if deflated else data
        alarm(limit_s)  # across a link, the caller can't kill a runtime that hangs
        try:
            reply = {"result": getattr(worker, request.pop("command"))(**request)}
        except Exception as error:
            reply = {"error": str(error) or type(error).__name__}
        alarm(0)
        replies.write(b"\n" + REPLY + json.dumps(reply).encode() + b"\n")
        replies.flush()


if __name__ == "__main__":
    main()

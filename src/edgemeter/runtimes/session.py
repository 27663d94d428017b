"""The caller's end of a child process that holds a runtime."""

import contextlib
import json
import os
import re
import signal
import tempfile
import threading
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import msgspec

from edgemeter.devices import local
from edgemeter.graph.model import Graph
from edgemeter.records.errors import EdgemeterError, RunError, UsageError, brief
from edgemeter.records.setup import Setup
from edgemeter.runtimes.catalog import Runtime
from edgemeter.runtimes.inputs import InputFiles, describe_inputs

DEFAULT_TIMEOUT_S = 120.0
_START_TIMEOUT_S = 60.0


@dataclass(frozen=True, slots=True)
class Target:
    """Where and how to run: the part of a Setup that the user chooses."""

    runtime: Runtime
    delegate: str
    threads: int = 1
    cpus: tuple[int, ...] | None = None
    timeout_s: float = DEFAULT_TIMEOUT_S


def choose_target(
    runtime: Runtime,
    device: str = "local",
    delegate: str | None = None,
    threads: int = 1,
    cpus: str | Iterable[int] | None = None,
    timeout_s: float = DEFAULT_TIMEOUT_S,
) -> Target:
    if device != "local":
        raise UsageError("--device", f"{device!r} is not a device that this release reaches", "Use local")
    delegate = (delegate or runtime.delegates[0]).lower()
    if delegate not in runtime.delegates:
        cause = f"{runtime.name} has no delegate {delegate!r}"
        raise UsageError("--delegate", cause, f"Use {' or '.join(runtime.delegates)}")
    if not 1 <= threads <= 1024:
        raise UsageError("--threads", f"{threads} is out of range", "Use 1 to 1024")
    if not 0 < timeout_s < 1e6:
        raise UsageError("--timeout", f"{timeout_s} is out of range", "Give a positive time")
    return Target(runtime, delegate, threads, None if cpus is None else local.choose_cpus(cpus), timeout_s)


class Session:
    """After a crash or a time-out, `alive` is false and the models that were loaded are gone."""

    def __init__(self, target: Target) -> None:
        self.target, self.alive = target, True
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        arguments = [target.runtime.name, *map(str, target.cpus or ())]
        self._process = local.start_python("edgemeter.runtimes.worker", arguments, self._log)
        try:
            version = self.call(target.runtime.name, "start", timeout_s=_START_TIMEOUT_S)
        except BaseException as error:
            self.close()
            if isinstance(error, RunError):
                raise EdgemeterError(error.subject, error.cause, f"Reinstall {target.runtime.package}") from error
            raise
        self.setup: Setup = msgspec.structs.replace(
            local.describe(target.cpus),
            runtime=target.runtime.name,
            runtime_version=version or None,
            delegate=target.delegate,
            threads=target.threads,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.alive = False
        self._process.kill()
        self._process.wait()
        for stream in (self._process.stdin, self._process.stdout, self._log):
            with contextlib.suppress(OSError):
                if stream:
                    stream.close()

    def load(
        self,
        key: int,
        graph: Graph,
        data: bytes = b"",
        *,
        files: InputFiles | None = None,
        seed: int = 0,
        threads: int | None = None,
    ) -> float:
        """Load `data`, or else the Graph's file, and give it inputs. Returns the load time in ms."""
        if not data:
            _check_files(graph)
        options = {
            "threads": threads or self.target.threads,
            "delegate": self.target.delegate,
            "signature": graph.signature,
            "outputs": [tensor.slot for tensor in graph.outputs],
            "inputs": describe_inputs(graph, files or {}, seed),
        }
        source = os.path.abspath(graph.path or "")
        return float(self.call(graph.name, "load", data, key=key, source=source, options=options))

    def call(
        self, subject: str, command: str, data: bytes = b"", timeout_s: float | None = None, **arguments: Any
    ) -> Any:
        """Run a method of the Worker. Any failure is a RunError about `subject`."""
        process, name = self._process, self.target.runtime.name
        assert process.stdin and process.stdout
        timeout_s = timeout_s or self.target.timeout_s
        expired = threading.Event()

        def expire() -> None:
            expired.set()
            process.kill()

        watchdog = threading.Timer(timeout_s, expire)
        watchdog.daemon = True
        watchdog.start()
        try:
            process.stdin.write(json.dumps({"command": command, "size": len(data), **arguments}).encode() + b"\n")
            process.stdin.write(data)
            process.stdin.flush()
            line = process.stdout.readline()
        except OSError:
            line = b""
        finally:
            watchdog.cancel()
        if not line.endswith(b"\n"):
            self.alive = False
            if expired.is_set():
                fix = "Raise --timeout, or give real inputs with --input if the model loops on its data"
                raise RunError(subject, f"{name} did not answer within {timeout_s:g} s", fix)
            raise RunError(subject, f"{name} crashed ({self._death()})", "Try real inputs with --input")
        reply = json.loads(line)
        if "error" in reply:
            raise _refusal(subject, name, command, reply["error"])
        return reply["result"]

    def _death(self) -> str:
        self._process.kill()
        status = self._process.wait()
        self._log.seek(max(self._log.seek(0, os.SEEK_END) - 2000, 0))
        lines = [line for line in self._log.read().decode(errors="replace").splitlines() if not line.startswith("INFO")]
        how = (signal.strsignal(-status) or f"signal {-status}") if status < 0 else f"exit status {status}"
        return brief(": ".join([how, *lines[-1:]]))


def _check_files(graph: Graph) -> None:
    if graph.path is None:
        raise EdgemeterError(graph.name, "this Graph has no file to run", "Pass the model's path")
    if missing := graph.missing_files():
        raise EdgemeterError(graph.name, f"its weights file {missing[0]} is missing", "Put it beside the model")


def _refusal(subject: str, runtime: str, command: str, message: str) -> RunError:
    if custom := re.search(r"unresolved custom op: (\S+?)\.?\s", message + " "):
        cause = f"{runtime} has no kernel for the custom op {custom[1]}"
        return RunError(subject, cause, "Measure it with a runtime that has the op, or use predict with --op-cost")
    message = brief(re.sub(r"\[ONNXRuntimeError\] : \d+ : |\S*/(?=\w+\.(cc|h):\d)", "", message))
    if command in ("start", "load"):
        return RunError(subject, f"{runtime} cannot load it: {message}", "Export it again, or upgrade the runtime")
    return RunError(subject, f"{runtime} cannot run it: {message}", "Check --input-shape, or give inputs with --input")

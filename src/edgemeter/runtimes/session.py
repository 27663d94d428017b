"""The caller's end of a child process that holds a runtime, here or on a board."""

import contextlib
import json
import os
import re
import signal
import subprocess
import tempfile
import threading
import zlib
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from pkgutil import resolve_name
from typing import IO, Any, Self

import msgspec

from edgemeter.devices.facts import abi_name
from edgemeter.devices.transport import files_of, stop, write_files
from edgemeter.graph.model import Graph
from edgemeter.records.errors import EdgemeterError, RunError, brief
from edgemeter.records.files import home, is_utf8, sha256
from edgemeter.records.scratch import ScratchFolder
from edgemeter.records.setup import Setup
from edgemeter.runtimes.child.worker import REPLY
from edgemeter.runtimes.inputs import InputFiles, describe_inputs
from edgemeter.runtimes.launching import start_worker
from edgemeter.runtimes.target import Target

_LEAST_START_S = 15.0  # to import a runtime, however short the time-out is
_PROBE_SPIN_MS = 3  # for which a probe's idle threads wait awake, where a runtime can be told. The next waits for them

Profile = list[list[tuple[str, str, float]]]  # for each run, each kernel's name, type and milliseconds

Start = Callable[[IO[bytes], str], "subprocess.Popen[bytes]"]  # starts a worker, with its stderr and a scratch folder


class Session:
    """After a crash or a time-out, `alive` is false and the models that were loaded are gone."""

    def __init__(self, target: Target, start: Start | None = None) -> None:
        self.target = target
        self.alive = True
        self.delegate = target.delegate or target.runtime.worker_delegate
        self.threads = target.threads if target.runtime.worker_sets_threads else None
        self.runtime_mb: float | None = None  # that its first model took, which is too small to hold any itself
        self._key = os.urandom(4).hex()
        self._is_busy = False
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._scratch = ScratchFolder()
        try:
            self._process = (start or partial(start_worker, target, key=self._key))(self._log, self._scratch.name)
        except BaseException:
            self._scratch.cleanup()
            raise
        runtime = target.runtime
        try:
            timeout_s = max(target.device.timeout_s, _LEAST_START_S)
            self._told = self.call(
                runtime.name, "start", b"", timeout_s, package=runtime.package, module=runtime.module
            )
            if target.cpus and tuple(self._told["cpus"] or ()) != target.cpus:
                cause = f"it gave the runtime cores {self._told['cpus']}, not {list(target.cpus)}"
                raise EdgemeterError(target.device.name, cause, "Choose cores that are online")
        except BaseException as error:
            self.close()
            if isinstance(error, RunError):
                cause = f"{runtime.name} does not start there: {error.cause.removeprefix(f'{runtime.name} ')}"
                raise EdgemeterError(target.device.name, cause, f"Reinstall {runtime.package}") from error
            raise

    @cached_property
    def setup(self) -> Setup:
        told = self._told
        setup = self.target.setup()
        return msgspec.structs.replace(
            setup,
            abi=abi_name(told["machine"], told["bits"]),
            runtime_version=told["version"] or None,
            delegate=self.delegate,
            threads=self.threads,
        )

    def read_back(self, key: int) -> None:
        """Take the threads and the delegate from what the runtime says of a loaded model, where it says so."""
        told = self.call(self.target.runtime.name, "in_use", key=key)
        self.threads, self.delegate = told["threads"] or self.threads, told["delegate"] or self.delegate

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.alive = False
        # An idle worker leaves when its input ends. Until then it holds its model's space on the device.
        stop(self._process, 0 if self._is_busy or self.target.device.is_local else 2)
        if self._is_busy:
            self._is_busy = False
            self.target.device.end(self._key)
        self._log.close()
        self._scratch.cleanup()

    def load(
        self,
        key: int,
        graph: Graph,
        data: bytes = b"",
        *,
        files: InputFiles | None = None,
        seed: int = 0,
        threads: int | None = None,
        is_probe: bool = False,
    ) -> float:
        """Load `data`, or else the Graph's file, and give it inputs. Returns the load time in ms."""
        options = self._options(graph, files or {}, seed, threads)
        options["is_probe"] = is_probe
        source = ""
        if not data:
            source, options["records"] = self._model_file(graph), self._records(graph)
        for spec in options["inputs"]:
            spec.update({"file": self._reachable(spec["file"], "input.npy")} if "file" in spec else {})
        return float(self.call(graph.name, "load", data, key=key, source=source, options=options))

    def tune(self, graph: Graph, trials: int) -> dict[str, Any]:
        """Fields of a Compilation."""
        source = self._model_file(graph)
        options = self._options(graph, {}, 0) | {"records": self._records(graph)}
        timeout_s = self.target.timeout_s * (5 + trials)
        return dict(self.call(graph.name, "tune", b"", timeout_s, source=source, options=options, trials=trials))

    def _model_file(self, graph: Graph) -> str:
        check_files(graph)
        return self._reachable(graph.files()[0], f"model.{graph.format}", graph.external_files)

    def _records(self, graph: Graph) -> str | None:
        """The folder on the device for a model's tuning records, at these shapes and threads."""
        if not self.delegate or self.delegate != self.target.runtime.tuned_delegate:
            return None
        sizes = zlib.crc32(repr([graph.format, graph.signature, *(tensor.shape for tensor in graph.inputs)]).encode())
        root = home().resolve() if self.target.device.is_local else "~/.local/share/edgemeter"
        return f"{root}/tvm/{sha256(graph.source_files()[0])[:16]}-{sizes:08x}-{self.target.threads}"

    def try_out(self, probes: Sequence[tuple[int, Graph, bytes]]) -> list[tuple[float | None, float]]:
        """Load models and run each once, in one call. For each: its ms, or None if it failed, and seconds spent."""
        as_probe = {"is_probe": True, "spin_ms": _PROBE_SPIN_MS}
        listed = [
            {"key": key, "size": len(data), "options": self._options(graph, {}, 0) | as_probe}
            for key, graph, data in probes
        ]
        timeout_s = self.target.timeout_s + len(probes) - 1
        replies = self.call("a probe", "try_out", b"".join(data for *_, data in probes), timeout_s, probes=listed)
        return [(reply["first_ms"], reply["seconds"]) for reply in replies]

    def settle(self, subject: str) -> None:
        """Wait until the threads of the model that ran last have stopped spinning."""
        if self.target.threads > 1:
            self.call(subject, "settle")

    def profile(self, subject: str, key: int, runs: int) -> Profile:
        found: Profile = self.call(subject, "profile", key=key, runs=runs)
        if read := self.target.runtime.read_profile:
            return [[(layer.name, layer.op or "", layer.latency_ms) for layer in resolve_name(read)(subject, found)]]
        return found

    def _options(self, graph: Graph, files: InputFiles, seed: int, threads: int | None = None) -> dict[str, Any]:
        return {
            "threads": threads or self.target.threads,
            "delegate": self.delegate,
            "format": graph.format,
            "signature": graph.signature,
            "external_files": graph.external_files,
            "outputs": [tensor.slot for tensor in graph.outputs],
            "inputs": describe_inputs(graph, files, seed),
        }

    def _reachable(self, path: str, name: str, beside: Sequence[str] = ()) -> str:
        device = self.target.device
        if not device.is_local:
            return device.put_file(path, name, beside)
        if is_utf8(whole := os.path.abspath(path)):
            return whole
        folder = Path(tempfile.mkdtemp(dir=self._scratch.name))  # the runtimes open no other names
        write_files(files_of(path, name, beside), folder)
        return str(folder / name)

    def call(
        self, subject: str, command: str, data: bytes = b"", timeout_s: float | None = None, **arguments: Any
    ) -> Any:
        """Run a method of the Worker. Any failure but the link's is a RunError about `subject`."""
        process = self._process
        name = self.target.runtime.name
        remote = not self.target.device.is_local
        assert process.stdin and process.stdout
        timeout_s = timeout_s or self.target.timeout_s
        data = zlib.compress(data, 4) if data and remote else data
        request = {"command": command, "size": len(data), "deflated": remote, "limit_s": int(timeout_s) + 2}
        expired = threading.Event()

        def expire() -> None:
            expired.set()
            process.kill()

        watchdog = threading.Timer(timeout_s, expire)
        watchdog.daemon = True
        watchdog.start()
        self._is_busy = remote or bool(self.target.device.spec.python)
        try:
            process.stdin.write(json.dumps(request | arguments).encode() + b"\n")
            process.stdin.write(data)
            process.stdin.flush()
            line = next((line for line in process.stdout if line.startswith(REPLY)), b"")
        except OSError:
            line = b""
        finally:
            watchdog.cancel()
        if not line.endswith(b"\n"):
            self.alive = False
            self.target.device.check_link()
            if expired.is_set():
                self.target.device.end(self._key)
                fix = "Raise --timeout, or give real inputs with --input if the model loops on its data"
                raise RunError(subject, f"{name} did not answer within {timeout_s:g} s", fix)
            raise RunError(subject, f"{name} crashed ({self._death()})", "Try real inputs with --input")
        self._is_busy = False
        reply = json.loads(line[len(REPLY) :])
        if "error" in reply:
            raise _refusal(subject, name, command, reply["error"])
        return reply["result"]

    def _death(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(2)
        self._process.kill()
        status = self._process.wait()
        self._log.seek(max(self._log.seek(0, os.SEEK_END) - 2000, 0))
        lines = [line for line in self._log.read().decode(errors="replace").splitlines() if not line.startswith("INFO")]
        return brief(": ".join([how_it_ended(status), *lines[-1:]]))


def how_it_ended(status: int) -> str:
    """A shell reports a signal as 128 more than its number."""
    number = -status if status < 0 else status - 128
    return (signal.strsignal(number) or f"signal {number}") if 0 < number < 32 else f"exit status {status}"


def check_files(graph: Graph) -> None:
    if graph.path is None:
        raise EdgemeterError(graph.name, "this Graph has no file to run", "Pass the model's path")
    if missing := graph.missing_files():
        raise EdgemeterError(graph.name, f"its weights file {missing[0]} is missing", "Put it beside the model")


def _refusal(subject: str, runtime: str, command: str, message: str) -> RunError:
    if custom := re.search(r"unresolved custom op: (\S+?)\.?\s", message + " "):
        cause = f"{runtime} has no kernel for the custom op {custom[1]}"
        return RunError(subject, cause, "Measure it with a runtime that has the op, or use predict with --op-cost")
    message = brief(re.sub(r"\[ONNXRuntimeError\] : \d+ : |\S*/(?=\w+\.(cc|h):\d)", "", message))
    if command == "start":
        return RunError(subject, message, "Reinstall it")
    if command in ("load", "tune"):
        return RunError(subject, f"{runtime} cannot load it: {message}", "Export it again, or upgrade the runtime")
    return RunError(subject, f"{runtime} cannot run it: {message}", "Check --input-shape, or give inputs with --input")

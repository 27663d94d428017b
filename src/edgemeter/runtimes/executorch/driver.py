"""Starting ExecuTorch's `executor_runner`. It takes a count of runs, and fills every input with ones."""

from collections.abc import Collection
from typing import Any

from msgspec.structs import replace

from edgemeter.records.errors import EdgemeterError, RunError
from edgemeter.records.results.measurement import Measurement
from edgemeter.records.setup import Setup
from edgemeter.runtimes.driver import Runs
from edgemeter.runtimes.executorch import log
from edgemeter.runtimes.program import Call, CountedProgram


class ExecutorRunner(CountedProgram):
    parser = log.PARSER

    def with_inputs(self, call: Call, specs: list[dict[str, Any]], generated: Collection[str] | None = None) -> Call:
        """It takes a file for every input, or for none."""
        has_files = any("file" in spec for spec in specs)
        return super().with_inputs(call, specs, [spec["name"] for spec in specs] if has_files else None)

    def arguments(self, call: Call) -> list[str]:
        if call.runs.pace_ms:
            raise EdgemeterError(call.graph.name, f"{log.TOOL} runs only back to back", "Leave out --pace-ms")
        flags: dict[str, object] = {
            "model_path": call.path,
            "num_executions": call.runs.count + 1,  # the first is cold
            "cpu_threads": 1 if call.runs.plain else self.target.threads,
        }
        if call.graph.signature != call.graph.signatures[0]:
            flags["method_name"] = call.graph.signature
        if call.inputs:
            flags["inputs"] = ",".join(str(each.path) for each in call.inputs)
        return [f"--{name}={value}" for name, value in flags.items()]

    def profile(self, model: Call, runs: Runs) -> Measurement:
        raise RunError(model.graph.name, f"{log.TOOL} prints no time for each op", "Leave out --profile")

    def result(self, call: Call, limit_s: int, status: int, text: str) -> Measurement | EdgemeterError:
        """The file decides the delegates."""
        if not status and "executorch:" not in text:
            fix = "Build it with EXECUTORCH_ENABLE_LOGGING, which a release build lacks"
            return EdgemeterError(self.device.name, f"its {log.TOOL} prints no log, and so no time", fix)
        if isinstance(found := super().result(call, limit_s, status, text), EdgemeterError):
            return found
        backends = {node.backend.removesuffix("Backend").lower(): None for node in call.graph.nodes if node.backend}
        return replace(found, setup=found.setup.updated(Setup(delegate=",".join(backends) or self.target.delegate)))

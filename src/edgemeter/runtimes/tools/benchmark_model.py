"""Starting `benchmark_model`. It ignores flags that it lacks, so each is checked against its own list first."""

import re

from edgemeter.records.errors import EdgemeterError
from edgemeter.runtimes.logs import benchmark_model
from edgemeter.runtimes.target import Target
from edgemeter.runtimes.tools.binaries import place
from edgemeter.runtimes.tools.program import Call, Program

_SINCE_2_1 = "num_runs min_secs max_secs warmup_runs warmup_min_secs num_threads use_gpu use_nnapi enable_op_profiling"
_ALWAYS = frozenset(f"graph input_layer input_layer_shape {_SINCE_2_1}".split())


class BenchmarkModel(Program):
    parser = benchmark_model.PARSER

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        # A malformed value makes every release list its flags. Only later ones have --help.
        ((_, usage),) = self.execute([["--num_runs=none"]], [30])
        listed = frozenset(re.findall(r"--([a-z_0-9]+)", usage))
        self.flags = listed if {"graph", "num_threads"} <= listed else _ALWAYS

    def arguments(self, call: Call) -> list[str]:
        flags: dict[str, object] = {
            "graph": call.path,
            "num_threads": 1 if call.plain else self.target.threads,
            "warmup_runs": 1,
            "warmup_min_secs": f"{call.warmup_s:g}",
            "num_runs": call.runs,
            "min_secs": f"{call.seconds:g}",
            "max_secs": f"{max(self.target.timeout_s / 4, call.seconds):g}",
            **({} if call.plain else self._delegate()),
        }
        if call.profile:
            flags["use_profiler" if "use_profiler" in self.flags else "enable_op_profiling"] = "true"
            if "report_peak_memory_footprint" in self.flags:  # its sampling thread stays out of the timed run
                flags["report_peak_memory_footprint"] = "true"
        if call.pace_ms:
            flags["run_delay"] = f"{call.pace_ms / 1000:g}"
        if call.signature:
            flags["signature_to_run_for"] = call.signature
        if call.inputs:
            if any("," in each.name for each in call.inputs):
                raise EdgemeterError(call.subject, "benchmark_model can't name an input with a comma", "Rename it")
            flags["input_layer"] = ",".join(each.name for each in call.inputs)
            flags["input_layer_shape"] = ":".join(",".join(map(str, each.shape)) for each in call.inputs)
            if files := [f"{each.name.replace(':', '::')}:{each.path}" for each in call.inputs if each.path]:
                flags["input_layer_value_files"] = ",".join(files)
        if missing := [name for name in flags if name not in self.flags]:
            raise EdgemeterError(
                call.subject, f"this benchmark_model has no --{missing[0]}", "Name another with --binary"
            )
        return [f"--{name}={value}" for name, value in flags.items()]

    def _delegate(self) -> dict[str, object]:
        delegate = self.target.delegate or ""
        if delegate.startswith("external:"):
            return {"external_delegate_path": place(self.device, delegate.removeprefix("external:"), "delegate.so")}
        if "use_cpu" in self.flags and delegate in ("", "xnnpack"):  # LiteRT 2, whose CPU always has XNNPACK
            return {"use_cpu": "true"}
        if delegate == "none":
            return {"use_xnnpack": "false"} if not self.flags.isdisjoint(("use_xnnpack", "use_cpu")) else {}
        return {f"use_{delegate}": "true"} if delegate else {}

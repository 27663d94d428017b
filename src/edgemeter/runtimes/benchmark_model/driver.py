"""Starting `benchmark_model`. It ignores flags that it lacks, so each is checked against its own list first."""

import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any
from urllib.parse import unquote

from edgemeter.records.errors import EdgemeterError
from edgemeter.records.setup import Setup
from edgemeter.runtimes.benchmark_model import log as benchmark_model
from edgemeter.runtimes.binaries import place
from edgemeter.runtimes.program import Call, Program
from edgemeter.runtimes.target import Target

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

    def with_inputs(self, call: Call, specs: list[dict[str, Any]], generated: Collection[str] | None = None) -> Call:
        """It fills integers with 0 to 99, so valid ones go as files, or else as ranges, where it takes either."""
        integers = {x["name"]: x["range"] for x in specs if x["dtype"] in ("int32", "int64") and "file" not in x}
        if "input_layer_value_files" in self.flags:
            return super().with_inputs(call, specs, integers or None)
        takes_ranges = "input_layer_value_range" in self.flags
        ranges = {name: own for name, own in integers.items() if takes_ranges and not re.search("[:,]", name)}
        warnings = [
            f"the program fills {name} with 0 to 99, and only {low} to {high} are safe"
            for name, (low, high) in integers.items()
            if name not in ranges and high < 99
        ]
        call = replace(call, ranges=ranges, warnings=tuple(warnings))
        return super().with_inputs(call, specs, () if ranges and "input_layer" in self.flags else None)

    def arguments(self, call: Call) -> list[str]:
        flags: dict[str, object] = {
            "graph": call.path,
            "num_threads": 1 if call.runs.plain else self.target.threads,
            "warmup_runs": 1,
            "warmup_min_secs": f"{call.runs.warmup_s:g}",
            "num_runs": call.runs.count,
            "min_secs": f"{call.runs.seconds:g}",
            "max_secs": f"{max(self.target.timeout_s / 4, call.runs.seconds):g}",
            **({} if call.runs.plain else self._delegate()),
        }
        if call.profile:
            flags["use_profiler" if "use_profiler" in self.flags else "enable_op_profiling"] = "true"
            if "report_peak_memory_footprint" in self.flags:  # its sampling thread stays out of the timed run
                flags["report_peak_memory_footprint"] = "true"
        if call.runs.pace_ms:
            flags["run_delay"] = f"{call.runs.pace_ms / 1000:g}"
        if call.signature:
            flags["signature_to_run_for"] = call.signature
        if call.inputs:
            if any("," in tensor.name for tensor in call.inputs):
                raise EdgemeterError(call.graph.name, "benchmark_model can't name an input with a comma", "Rename it")
            flags["input_layer"] = ",".join(tensor.name for tensor in call.inputs)
            flags["input_layer_shape"] = ":".join(",".join(map(str, tensor.shape)) for tensor in call.inputs)
            if files := [f"{tensor.name.replace(':', '::')}:{tensor.path}" for tensor in call.inputs if tensor.path]:
                flags["input_layer_value_files"] = ",".join(files)
        if call.ranges:
            flags["input_layer_value_range"] = ":".join(f"{name},{a},{b}" for name, (a, b) in call.ranges.items())
        if missing := [name for name in flags if name not in self.flags]:
            raise EdgemeterError(
                call.graph.name, f"this benchmark_model has no --{missing[0]}", "Name another with --binary"
            )
        return [f"--{name}={value}" for name, value in flags.items()]

    def setup(self, told: Setup) -> Setup:
        """Without XNNPACK, a build that has the flag prints nothing of delegates."""
        is_plain = told.delegate is None and self.target.delegate == "none"
        return super().setup(told).updated(Setup(delegate="none" if is_plain else None))

    def accelerator_fix(self, name: str) -> str:
        if name == "npu":
            return (
                "Put the vendor's libLiteRtDispatch and libLiteRtCompilerPlugin, and their libraries, beside --binary"
            )
        return super().accelerator_fix(name)

    def _delegate(self) -> dict[str, object]:
        delegate = self.target.delegate or ""
        if delegate.startswith("external:"):
            given, _, query = delegate.removeprefix("external:").partition("?")
            path = place(self.device, given, "delegate.so")
            self.libraries[1:] = filter(None, [path.rpartition("/")[0]])  # the loader does not look beside a library
            options = ";".join(unquote(each.replace("=", ":", 1)) for each in query.split("&"))
            return {"external_delegate_path": path} | ({"external_delegate_options": options} if options else {})
        if delegate == "npu":  # the vendor's libraries travel with the program
            folders = (name for name in ("dispatch_library_path", "compiler_plugin_library_path") if name in self.flags)
            return {"use_npu": "true"} | dict.fromkeys(folders, self.libraries[0])
        if "use_cpu" in self.flags and delegate in ("", "xnnpack"):  # LiteRT 2, whose CPU always has XNNPACK
            return {"use_cpu": "true"}
        if delegate == "none":
            return {"use_xnnpack": "false"} if not self.flags.isdisjoint(("use_xnnpack", "use_cpu")) else {}
        return {f"use_{delegate}": "true"} if delegate else {}

"""The runtimes that edgemeter drives."""

import re
from dataclasses import dataclass

from edgemeter.records.errors import EdgemeterError, UsageError

TUNED = "metaschedule"  # TVM's delegate when it uses tuning records


@dataclass(frozen=True, slots=True)
class Runtime:
    """It has a Python package and a module of its name in `child`, or a program and one in `tools`, or both."""

    name: str
    formats: tuple[str, ...]  # probes are written in the first
    delegates: tuple[str, ...]
    default_delegate: str | None  # None: whatever the runtime does unasked
    package: str | None = None
    module: str | None = None  # that the package provides
    program: str | None = None
    settling_runs: int = 0  # after the caches are refilled, until a short model stops getting faster

    @property
    def format(self) -> str:
        return self.formats[0]

    def delegate_named(self, name: str | None) -> str | None:
        """`name` as the runtime spells it."""
        if name is None:
            return self.default_delegate
        if "external:PATH" in self.delegates and re.fullmatch(r"external:.+|.+\.so(\.[0-9.]+)?", name):
            return "external:" + name.removeprefix("external:")
        spellings = {each.lower(): each for each in self.delegates}
        parts = name.lower().replace(" ", "").split(",")
        if (len(parts) > 1 and self.name != "armnn") or not spellings.keys() >= set(parts):
            raise UsageError(
                "--delegate", f"{self.name} has no delegate {name!r}", f"Use {' or '.join(self.delegates)}"
            )
        return ",".join(spellings[part] for part in parts)


RUNTIMES = {
    runtime.name: runtime
    for runtime in (
        Runtime("litert", ("tflite",), ("xnnpack", "none"), "xnnpack", "ai-edge-litert", "ai_edge_litert"),
        Runtime("onnxruntime", ("onnx",), ("none",), "none", "onnxruntime", "onnxruntime", settling_runs=3),
        Runtime(
            "benchmark_model",
            ("tflite",),
            ("none", "xnnpack", "gpu", "nnapi", "npu", "external:PATH"),
            None,
            program="benchmark_model",
        ),
        Runtime("armnn", ("tflite",), ("GpuAcc", "CpuAcc", "CpuRef"), None, "pyarmnn", "pyarmnn", "ExecuteNetwork"),
        Runtime("openvino", ("onnx", "tflite"), ("cpu", "gpu", "npu"), "cpu", "openvino", "openvino"),
        Runtime("tvm", ("onnx", "tflite"), ("none", TUNED), "none", "apache-tvm", "tvm"),
    )
}


def runtime_named(name: str) -> Runtime:
    if name.lower() not in RUNTIMES:
        raise UsageError("--runtime", f"no runtime is called {name!r}", f"Use {', '.join(RUNTIMES)}")
    return RUNTIMES[name.lower()]


def runtime_for(model: str, model_format: str, name: str | None = None) -> Runtime:
    native = next((runtime for runtime in RUNTIMES.values() if runtime.format == model_format), None)
    if native is None:
        raise EdgemeterError(model, f"no runtime runs {model_format} models", "Export it to TFLite or ONNX")
    if name is not None and model_format not in runtime_named(name).formats:
        raise EdgemeterError(model, f"{name} does not run {model_format} models", f"Use the runtime {native.name}")
    return runtime_named(name) if name else native

"""The runtimes that edgemeter drives, and what each one's module provides."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from edgemeter.records.errors import EdgemeterError, UsageError


@dataclass(frozen=True, slots=True)
class Runtime:
    name: str  # also the name of its module in this package
    format: str
    package: str
    delegates: tuple[str, ...]  # the default comes first
    settling_runs: int = 0  # after the caches are refilled, until a short model stops getting faster


RUNTIMES = {
    runtime.name: runtime
    for runtime in (
        Runtime("litert", "tflite", "ai-edge-litert", ("xnnpack", "none")),
        Runtime("onnxruntime", "onnx", "onnxruntime", ("none",), settling_runs=3),
    )
}


class LoadedModel(Protocol):
    """The `Model` class of a runtime's module. It lives in the child process."""

    run: Callable[[], Any]

    def feed(self) -> None:
        """Make the inputs, which is no part of the load time."""

    def delegation(self) -> dict[str, Any] | None:
        """The fields of a Delegation."""

    def profile(self, runs: int) -> list[list[tuple[str, str, float]]]:
        """For each run of a fresh copy with the profiler on, each kernel's name, type and milliseconds."""

    def shapes(self, names: list[str]) -> dict[str, tuple[list[int], str]]:
        """The shape and dtype of at least these tensors."""


def runtime_named(name: str) -> Runtime:
    if name not in RUNTIMES:
        raise UsageError("--runtime", f"no runtime is called {name!r}", f"Use {' or '.join(RUNTIMES)}")
    return RUNTIMES[name]


def runtime_for(model: str, model_format: str, name: str | None = None) -> Runtime:
    native = next((runtime for runtime in RUNTIMES.values() if runtime.format == model_format), None)
    if native is None:
        raise EdgemeterError(model, f"no runtime runs {model_format} models", "Export it to TFLite or ONNX")
    if name is not None and runtime_named(name).format != model_format:
        raise EdgemeterError(model, f"{name} does not run {model_format} models", f"Use the runtime {native.name}")
    return runtime_named(name) if name else native

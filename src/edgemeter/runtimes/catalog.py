"""The runtimes that edgemeter drives."""

from edgemeter.records.errors import EdgemeterError
from edgemeter.records.registry import Registry, records_in
from edgemeter.runtimes.runtime import Runtime

# A format's own runtime comes first.
_FOLDERS = "litert onnxruntime benchmark_model armnn openvino tvm ncnn llama_cpp executorch vela"
RUNTIMES = Registry("runtime", Runtime, records_in("edgemeter.runtimes.{}:RUNTIME", _FOLDERS))

USUAL_RUNTIME = RUNTIMES["litert"]  # for a model that no runtime reads, which is converted for it
FOR_PHONES = RUNTIMES["benchmark_model"]  # which needs no Python


def runtime_named(name: str) -> Runtime:
    return RUNTIMES.get(name.lower()) or RUNTIMES[name]


def native_runtime(model_format: str) -> Runtime | None:
    """The first that reads the format."""
    return next((runtime for runtime in RUNTIMES if model_format in runtime.formats), None)


def runtime_for(model: str, model_format: str, name: str | None = None) -> Runtime:
    if (native := native_runtime(model_format)) is None:
        raise EdgemeterError(model, f"no runtime runs {model_format} models", "Export it to TFLite or ONNX")
    if name is not None and model_format not in runtime_named(name).formats:
        raise EdgemeterError(model, f"{name} does not run {model_format} models", f"Use the runtime {native.name}")
    return runtime_named(name) if name else native

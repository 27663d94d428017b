"""What is known of each runtime that a Setup can name, whether or not edgemeter can drive it."""

from typing import NamedTuple

from edgemeter.records.setup import Setup


class RuntimeFacts(NamedTuple):
    title: str
    family: str  # of runtimes that share their kernels, as the catalogue groups its tables
    takes: tuple[str, ...] = ()  # of the formats that are made for one runtime, those that it reads or converts
    in_vlab: str | None = None  # its name in VLab's reports
    also_called: str = ""  # words that a search for predictors finds it by
    is_past_catalogue: bool = False  # its kernels are newer than those of its family's published tables


_FACTS = {
    "litert": RuntimeFacts("LiteRT", "tflite", ("tflite",), "tflite", is_past_catalogue=True),
    "benchmark_model": RuntimeFacts("TFLite", "tflite", ("tflite",), "tflite", also_called="tflite litert"),
    "armnn": RuntimeFacts("Arm NN", "armnn", ("tflite",)),
    "onnxruntime": RuntimeFacts("ONNX Runtime", "onnxruntime", ("ort",), "ort"),
    "openvino": RuntimeFacts("OpenVINO", "openvino", ("tflite",)),
    "tvm": RuntimeFacts("TVM", "tvm", ("tflite",)),
    "ncnn": RuntimeFacts("ncnn", "ncnn", ("ncnn",)),
    "qnn": RuntimeFacts("QNN", "hexagon", ("tflite",)),
    "pytorch-mobile": RuntimeFacts("PyTorch Mobile", "pytorch"),
    "executorch": RuntimeFacts("ExecuTorch", "executorch"),
    "tensorrt": RuntimeFacts("TensorRT", "tensorrt"),
    "llama.cpp": RuntimeFacts("llama.cpp", "llama.cpp", ("gguf",)),
    "rkllm": RuntimeFacts("RKLLM", "rkllm", ("gguf",)),
    "mlx": RuntimeFacts("MLX", "mlx"),
}
_PROCESSORS = {"gpu": "gpu", "vulkan": "gpu", "npu": "npu", "nnapi": "npu"}


def facts_of(setup: Setup) -> RuntimeFacts | None:
    return _FACTS.get(setup.runtime or "")


def facts_named(runtime: str | None) -> RuntimeFacts:
    """Of one that is not known, all that is known is its name."""
    return _FACTS.get(runtime or "") or RuntimeFacts(runtime or "", runtime or "")


def runtime_in_vlab(name: str) -> str:
    """Our name for the runtime that VLab calls so. Any other name stays as it is."""
    return next((ours for ours, facts in _FACTS.items() if facts.in_vlab == name), name)


def runtime_title(setup: Setup) -> str | None:
    return facts.title if (facts := facts_of(setup)) else setup.runtime


def processor_of(setup: Setup) -> str | None:
    """`cpu`, `gpu` or `npu`. None is unknown."""
    return _PROCESSORS.get(setup.delegate or "", "cpu" if setup.delegate or setup.threads else None)

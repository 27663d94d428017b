"""What is known of each runtime that a Setup can name, whether or not edgemeter can drive it."""

from typing import NamedTuple

from edgemeter.records.setup import Setup


class RuntimeFacts(NamedTuple):
    title: str
    family: str  # of runtimes that share their kernels, as the catalogue groups its tables
    takes: tuple[str, ...] = ()  # of the formats that are made for one runtime, those that it reads or converts


_FACTS = {
    "benchmark_model": RuntimeFacts("TFLite", "tflite", ("tflite",)),
    "litert": RuntimeFacts("LiteRT", "tflite", ("tflite",)),
    "armnn": RuntimeFacts("Arm NN", "armnn", ("tflite",)),
    "onnxruntime": RuntimeFacts("ONNX Runtime", "onnxruntime", ("ort",)),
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


def runtime_title(setup: Setup) -> str | None:
    return facts.title if (facts := facts_of(setup)) else setup.runtime


def processor_of(setup: Setup) -> str | None:
    """`cpu`, `gpu` or `npu`. None is unknown."""
    return _PROCESSORS.get(setup.delegate or "", "cpu" if setup.delegate or setup.threads else None)

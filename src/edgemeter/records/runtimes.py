"""What is known of each runtime that a Setup can name, whether or not edgemeter can drive it."""

import re
from typing import NamedTuple

from edgemeter.records.setup import Setup

MICRO = "micro"  # the family of all that run with no operating system, and leave the weights in flash
_WHOLE_SILU = ("chain:silu", "unify:silu")


class RuntimeFacts(NamedTuple):
    title: str
    family: str  # of runtimes that share their kernels, as the catalogue groups its tables
    reads: tuple[str, ...] = ()  # of the formats that are made for one runtime
    in_vlab: str | None = None  # its name in VLab's reports
    also_called: str = ""  # words that a search for predictors finds it by
    is_past_catalogue: bool = False  # its kernels are newer than those of its family's published tables
    converts: tuple[str, ...] = ()  # such formats that only its converter takes
    fuses: tuple[str, ...] = ()  # rules for a table of its timings, beyond what every converter follows
    on_gpu: tuple[str, ...] = ()  # more such rules, for a table of its timings on a GPU
    on_npu: tuple[str, ...] = _WHOLE_SILU
    usual_delegate: str = "none"  # on a CPU
    checked_by: str | None = None  # the program that times a language model on it
    context_mb: float = 300  # the most that its driver for a GPU or an NPU is taken to hold
    own_mb: float | None = None  # that it takes at its first model, whatever the model
    kernels_of: str | None = None  # a runtime with the same library of kernels, whose costs a build starts from
    has_arena: bool = False  # it is the runtime whose arena and ops a format's `micro` gives

    @property
    def takes(self) -> tuple[str, ...]:
        return self.reads + self.converts


_EPILOGUES = ("residual", "silu", "sigmoid", "hard_swish", "hard_sigmoid", "gelu", "leaky_relu")
_COMPILERS_FUSE = (*_WHOLE_SILU, *(f"{anchor}+{op}" for anchor in ("conv", "dense") for op in _EPILOGUES))
_CUDA_CONTEXT_MB = 1900  # the most in NetsPresso's tables for six Jetsons

_FACTS = {
    "litert": RuntimeFacts(
        "LiteRT", "tflite", ("tflite",), "tflite", is_past_catalogue=True, usual_delegate="xnnpack", own_mb=10.0
    ),
    "benchmark_model": RuntimeFacts(
        "TFLite", "tflite", ("tflite",), "tflite", also_called="tflite litert", usual_delegate="xnnpack", own_mb=10.0
    ),
    "armnn": RuntimeFacts("Arm NN", "armnn", ("tflite",)),
    "onnxruntime": RuntimeFacts(
        "ONNX Runtime",
        "onnxruntime",
        ("ort",),
        "ort",
        is_past_catalogue=True,
        on_gpu=("keep:padding",),
        context_mb=_CUDA_CONTEXT_MB,
        own_mb=20.0,
    ),
    "openvino": RuntimeFacts("OpenVINO", "openvino", ("tflite",)),
    "tvm": RuntimeFacts("TVM", "tvm", converts=("tflite",)),
    "ncnn": RuntimeFacts("ncnn", "ncnn", ("ncnn",)),
    "qnn": RuntimeFacts("QNN", "hexagon", converts=("tflite",)),
    "pytorch-mobile": RuntimeFacts("PyTorch Mobile", "pytorch"),
    "executorch": RuntimeFacts("ExecuTorch", "executorch", ("pte",), usual_delegate="xnnpack", kernels_of="litert"),
    "tensorrt": RuntimeFacts("TensorRT", "tensorrt", fuses=_COMPILERS_FUSE, context_mb=_CUDA_CONTEXT_MB),
    "pytorch": RuntimeFacts("PyTorch", "pytorch", on_gpu=("chain:silu",), context_mb=_CUDA_CONTEXT_MB),
    "coreml": RuntimeFacts("Core ML", "coreml", fuses=_COMPILERS_FUSE, also_called="core ml"),
    "bpu": RuntimeFacts("the BPU's runtime", "bpu", fuses=_COMPILERS_FUSE),
    "drpai": RuntimeFacts("DRP-AI TVM", "drpai", also_called="drp-ai"),
    "vivante": RuntimeFacts("the Vivante NPU's driver", "vivante", converts=("tflite",), also_called="tim-vx"),
    "tflm": RuntimeFacts("TFLite Micro", MICRO, ("tflite",), also_called="litert cmsis-nn", has_arena=True),
    "cubeai": RuntimeFacts("STM32Cube.AI", MICRO, ("tflite",), also_called="x-cube-ai"),
    "stedgeai": RuntimeFacts("ST Edge AI", MICRO, ("tflite",), also_called="neural-art"),
    "microtvm": RuntimeFacts("microTVM", MICRO, ("tflite",), also_called="cmsis-nn"),
    "renesas": RuntimeFacts("Renesas's runtime", MICRO, ("tflite",)),
    "tinyengine": RuntimeFacts("TinyEngine", MICRO, ("tflite",)),
    "tinymaix": RuntimeFacts("TinyMaix", MICRO, ("tflite",)),
    "vela": RuntimeFacts("Vela", "vela", ("tflite",), also_called="ethos-u"),
    "llama.cpp": RuntimeFacts("llama.cpp", "llama.cpp", ("gguf",), checked_by="llama-bench"),
    "rkllm": RuntimeFacts("RKLLM", "rkllm", ("gguf",)),
    "mlx-lm": RuntimeFacts("MLX", "mlx"),
}
_PROCESSORS = {"gpu": "gpu", "vulkan": "gpu", "npu": "npu", "nnapi": "npu", "GpuAcc": "gpu"}

# How many copies of each amount of data a runtime is expected to hold at its peak.
MEMORY_HABITS: dict[str, dict[str, float]] = {
    "litert": {
        "model": 1.2,
        "kernels": 0.002,
        "op_types": 0.02,
        "weights": 2,
        "other_constants": 1,
        "tables": 0.5,
        "live_tensors": 1.4,
    },
    "onnxruntime": {
        "model": 0.4,
        "ops": 0.012,
        "weights": 1.29,
        "reordered_weights": 2.16,
        "largest_reordered": 1.5,
        "rescaled_weights": 2.3,
        "other_constants": 1,
        "tables": 0.95,
        "loading": 0.48,
        "live_tensors": 1.95,
        "window_pointers": 0.7,
        "first_weights": 0.6,
        "first_tensors": 0.4,
    },
    "llama.cpp": {
        "model": 60,
        "weights": 1,
        "other_constants": 1,
        "tables": 1,
        "live_tensors": 1.5,
        "four_bit_weights": 0.2,
        "widened_weights": 0.3,
    },
}
OTHER_HABITS: dict[str, float] = {
    "model": 3,
    "kernels": 0.005,
    "op_types": 0.1,
    "weights": 2,
    "reordered_weights": 2,
    "other_constants": 2,
    "tables": 1,
    "loading": 0.3,
    "live_tensors": 1.5,
}
# TFLite Micro's arena: the tensors, and its records of each op and of each channel's scale.
ARENA_HABITS: dict[str, float] = {"live_tensors": 1, "kernels": 256 / 2**20, "channels": 8 / 2**20, "model": 1 / 1024}
_HABITS_BY_FAMILY = {"tflite": "litert", "onnxruntime": "onnxruntime"}


def facts_of(setup: Setup) -> RuntimeFacts | None:
    return _FACTS.get(setup.runtime or "")


def facts_named(runtime: str | None) -> RuntimeFacts:
    """Of one that is not known, all that is known is its name."""
    return _FACTS.get(runtime or "") or RuntimeFacts(runtime or "", runtime or "")


def has_kernels_for(setup: Setup, model_format: str) -> bool:
    """Whether it runs, on a CPU, the library of kernels that this format's own runtime does."""
    lenders = (_FACTS[each.kernels_of] for each in _FACTS.values() if each.kernels_of and model_format in each.reads)
    family = facts_named(setup.runtime).family
    is_alike = any(each.family == family and setup.delegate in (None, each.usual_delegate) for each in lenders)
    return is_alike and processor_of(setup) == "cpu"


def is_microcontroller(setup: Setup) -> bool:
    """By its runtime, or else by its core."""
    if facts := facts_of(setup):
        return facts.family == MICRO
    return bool(re.search(r"(?i)cortex.?m[0-9]|esp32|rp2[0-9]{3}|stm32(?!mp)", setup.cpu or ""))


def memory_habits(setup: Setup, *, is_for_language: bool) -> dict[str, float] | None:
    """Those of the runtime that this one shares its code with. None if there is none."""
    if is_for_language:
        return MEMORY_HABITS["llama.cpp"]
    return MEMORY_HABITS.get(_HABITS_BY_FAMILY.get(facts_named(setup.runtime).family, ""))


def runtime_in_vlab(name: str) -> str:
    """Our name for the runtime that VLab calls so. Any other name stays as it is."""
    return next((ours for ours, facts in _FACTS.items() if facts.in_vlab == name), name)


def runtime_title(setup: Setup) -> str | None:
    return facts.title if (facts := facts_of(setup)) else setup.runtime


def processor_of(setup: Setup) -> str | None:
    """`cpu`, `gpu` or `npu`. None is unknown."""
    return _PROCESSORS.get(setup.delegate or "", "cpu" if setup.delegate or setup.threads else None)

"""The runtimes that edgemeter drives."""

import re
from dataclasses import dataclass

from edgemeter.records.errors import EdgemeterError, UsageError
from edgemeter.records.registry import Registry

TUNED = "metaschedule"  # TVM's delegate when it uses tuning records
_SMALL_ABIS = "arm32", "x86", "riscv32", "riscv64"


@dataclass(frozen=True, slots=True, kw_only=True)
class Runtime:
    """It is driven through Python by a `worker`, or through its own benchmark program by a `driver`, or both."""

    name: str
    formats: tuple[str, ...]  # probes are written in the first
    delegates: tuple[str, ...] = ("none",)
    default_delegate: str | None = "none"  # None: whatever the runtime does unasked
    joins_delegates: bool = False  # several may be given, with commas

    worker: str | None = None  # a module with a `Model` class, as `LoadedModel` in child/worker.py describes it
    package: str | None = None  # that the worker needs, as pip names it
    module: str | None = None  # that the package provides
    extra: str | None = None  # edgemeter's, that installs the package
    worker_delegate: str | None = None  # when none is named, and the worker has to name one
    worker_sets_threads: bool = True
    read_profile: str | None = None  # "module:function", for a worker whose profile is text
    settling_runs: int = 0  # after the caches are refilled, until a short model stops getting faster
    rules: tuple[str, ...] | None = None  # of one that runs a file's ops as they are. None: a build finds them out
    runs_on_zeros: bool = False  # when the model has no file of weights beside it
    times_replies: bool = False  # it is given counts of tokens, and not a model's inputs
    compiles: bool = False  # what it makes of a model is checked against the model, and can be tuned
    lacks_builds: tuple[str, ...] = ()  # for these ABIs, and for "Intel Macs"

    program: str | None = None  # its file's name
    driver: str | None = None  # "module:Class", a `Program`
    where_to_get: str = "Install it there"

    def __post_init__(self) -> None:
        has_worker, has_driver = all((self.worker, self.package, self.module)), all((self.program, self.driver))
        if not (has_worker or has_driver) or bool(self.package) != has_worker or bool(self.program) != has_driver:
            raise ValueError("a runtime needs a worker, a package and a module, or a program and a driver")

    @property
    def format(self) -> str:
        return self.formats[0]

    def delegate_named(self, name: str | None) -> str | None:
        """`name` as the runtime spells it."""
        if name is None:
            return self.default_delegate
        if "external:PATH" in self.delegates and re.fullmatch(r"external:.+|.+\.so(\.[0-9.]+)?(\?.*)?", name):
            return "external:" + name.removeprefix("external:")
        spellings = {each.lower(): each for each in self.delegates}
        parts = name.lower().replace(" ", "").split(",")
        if (len(parts) > 1 and not self.joins_delegates) or not spellings.keys() >= set(parts):
            raise UsageError(
                "--delegate", f"{self.name} has no delegate {name!r}", f"Use {' or '.join(self.delegates)}"
            )
        return ",".join(spellings[part] for part in parts)


RUNTIMES = Registry(
    "runtime",
    Runtime,
    (
        Runtime(
            name="litert",
            formats=("tflite",),
            delegates=("xnnpack", "none"),
            default_delegate="xnnpack",
            worker="edgemeter.runtimes.child.litert",
            package="ai-edge-litert",
            module="ai_edge_litert",
            lacks_builds=(*_SMALL_ABIS, "Intel Macs"),
        ),
        Runtime(
            name="onnxruntime",
            formats=("onnx", "ort"),
            worker="edgemeter.runtimes.child.onnxruntime",
            package="onnxruntime",
            module="onnxruntime",
            settling_runs=3,
            lacks_builds=_SMALL_ABIS,
        ),
        Runtime(
            name="benchmark_model",
            formats=("tflite",),
            delegates=("none", "xnnpack", "gpu", "nnapi", "npu", "external:PATH"),
            default_delegate=None,
            program="benchmark_model",
            driver="edgemeter.runtimes.tools.benchmark_model:BenchmarkModel",
            where_to_get="Download one for the device from ai.google.dev/edge/litert/models/measurement",
        ),
        Runtime(
            name="armnn",
            formats=("tflite",),
            delegates=("GpuAcc", "CpuAcc", "CpuRef"),
            default_delegate=None,
            joins_delegates=True,
            worker="edgemeter.runtimes.child.armnn",
            package="pyarmnn",
            module="pyarmnn",
            worker_delegate="CpuAcc,CpuRef",
            worker_sets_threads=False,
            read_profile="edgemeter.runtimes.logs.armnn:profile_layers",
            program="ExecuteNetwork",
            driver="edgemeter.runtimes.tools.execute_network:ExecuteNetwork",
            where_to_get="Install PyArmNN there, or download one from github.com/ARM-software/armnn/releases",
        ),
        Runtime(
            name="openvino",
            formats=("onnx", "tflite"),
            delegates=("cpu", "gpu", "npu"),
            default_delegate="cpu",
            worker="edgemeter.runtimes.child.openvino",
            package="openvino",
            module="openvino",
            extra="openvino",
        ),
        Runtime(
            name="tvm",
            formats=("onnx", "tflite"),
            delegates=("none", TUNED),
            worker="edgemeter.runtimes.child.tvm",
            package="apache-tvm",
            module="tvm",
            extra="tvm",
            compiles=True,
        ),
        Runtime(
            name="ncnn",
            formats=("ncnn",),
            worker="edgemeter.runtimes.child.ncnn",
            package="ncnn",
            module="ncnn",
            extra="ncnn",
            rules=("drop:identity",),
            runs_on_zeros=True,
        ),
        Runtime(
            name="llama.cpp",
            formats=("gguf",),
            delegates=("none", "gpu"),
            default_delegate=None,
            rules=(),
            times_replies=True,
            program="llama-bench",
            driver="edgemeter.runtimes.tools.llama_bench:LlamaBench",
            where_to_get="Install llama.cpp there, from conda-forge or github.com/ggml-org/llama.cpp",
        ),
    ),
)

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

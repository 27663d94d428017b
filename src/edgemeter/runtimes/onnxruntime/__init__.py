"""ONNX Runtime, through its Python package. The logs of `onnxruntime_perf_test` are read too."""

from edgemeter.runtimes.runtime import SMALL_ABIS, Runtime

RUNTIME = Runtime(
    name="onnxruntime",
    formats=("onnx", "ort"),
    worker="edgemeter.runtimes.onnxruntime.worker",
    package="onnxruntime",
    module="onnxruntime",
    settling_runs=3,
    lacks_builds=SMALL_ABIS,
)

"""TFLite and LiteRT, through their program `benchmark_model`."""

from edgemeter.runtimes.runtime import Runtime

RUNTIME = Runtime(
    name="benchmark_model",
    formats=("tflite",),
    delegates=("none", "xnnpack", "gpu", "nnapi", "npu", "external:PATH"),
    default_delegate=None,
    program="benchmark_model",
    driver="edgemeter.runtimes.benchmark_model.driver:BenchmarkModel",
    where_to_get="Download one for the device from ai.google.dev/edge/litert/models/measurement",
)

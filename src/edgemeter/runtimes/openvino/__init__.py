"""OpenVINO, through its Python package. The logs of `benchmark_app` are read too."""

from edgemeter.runtimes.runtime import Runtime

RUNTIME = Runtime(
    name="openvino",
    formats=("onnx", "tflite"),
    delegates=("cpu", "gpu", "npu"),
    default_delegate="cpu",
    worker="edgemeter.runtimes.openvino.worker",
    package="openvino",
    module="openvino",
    extra="openvino",
)

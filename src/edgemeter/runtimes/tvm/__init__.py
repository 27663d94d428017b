"""TVM, which compiles a model before it runs it."""

from edgemeter.runtimes.runtime import Runtime

RUNTIME = Runtime(
    name="tvm",
    formats=("onnx", "tflite"),
    delegates=("none", "metaschedule"),
    worker="edgemeter.runtimes.tvm.worker",
    package="apache-tvm",
    module="tvm",
    extra="tvm",
    tuned_delegate="metaschedule",
)

"""LiteRT, through its Python package."""

from edgemeter.runtimes.runtime import SMALL_ABIS, Runtime

RUNTIME = Runtime(
    name="litert",
    formats=("tflite",),
    delegates=("xnnpack", "none"),
    default_delegate="xnnpack",
    worker="edgemeter.runtimes.litert.worker",
    package="ai-edge-litert",
    module="ai_edge_litert",
    lacks_builds=(*SMALL_ABIS, "Intel Macs"),
)

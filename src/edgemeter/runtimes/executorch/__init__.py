"""ExecuTorch, through its Python package or its program `executor_runner`."""

from edgemeter.runtimes.runtime import SMALL_ABIS, Runtime

# What XNNPACK fuses as it loads a delegate. The exporter has done the rest.
_CLAMPED = "conv", "conv_transpose", "dense", "add", "sub", "mul", "max_pool", "average_pool"
_RULES = "drop:identity", "pad+conv", *(f"{anchor}+{op}" for anchor in _CLAMPED for op in ("relu", "clip"))

RUNTIME = Runtime(
    name="executorch",
    formats=("pte",),
    delegates=("xnnpack",),
    default_delegate="xnnpack",
    worker="edgemeter.runtimes.executorch.worker",
    package="executorch",
    module="executorch",
    extra="executorch",
    rules=_RULES,
    lacks_builds=(*SMALL_ABIS, "Intel Macs"),
    program="executor_runner",
    driver="edgemeter.runtimes.executorch.driver:ExecutorRunner",
    where_to_get="Run `pip install executorch` there, or build one from github.com/pytorch/executorch",
)

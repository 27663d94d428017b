"""ncnn, through its Python package. The logs of `benchncnn` are read too."""

from edgemeter.runtimes.runtime import Runtime

RUNTIME = Runtime(
    name="ncnn",
    formats=("ncnn",),
    worker="edgemeter.runtimes.ncnn.worker",
    package="ncnn",
    module="ncnn",
    extra="ncnn",
    rules=("drop:identity",),
    runs_on_zeros=True,
)
